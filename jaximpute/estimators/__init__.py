"""The scikit-learn estimators `Imputer` and `CurveImputer`, and the functions built on them."""

"""Series imputation with a calibrated ensemble of methods.

`fitted_series.fit_table` is the entry point. It hides a `holdout` of observations, evaluates the
`candidates` on it, and fits the weights and `intervals` of an `ensemble`. Applying the ensemble to
a table gives a `result`.
"""

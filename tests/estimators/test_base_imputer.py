"""`Imputer` as a scikit-learn estimator."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, clone
from sklearn.utils.estimator_checks import check_estimator

from jaximpute import Imputer

VALUES = np.arange(6.0).reshape(3, 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_check_estimator_fails_only_for_one_dimensional_input():
    results = check_estimator(Imputer("linear"), on_fail=None)

    failed_checks = {result["check_name"] for result in results if result["status"] == "failed"}
    assert failed_checks == {"check_fit1d"}  # To `Imputer`, a 1-D array is one valid series.
    assert len(results) > 40


def test_feature_names_in_lists_string_column_names():
    imputer = Imputer().fit(pd.DataFrame(VALUES, columns=["b", "a"]))
    assert imputer.feature_names_in_.tolist() == ["b", "a"]


@pytest.mark.parametrize("data", [VALUES, pd.DataFrame(VALUES)])
def test_feature_names_in_is_absent_without_string_column_names(data):
    assert not hasattr(Imputer().fit(data), "feature_names_in_")


@pytest.mark.parametrize(
    ("task", "expected"),
    [(None, []), ("regression", ["predict"]), ("classification", ["predict", "predict_proba"])],
)
def test_prediction_methods_depend_on_the_task(task, expected):
    imputer = clone(Imputer(task=task))
    assert [name for name in ("predict", "predict_proba") if hasattr(imputer, name)] == expected


def test_clone_preserves_hyperparameters():
    assert clone(Imputer(hyperparameters={"depth": 1})).hyperparameters == {"depth": 1}


def test_imputer_has_no_undocumented_public_method():
    public_methods = {
        name
        for name in set(dir(Imputer)) - set(dir(BaseEstimator))
        if not name.startswith("_") and callable(getattr(Imputer, name))
    }
    # scikit-learn generates the methods for metadata routing.
    routing_methods = {name for name in public_methods if name.endswith("_request")}
    assert public_methods - routing_methods == {
        "attention",
        "diagnose",
        "fit",
        "fit_transform",
        "get_feature_names_out",
        "interval",
        "predict",
        "predict_proba",
        "sample",
        "save",
        "set_output",
        "transform",
    }

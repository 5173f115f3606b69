"""The contract of every curve method, the default method's accuracy, and the handling of input."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import run_command
from pandas.testing import assert_frame_equal

import jaximpute
from jaximpute import CurveImputer, metrics, registry
from jaximpute.curves.network import CurveNetwork
from jaximpute.datasets.curves import simulate, simulation_law
from jaximpute.errors import DataError, DataWarning

FORMAT_1 = Path(__file__).parent.parent / "fixtures" / "format-1"


def simulate_sines(subject_count=200, observation_count=4, noise_std=0.0):
    """Return observations of one period of a sine over times 20 to 70, and each amplitude."""
    rng = np.random.default_rng(0)
    amplitudes = rng.normal(size=(subject_count, 1))
    fractions = rng.uniform(0, 1, (subject_count, observation_count))
    noise = noise_std * rng.normal(size=fractions.shape)
    values = amplitudes * np.sin(2 * np.pi * fractions) + noise
    table = pd.DataFrame(
        {
            "id": np.arange(subject_count).repeat(observation_count),
            "time": 20 + 50 * fractions.ravel(),
            "value": values.ravel(),
        }
    )
    return table, amplitudes


def create_lattice_table():
    """Return 120 subjects at the integer times 4 to 14. Subject 3 has no observations."""
    table, _ = simulate_sines(120, 6, noise_std=0.2)
    table = table.assign(time=(table.time / 5).round(), value=100 + table.value)
    table.loc[table.id == 3, "value"] = np.nan
    return table


def convert_to_table(curves):
    return pd.DataFrame(
        {
            "id": curves.present.nonzero()[0],
            "time": curves.times[curves.present],
            "value": curves.values[curves.present],
        }
    )


LATTICE_TABLE = create_lattice_table()
SMALL_TRANSFORMER = {"depth": 1, "width": 8, "hidden_width": 8}
TRAINING_OPTIONS = {
    # So small a CNP predicts a constant for many steps, but its steps are cheap.
    "cnp": {"steps": 2000, "batch_size": 32, "hyperparameters": {"width": 8}},
    "gain": {"steps": 400, "batch_size": 8},
    # Adam compiles faster than the recipe's Muon, which "sand-paper" covers.
    "vtp": {
        "steps": 400,
        "batch_size": 8,
        "hyperparameters": SMALL_TRANSFORMER | {"optimizer": "adam"},
    },
    "sand-paper": {"steps": 400, "batch_size": 8, "hyperparameters": SMALL_TRANSFORMER},
}
# Compilation, not the steps, dominates a network's cost, so one fit serves all the tests.
METHODS = [
    *registry.CURVE_CLASSICAL_METHODS,
    *(pytest.param(method, marks=pytest.mark.slow) for method in TRAINING_OPTIONS),
]


@pytest.fixture(scope="module", params=METHODS)
def imputer(request):
    """Fit each method to `LATTICE_TABLE`."""
    options = TRAINING_OPTIONS.get(request.param, {})
    return CurveImputer(request.param, **options).fit(LATTICE_TABLE)


@pytest.fixture(scope="module")
def predictions(imputer):
    return imputer.predict(LATTICE_TABLE)


@pytest.fixture(scope="module")
def dated_table():
    table, _ = simulate_sines(60, noise_std=0.1)
    return table.assign(time=pd.Timestamp("2026-01-01") + pd.to_timedelta(table.time, "D"))


@pytest.fixture(scope="module")
def dated_imputer(dated_table):
    return CurveImputer("kernel").fit(dated_table)


def test_predict_returns_every_subject_on_the_lattice_of_observed_times(predictions):
    assert list(predictions) == ["id", "time", "value", "lower", "upper"]
    assert predictions.time[:11].tolist() == list(range(4, 15))
    assert len(predictions) == 120 * 11


def test_predict_returns_values_strictly_inside_their_intervals(predictions):
    assert (predictions.lower < predictions.value).all()
    assert (predictions.value < predictions.upper).all()


def test_predict_is_independent_of_other_subjects_and_of_row_order(imputer, predictions):
    reversed_rows = LATTICE_TABLE[LATTICE_TABLE.id == 7].iloc[::-1]
    expected = predictions[predictions.id == 7].reset_index(drop=True)

    assert_frame_equal(imputer.predict(reversed_rows), expected, atol=1e-4)


def test_load_reproduces_the_predictions_exactly(imputer, predictions, tmp_path):
    imputer.save(tmp_path / "model")

    loaded = jaximpute.load(tmp_path / "model")

    assert_frame_equal(loaded.predict(LATTICE_TABLE), predictions, check_exact=True)


def test_report_has_a_lower_error_than_a_constant_prediction(imputer):
    assert imputer.report_.rmse.iloc[0] < 0.75 * LATTICE_TABLE.value.std()


@pytest.mark.slow
def test_predict_recovers_noiseless_sines_for_fitted_and_new_subjects():
    table, amplitudes = simulate_sines()
    new_subject = pd.DataFrame({"id": ["new"], "time": [32.5], "value": [1.5]})
    times = np.linspace(21, 69, 25)
    sine = np.sin((times - 20) * np.pi / 25)

    imputer = CurveImputer(steps=50).fit(table)

    values = imputer.predict(table, times).value.to_numpy().reshape(200, -1)
    assert metrics.rmse(amplitudes * sine, values) < 0.03
    np.testing.assert_allclose(imputer.predict(new_subject, times).value, 1.5 * sine, atol=0.05)


@pytest.mark.slow
@pytest.mark.usefixtures("optimized_training")
def test_sand_beats_the_linear_oracle_with_calibrated_intervals():
    train_curves, _ = simulate(4000, "8-12", seed=0)
    test_curves, true_curves = simulate(1000, "8-12", seed=1)
    noise = np.random.default_rng(0).normal(0, 0.1**0.5, true_curves.shape)

    imputer = CurveImputer(steps=600).fit(convert_to_table(train_curves))
    predictions = imputer.predict(convert_to_table(test_curves))

    assert isinstance(imputer.fitted_.model, CurveNetwork)
    columns = predictions[["value", "lower", "upper"]].to_numpy().T
    values, lower, upper = columns.reshape(3, 1000, 101)
    oracle_error = metrics.mse(true_curves, simulation_law().estimate(test_curves).curves)
    assert 0.8 < metrics.mse(true_curves, values) / oracle_error < 0.99
    assert 0.87 < metrics.coverage(true_curves + noise, lower, upper) < 0.93


def test_predict_keeps_the_dtype_of_dates(dated_imputer, dated_table):
    assert dated_imputer.predict(dated_table).time.dtype == dated_table.time.dtype


def test_predict_holds_curves_constant_outside_the_fitted_range(dated_imputer, dated_table):
    with pytest.warns(DataWarning, match="held level"):
        predictions = dated_imputer.predict(dated_table[:4], ["2027-01-01", "2028-01-01"])

    assert predictions.value.nunique() == 1
    assert predictions.lower.isna().all()


def test_predict_ignores_observations_outside_the_fitted_range(dated_imputer, dated_table):
    late_row = pd.DataFrame({"id": [0], "time": [pd.Timestamp("2027-01-01")], "value": [2.0]})
    expected = dated_imputer.predict(dated_table[:4])

    with pytest.warns(DataWarning, match=r"1 reading\(s\) lie outside"):
        actual = dated_imputer.predict(pd.concat([dated_table[:4], late_row]))

    assert_frame_equal(actual, expected)


def test_predict_rejects_numeric_times_for_a_table_of_dates(dated_imputer, dated_table):
    with pytest.raises(DataError, match="dates"):
        dated_imputer.predict(dated_table, [1, 2])


def test_predict_rejects_a_table_without_the_value_column(dated_imputer, dated_table):
    with pytest.raises(DataError, match="no column 'value'"):
        dated_imputer.predict(dated_table[["id", "time"]])


def test_predict_interpolates_linearly_for_values_in_other_units(dated_imputer):
    start = pd.Timestamp("2026-01-01")
    table = pd.DataFrame(
        {
            "id": list("bbbbba"),
            "time": start + pd.to_timedelta([30, 40, 50, 60, 65, 30], "D"),
            "value": [1e3, 2e3, 4e3, 0, 9e2, 7e3],
        }
    )

    with pytest.warns(DataWarning, match="'value'.*other units"):
        predictions = dated_imputer.predict(table, start + pd.to_timedelta([35, 45], "D"))

    assert predictions.value.tolist() == [1500, 3000, 7000, 7000]
    assert predictions.upper.isna().all()


def test_predict_accepts_times_with_either_decimal_separator():
    table, _ = simulate_sines()
    table = table.round(2).astype(str).replace(r"\.", ",", regex=True)
    imputer = CurveImputer("kernel").fit(table)
    expected = imputer.predict(table[:4], [30.125]).value.item()

    for time in ("30.125", "30,125"):
        assert imputer.predict(table[:4], [time]).value.item() == expected


def test_fit_rejects_a_single_subject(dated_table):
    with pytest.raises(DataError, match=r"at least two subjects.* has 1 subject"):
        CurveImputer().fit(dated_table[:4])


def test_fit_rejects_a_value_column_named_like_an_output_column(dated_table):
    table = dated_table.rename(columns={"value": "upper"})

    with pytest.raises(DataError, match="has a column named upper"):
        CurveImputer(value="upper").fit(table)


@pytest.mark.slow
def test_curves_command_reproduces_the_recorded_output_of_format_1(tmp_path):
    run_command(
        *("curves", str(FORMAT_1 / "points.csv"), "--model", str(FORMAT_1 / "curves")),
        *("-o", str(tmp_path / "out.csv"), "--plot", str(tmp_path / "out.png")),
        *("--times", "0.25", "0.5"),
    )

    expected = pd.read_csv(FORMAT_1 / "curves.csv")
    assert_frame_equal(pd.read_csv(tmp_path / "out.csv"), expected, atol=1e-3)
    assert (tmp_path / "out.png").stat().st_size > 10_000

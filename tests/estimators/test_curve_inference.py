"""Covariates, bands, derivatives, draws and components, on simulations with a known truth."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import run_command
from pandas.testing import assert_frame_equal

import jaximpute
from jaximpute import CurveImputer, metrics
from jaximpute.curves import fitting
from jaximpute.errors import DataError, DataWarning, OptionError

FORMAT_1 = Path(__file__).parent.parent / "fixtures" / "format-1"
AGES = np.linspace(20.5, 29.5, 19)


def create_table(times, values):
    """Return the long table of arrays with one row per subject."""
    subject_count, observation_count = values.shape
    ids = np.arange(subject_count).repeat(observation_count)
    return pd.DataFrame({"id": ids, "time": np.ravel(times), "value": values.ravel()})


class Cohort:
    """Subjects observed at ages 20 to 30, of whom about half are treated.

    A curve is the sum of a mean, a random offset, a sine with a random amplitude and, if the
    subject is treated, `effect` times the square of the elapsed fraction of the time range.
    """

    def __init__(self, subject_count=250, observation_count=5, seed=0, effect=0.0, noise_std=None):
        rng = np.random.default_rng(seed)
        self.effect = effect
        self.scores = rng.normal(size=(2, subject_count, 1))
        self.is_treated = rng.random((subject_count, 1)) < 0.5
        ages = rng.uniform(20, 30, (subject_count, observation_count))
        levels = self.compute_curves(ages)
        stds = 0.3 if noise_std is None else noise_std(ages, levels)
        self.visits = create_table(ages, levels + stds * rng.normal(size=ages.shape))
        self.visits["arm"] = np.where(self.is_treated, "drug", "placebo").repeat(observation_count)

    def compute_curves(self, ages=AGES):
        fractions = (ages - 20) / 10
        sine = np.sqrt(2) * np.sin(2 * np.pi * fractions)
        untreated = np.sin(3 * fractions) + self.scores[0] + 0.6 * self.scores[1] * sine
        return untreated + self.effect * self.is_treated * fractions**2

    def compute_slopes(self):
        return (self.compute_curves(AGES + 1e-5) - self.compute_curves(AGES - 1e-5)) / 2e-5


TREATED_TEST_COHORT = Cohort(600, seed=1, effect=3)
SKEWED_TEST_COHORT = Cohort(400, seed=1)
SKEWED_VISITS = SKEWED_TEST_COHORT.visits.assign(value=np.exp(SKEWED_TEST_COHORT.visits.value))
SMALL_VISITS = Cohort(30).visits
COMMAND_VISITS = Cohort(8, effect=3).visits
UNOBSERVED_VISITS = pd.DataFrame(
    {"id": ["b", "a"], "time": np.nan, "value": np.nan, "arm": ["drug", "placebo"]}
)
PARTLY_OBSERVED_VISITS = pd.concat([UNOBSERVED_VISITS, Cohort(1).visits.assign(id="c")])


def predict_band(imputer, visits, times=AGES, **options):
    """Return the values, lower limits and upper limits, each with the shape (subjects, times)."""
    predictions = imputer.predict(visits, times, **options)
    return predictions[["value", "lower", "upper"]].to_numpy().T.reshape(3, -1, len(times))


def predict_curves(imputer, visits, times=AGES, derivative=0):
    """Return the predicted curves or slopes, with the shape (subjects, times)."""
    values, _, _ = predict_band(imputer, visits, times, band="curve", derivative=derivative)
    return values


def evaluate_in_sample(curves, fit_method):
    return fitting.evaluate_model(curves, *fit_method(curves))


def skip_evaluation(curves, fit_method):
    return fitting.Evaluation.create_empty()


def fit_gaussian_sand(visits, evaluate=skip_evaluation, **options):
    """Fit `sand` as if its network had been rejected, without training one.

    `evaluate` replaces the cross-validation, which only the report and the band for a reading use.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "_train_network", lambda *_: (None, "unused prior"))
        patch.setattr(fitting, "_is_significantly_better", lambda *_: False)
        patch.setattr(fitting, "_cross_validate", evaluate)
        return CurveImputer(**options).fit(visits)


@pytest.fixture(scope="module")
def treated_imputer():
    return CurveImputer("pace", covariates="arm").fit(Cohort(effect=3).visits)


@pytest.fixture(scope="module")
def skewed_imputer():
    visits = Cohort().visits
    return fit_gaussian_sand(visits.assign(value=np.exp(visits.value)), evaluate_in_sample)


@pytest.mark.slow
def test_curve_band_covers_the_true_curves(treated_imputer):
    _, lower, upper = predict_band(treated_imputer, TREATED_TEST_COHORT.visits, band="curve")

    assert 0.86 < metrics.coverage(TREATED_TEST_COHORT.compute_curves(), lower, upper) < 0.94


def test_slope_band_covers_the_true_slopes(treated_imputer):
    _, lower, upper = predict_band(treated_imputer, TREATED_TEST_COHORT.visits, derivative=1)

    assert 0.86 < metrics.coverage(TREATED_TEST_COHORT.compute_slopes(), lower, upper) < 0.95


@pytest.mark.parametrize(
    ("fixture_name", "visits"),
    [("treated_imputer", TREATED_TEST_COHORT.visits), ("skewed_imputer", SKEWED_VISITS)],
    ids=["linear-scale", "nonlinear-scale"],
)
def test_derivative_matches_finite_differences(request, fixture_name, visits):
    imputer = request.getfixturevalue(fixture_name)
    values = predict_curves(imputer, visits)
    shifted_values = predict_curves(imputer, visits, AGES + 1e-6)

    slopes = predict_curves(imputer, visits, derivative=1)

    np.testing.assert_allclose(slopes, (shifted_values - values) / 1e-6, atol=1e-3)


@pytest.fixture(scope="module")
def treated_draws(treated_imputer):
    samples = treated_imputer.sample(TREATED_TEST_COHORT.visits, AGES, draws=100)
    return samples.value.to_numpy().reshape(100, -1, len(AGES))


def test_sample_agrees_with_the_curve_band(treated_imputer, treated_draws):
    _, lower, upper = predict_band(treated_imputer, TREATED_TEST_COHORT.visits, band="curve")

    is_inside = (lower < treated_draws) & (treated_draws < upper)
    assert is_inside.mean() == pytest.approx(0.9, abs=0.01)


def test_sample_gives_calibrated_intervals_for_an_area(treated_draws):
    true_areas = TREATED_TEST_COHORT.compute_curves().sum(1)

    lower, upper = np.quantile(treated_draws.sum(2), [0.05, 0.95], axis=0)

    assert 0.85 < metrics.coverage(true_areas, lower, upper) < 0.94


def test_curve_band_covers_low_and_high_values_of_a_skewed_quantity(skewed_imputer):
    true_curves = np.exp(SKEWED_TEST_COHORT.compute_curves())

    values, lower, upper = predict_band(skewed_imputer, SKEWED_VISITS, band="curve")

    for mask in (values < np.median(values), values > np.median(values)):
        assert 0.85 < metrics.coverage(true_curves[mask], lower[mask], upper[mask]) < 0.95


def test_slope_band_covers_the_slopes_of_a_skewed_quantity(skewed_imputer):
    true_slopes = np.exp(SKEWED_TEST_COHORT.compute_curves()) * SKEWED_TEST_COHORT.compute_slopes()

    _, lower, upper = predict_band(skewed_imputer, SKEWED_VISITS, derivative=1)

    assert 0.85 < metrics.coverage(true_slopes, lower, upper) < 0.95


def test_intervals_and_draws_of_a_positive_quantity_are_positive(skewed_imputer):
    assert predict_band(skewed_imputer, SKEWED_VISITS, level=0.99).min() > 0
    assert skewed_imputer.sample(SKEWED_VISITS).value.min() > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "noise_std",
    [
        lambda ages, levels: 0.3 * np.exp((ages - 25) / 5),
        lambda ages, levels: 0.3 * np.exp(0.45 * levels),
    ],
    ids=["grows-with-time", "grows-with-level"],
)
def test_reading_band_adapts_to_heteroscedastic_noise(noise_std):
    train_cohort = Cohort(observation_count=8, noise_std=noise_std)
    test_cohort = Cohort(600, 8, seed=1, noise_std=noise_std)
    true_curves = test_cohort.compute_curves()
    stds = np.broadcast_to(noise_std(AGES, true_curves), true_curves.shape)
    observations = true_curves + stds * np.random.default_rng(0).normal(size=stds.shape)

    imputer = fit_gaussian_sand(train_cohort.visits, evaluate=fitting._cross_validate)
    _, lower, upper = predict_band(imputer, test_cohort.visits)

    for mask in (stds < np.quantile(stds, 1 / 3), stds > np.quantile(stds, 2 / 3)):
        assert 0.85 < metrics.coverage(observations[mask], lower[mask], upper[mask]) < 0.95


def test_predict_gives_the_covariate_effect_for_subjects_without_observations(treated_imputer):
    (drug_curve, placebo_curve), _, _ = predict_band(treated_imputer, UNOBSERVED_VISITS)

    np.testing.assert_allclose(drug_curve - placebo_curve, 3 * ((AGES - 20) / 10) ** 2, atol=0.4)


def test_predict_for_unobserved_subjects_is_independent_of_observed_ones(treated_imputer):
    expected, _, _ = predict_band(treated_imputer, UNOBSERVED_VISITS)

    actual, _, _ = predict_band(treated_imputer, PARTLY_OBSERVED_VISITS)

    np.testing.assert_allclose(actual[:2], expected)


def test_load_reproduces_draws_and_scores(treated_imputer, tmp_path):
    visits = PARTLY_OBSERVED_VISITS
    treated_imputer.save(tmp_path / "model")

    loaded = jaximpute.load(tmp_path / "model")

    assert_frame_equal(loaded.sample(visits), treated_imputer.sample(visits))
    assert_frame_equal(loaded.components(visits).scores, treated_imputer.components(visits).scores)


@pytest.mark.slow
def test_covariates_lower_the_error_if_relevant_and_keep_it_otherwise():
    train_cohort = Cohort(observation_count=3, effect=4)
    test_cohort = Cohort(500, 3, seed=1, effect=4)

    def add_covariates(visits):
        # The treated subjects are group 2 of 1 to 3, so the group's effect is not linear.
        group = np.where(visits.arm == "drug", 2, 1 + 2 * (visits.id % 2))
        site = [f"s{subject % 4}" for subject in visits.id]
        return visits.assign(group=group, weight=np.sin(visits.id), site=site)

    def compute_error(covariates):
        imputer = fit_gaussian_sand(add_covariates(train_cohort.visits), covariates=covariates)
        predictions = predict_curves(imputer, add_covariates(test_cohort.visits))
        return metrics.mse(test_cohort.compute_curves(), predictions)

    error_with_arm = compute_error(["arm"])

    assert error_with_arm < 0.7 * compute_error(None)
    assert compute_error(["arm", "weight", "site"]) < 1.02 * error_with_arm
    assert compute_error(["group"]) < 1.05 * error_with_arm


@pytest.mark.slow
@pytest.mark.usefixtures("small_networks")
def test_network_with_covariates_is_accurate_after_loading(monkeypatch, tmp_path):
    monkeypatch.setattr(fitting, "_is_significantly_better", lambda *_: True)
    cohort = Cohort(effect=4)
    imputer = CurveImputer(covariates=["arm"], steps=10, batch_size=16).fit(cohort.visits)
    imputer.save(tmp_path / "model")

    loaded = jaximpute.load(tmp_path / "model")
    values, lower, upper = predict_band(loaded, cohort.visits, band="curve")

    assert loaded.fitted_.model.params["covariate_summary"]["kernel"].shape == (1, 2)
    assert metrics.rmse(cohort.compute_curves(), values) < 0.3
    assert 0.85 < metrics.coverage(cohort.compute_curves(), lower, upper) < 0.95


@pytest.mark.slow
def test_components_match_the_true_ones_in_the_users_units():
    test_cohort = Cohort(100, 8, seed=1)
    ages = np.linspace(20, 30, 101)
    sine = np.sqrt(2) * np.sin(np.pi * (ages - 20) / 5)
    true_functions = np.array([np.ones(101), sine]) / np.sqrt(10)

    components = fit_gaussian_sand(Cohort(400).visits).components(test_cohort.visits, ages)

    np.testing.assert_allclose(components.mean, np.sin(0.3 * (ages - 20)), atol=0.15)
    np.testing.assert_allclose(components.explained, [1 / 1.36, 0.36 / 1.36], atol=0.05)
    inner_products = np.trapezoid(true_functions * components.functions.to_numpy().T, ages)
    np.testing.assert_allclose(np.abs(inner_products), 1, atol=0.02)
    true_scores = np.sqrt(10) * test_cohort.scores[..., 0].T * [1, 0.6] * np.sign(inner_products)
    assert list(components.scores.index) == list(range(100))
    assert metrics.rmse(true_scores, components.scores.to_numpy()) < 0.6


@pytest.mark.slow
def test_derivative_is_per_day_and_smooth_between_shared_dates():
    rng = np.random.default_rng(0)
    days = np.arange(0, 24, 4)
    daily_gains = rng.uniform(2, 4, (40, 1))
    weights = 40 + daily_gains * days + rng.normal(0, 0.5, (40, 6))
    dates = pd.Timestamp("2026-01-01") + pd.to_timedelta(np.tile(days, 40), "D")
    visits = create_table(dates, weights)

    imputer = CurveImputer("pace").fit(visits)
    slopes = predict_curves(imputer, visits, pd.date_range(dates[0], periods=21), derivative=1)

    assert metrics.rmse(daily_gains * np.ones(21), slopes) < 0.1


def test_predict_resolves_an_early_peak_where_the_observations_are_dense():
    rng = np.random.default_rng(0)
    hours = np.exp(rng.uniform(np.log(0.05), np.log(200), (150, 6)))
    doses = rng.uniform(8, 12, (150, 1))

    def compute_concentrations(times):
        return doses * (np.exp(-times / 3) - np.exp(-4 * times))

    visits = create_table(hours, compute_concentrations(hours) + rng.normal(0, 0.2, hours.shape))
    early_hours = np.linspace(0.1, 2, 20)
    true_curves = compute_concentrations(early_hours)
    true_slopes = (compute_concentrations(early_hours + 1e-6) - true_curves) / 1e-6

    imputer = fit_gaussian_sand(visits)

    assert metrics.rmse(true_curves, predict_curves(imputer, visits, early_hours)) < 0.3
    slopes = predict_curves(imputer, visits, early_hours, derivative=1)
    assert metrics.rmse(true_slopes, slopes) < 0.15 * true_slopes.std()
    default_times = imputer.predict(visits[:6], band="curve").time
    assert (default_times < 2).sum() > 20


@pytest.mark.slow
def test_report_of_a_small_study_is_cross_validated_on_every_observation():
    # The values are pure noise, which only an in-sample prediction could explain.
    visits = Cohort(25).visits.assign(value=np.random.default_rng(1).normal(size=125))

    report = CurveImputer("pace").fit(visits).report_

    assert report.held_out.item() == 125
    assert report.rmse.item() >= visits.value.std(ddof=0)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"arm": "sham"}, r"'arm' has the level 'sham'.*'drug', 'placebo'"),
        ({"arm": SMALL_VISITS.arm.mask(SMALL_VISITS.id == 4)}, "'arm' is missing for subject 4"),
        (
            {"arm": np.resize(["drug", "placebo"], 150)},
            "'arm' changes within subject 0, 1, 2, 3, 4 and 25 more",
        ),
        ({"value": 1000 + SMALL_VISITS.value}, "other units"),
    ],
    ids=["unknown-level", "missing-covariate", "varying-covariate", "other-units"],
)
def test_predict_rejects_invalid_data(treated_imputer, columns, message):
    with pytest.raises(DataError, match=message):
        treated_imputer.predict(SMALL_VISITS.assign(**columns), derivative=1)


def test_predict_rejects_an_unknown_band(treated_imputer):
    with pytest.raises(OptionError, match="band 'mean'"):
        treated_imputer.predict(SMALL_VISITS, band="mean")


def test_predict_gives_no_derivative_outside_the_fitted_range(treated_imputer):
    with pytest.warns(DataWarning, match="no derivative"):
        slopes = treated_imputer.predict(SMALL_VISITS, [50], derivative=1)

    assert slopes.value.isna().all()


@pytest.mark.parametrize("draws", [0, None])
def test_sample_rejects_an_invalid_draw_count(treated_imputer, draws):
    with pytest.raises(OptionError, match="draws must be a positive"):
        treated_imputer.sample(SMALL_VISITS, draws=draws)


def test_fit_rejects_covariates_for_a_method_without_a_prior():
    with pytest.raises(OptionError, match=r"'kernel' has no covariates.*sand, pace"):
        CurveImputer("kernel", covariates=["arm"]).fit(SMALL_VISITS)


@pytest.mark.parametrize(
    ("method", "message"),
    [("kernel", "'kernel' has no"), ("pace", "Fit it again")],
    ids=["method-without-prior", "prior-not-saved"],
)
def test_posterior_outputs_are_rejected_without_a_prior(method, message):
    imputer = jaximpute.load(FORMAT_1 / "sparse" / method)

    with pytest.raises(OptionError, match=message):
        imputer.sample(SMALL_VISITS)
    with pytest.raises(OptionError, match=message):
        imputer.components(SMALL_VISITS)
    with pytest.raises(OptionError, match=message):
        imputer.predict(SMALL_VISITS, band="curve")


@pytest.fixture
def run_curves_command(treated_imputer, tmp_path, monkeypatch):
    """Return a function that applies `treated_imputer` to `COMMAND_VISITS` at ages 22 and 25."""
    monkeypatch.chdir(tmp_path)
    COMMAND_VISITS.to_csv("in.csv", index=False)
    treated_imputer.save("model")

    def run_with_options(options):
        command = f"curves in.csv -o out.csv --model model --covariates arm --times 22 25 {options}"
        run_command(*command.split())
        return pd.read_csv("out.csv").astype(float)

    return run_with_options


@pytest.mark.parametrize(
    ("options", "keywords"),
    [("--derivative 1", {"derivative": 1}), ("--band curve", {"band": "curve"})],
)
def test_curves_command_matches_predict(run_curves_command, treated_imputer, options, keywords):
    expected = treated_imputer.predict(COMMAND_VISITS, [22, 25], **keywords)

    assert_frame_equal(run_curves_command(options), expected.astype(float))


def test_curves_command_matches_sample(run_curves_command, treated_imputer):
    expected = treated_imputer.sample(COMMAND_VISITS, [22, 25], draws=3)

    assert_frame_equal(run_curves_command("--draws 3"), expected.astype(float))


def test_curves_command_matches_components(run_curves_command, treated_imputer):
    expected = treated_imputer.components(COMMAND_VISITS, [22, 25])

    run_curves_command("--components components.csv --scores scores.csv")

    scores = pd.read_csv("scores.csv", index_col="id")
    assert_frame_equal(scores, expected.scores, check_index_type=False)
    np.testing.assert_allclose(pd.read_csv("components.csv")["mean"], expected.mean)


@pytest.mark.slow
def test_curves_command_plots_the_slopes_of_selected_subjects(run_curves_command):
    run_curves_command("--derivative 1 --plot out.png --subjects 3 5")

    assert Path("out.png").stat().st_size > 10_000


@pytest.mark.slow
def test_components_of_sparse_egg_counts_match_those_of_the_complete_data(real_data):
    flies = pd.read_csv(real_data / "longitudinal/medfly25.csv")
    covariance = flies.pivot(index="ID", columns="Days", values="nEggs").cov()
    expected = np.linalg.eigh(covariance).eigenvectors[:, [-1, -2]]
    sparse_flies = flies.groupby("ID").sample(6, random_state=0)

    imputer = fit_gaussian_sand(sparse_flies, id="ID", time="Days", value="nEggs")

    functions = imputer.components(sparse_flies).functions.to_numpy()[:, :2]
    cosines = (functions * expected).sum(0) / np.linalg.norm(functions, axis=0)
    assert (np.abs(cosines) > 0.95).all()


@pytest.mark.slow
def test_sand_beats_the_published_pace_on_cd4_counts(real_data):
    published_pace_error = 191.4
    wide_table = pd.read_csv(real_data / "longitudinal/cd4.csv")
    table = wide_table.melt("subject", var_name="time").dropna().astype(float)
    errors = []
    for seed in range(10):
        test_rows = table.sample(frac=0.2, random_state=seed)
        train_table = table.assign(value=table.value.mask(table.index.isin(test_rows.index)))

        imputer = fit_gaussian_sand(train_table, evaluate_in_sample, id="subject")
        predictions = imputer.predict(train_table, np.arange(-18.0, 43))

        matched = test_rows.merge(predictions, on=["subject", "time"], suffixes=("", "_predicted"))
        errors.append(metrics.mae(matched.value.to_numpy(), matched.value_predicted.to_numpy()))
        assert predictions.lower.min() > 0
    assert np.mean(errors) < published_pace_error

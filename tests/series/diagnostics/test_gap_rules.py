"""Gaps that are left missing because no fill has support in the data."""

import numpy as np
import pandas as pd
import pytest
from helpers import run_command
from pandas.testing import assert_frame_equal

import jaximpute
from jaximpute import Imputer, impute
from jaximpute.errors import DataWarning, OptionError

pytestmark = pytest.mark.filterwarnings("error::jaximpute.errors.DataWarning")

# The file, its options, the number of cells that are left, and the reason.
CASES = [
    ("retail_closed", {}, 40, "never observed at this level"),
    ("blank_flag", {}, 175, "single value, mostly blank"),
    ("shop_no_readings", {"id": "shop"}, 36, "subject has no readings"),
    ("weekend_backlog", {}, 26, "next reading includes the gap"),
    ("daily_reset", {}, 152, "total was reset"),
]


def make_daily_table(**columns):
    row_count = len(next(iter(columns.values())))
    return pd.DataFrame({"day": pd.date_range("2024-01-01", periods=row_count), **columns})


def count_unfilled_cells(table, **options):
    return int(impute(table, method="linear", **options).isna().sum().sum())


@pytest.mark.parametrize(("name", "options", "cell_count", "reason"), CASES)
def test_transform_leaves_and_reports_unsupported_cells(
    read_case, name, options, cell_count, reason
):
    table = read_case(name)
    imputer = Imputer("linear", **options).fit(table)
    with pytest.warns(DataWarning, match=f"Left {cell_count} cells .*unsupported='fill'"):
        filled = imputer.transform(table)
    assert filled.isna().sum().sum() == cell_count
    assert set(imputer.diagnose(table).reason) == {reason}
    assert_frame_equal(imputer.interval(table)[0].isna(), filled.isna())


@pytest.mark.parametrize(("name", "options"), [case[:2] for case in CASES])
def test_transform_fills_every_cell_with_unsupported_fill(read_case, name, options):
    assert count_unfilled_cells(read_case(name), unsupported="fill", **options) == 0


def test_fit_rejects_an_unknown_value_of_unsupported():
    with pytest.raises(OptionError, match="unsupported 'drop'"):
        Imputer(unsupported="drop").fit(np.arange(5.0))


def test_load_restores_the_gap_rules(read_case, tmp_path):
    table = read_case("retail_closed")
    Imputer("linear").fit(table).save(tmp_path / "model")
    gaps = jaximpute.load(tmp_path / "model").diagnose(table[:7])
    assert gaps[["column", "start"]].to_numpy().tolist() == [["units", "2024-01-07"]]


def test_fill_command_counts_the_unsupported_gaps(read_case, tmp_path, capsys):
    read_case("retail_closed").to_csv(tmp_path / "in.csv", index=False)
    command = ["fill", str(tmp_path / "in.csv"), "--method", "linear", "-o"]
    run_command(*command, str(tmp_path / "left.csv"))
    assert "(40 gaps in units). --unsupported fill fills them." in capsys.readouterr().out
    run_command(*command, str(tmp_path / "filled.csv"), "--unsupported", "fill")
    assert pd.read_csv(tmp_path / "filled.csv").units.notna().all()


def test_diagnose_lists_the_gaps_that_options_leave():
    values = np.array([np.nan, 1, np.nan, 3, np.nan, np.nan, 6])
    gaps = Imputer("linear", max_gap=1, extrapolate=False).fit(values).diagnose(values)
    expected = [[0, 0, "outside the readings"], [4, 5, "longer than max_gap"]]
    assert gaps[["start", "end", "reason"]].to_numpy().tolist() == expected


def test_transform_fills_a_constant_with_a_few_gaps():
    rng = np.random.default_rng(0)
    limit = np.where(rng.random(100) < 0.2, np.nan, 7.0)
    assert count_unfilled_cells(make_daily_table(x=rng.normal(size=100), limit=limit)) == 0


def test_transform_fills_a_sparse_clinical_panel():
    rng = np.random.default_rng(0)
    panel = rng.normal(size=(60, 1, 8)) + rng.normal(size=(60, 24, 8)).cumsum(axis=1) / 5
    panel[..., 0] = 1
    panel[rng.random(panel.shape) > [0.2, 0.9, 0.3, 0.2, 0.1, 0.1, 0.05, 0.05]] = np.nan
    # A static descriptor, and a variable that one of its levels never has.
    panel[..., 7] = np.arange(60)[:, None] % 2
    panel[::2, :, 2] = np.nan
    assert not np.isnan(impute(panel, method="linear")).any()


def test_transform_fills_a_column_that_is_absent_on_a_named_weekday():
    table = make_daily_table(x=np.random.default_rng(0).normal(size=280))
    table["weekday"] = table.day.dt.day_name()
    table.loc[table.weekday == "Sunday", "x"] = np.nan
    assert count_unfilled_cells(table) == 0


def test_transform_fills_an_outage_that_covers_a_level_by_chance():
    table = make_daily_table(x=np.random.default_rng(0).normal(size=300), mode=0)
    table.loc[120:145, "mode"] = 1
    table.loc[100:200, "x"] = np.nan
    assert count_unfilled_cells(table) == 0


@pytest.mark.parametrize("has_backlog", [True, False])
def test_diagnose_detects_a_backlog_in_noisy_counts(has_backlog):
    rng = np.random.default_rng(0)
    counts = rng.poisson(8, 300).astype(float)
    for start in range(10, 290, 14):
        end = start + rng.integers(1, 4)
        if has_backlog:
            counts[end] += counts[start:end].sum()
        counts[start:end] = np.nan
    gaps = Imputer("linear").fit(counts).diagnose(counts)
    assert len(gaps) == (20 if has_backlog else 0)


def test_diagnose_finds_a_monthly_reset_that_a_gap_hides():
    table = make_daily_table(total=np.random.default_rng(0).uniform(1, 3, 240))
    table["total"] = table.total.groupby(table.day.dt.month).cumsum()
    table.loc[table.day.between("2024-04-03", "2024-05-20"), "total"] = np.nan
    table.loc[table.day.between("2024-07-03", "2024-07-20"), "total"] = np.nan
    gaps = Imputer("linear").fit(table).diagnose(table)
    assert gaps.start.tolist() == [pd.Timestamp("2024-04-03")]


def test_transform_keeps_a_revised_total_between_the_ends_of_each_gap(read_case):
    table = read_case("revised_total").set_index("date")
    filled = impute(table, method="gaussian")
    assert ((table.ffill() <= filled) & (filled <= table.bfill())).all(axis=None)

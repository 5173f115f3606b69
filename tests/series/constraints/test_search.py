"""Which constraints a fit learns."""

import numpy as np
import pandas as pd
import pytest
from helpers import run_command

import jaximpute
from jaximpute import Imputer


def make_walks(row_count, column_count):
    return np.random.default_rng(0).normal(size=(row_count, column_count)).cumsum(axis=0)


def hide_cells(table, fraction=0.1):
    return table.mask(np.random.default_rng(1).random(table.shape) < fraction)


def learn_identities(table, **options):
    """Return each identity as its sorted absolute coefficients by name."""
    fitted = Imputer("linear", **options).fit(table).fitted_
    return [
        {
            fitted.schema.variables[column]: abs(coefficient)
            for column, coefficient in zip(identity.columns, identity.coefficients, strict=True)
        }
        for identity in fitted.constraints.identities
    ]


def test_constraints_lists_the_orders_of_daily_extremes(read_case):
    constraints = Imputer("linear").fit(read_case("minmax")).constraints_
    assert sorted(constraints) == ["tavg <= tmax", "tmin <= tavg", "tmin <= tmax"]


def test_constraints_is_empty_when_turned_off(read_case):
    assert Imputer("linear", constraints=False).fit(read_case("minmax")).constraints_ == []


def test_constraints_is_empty_with_few_complete_rows(read_case):
    assert Imputer("linear").fit(read_case("minmax")[:45]).constraints_ == []


def test_constraints_omits_an_order_that_one_row_breaks(read_case):
    table = read_case("minmax")
    table.loc[0, "tavg"] = table.tmax[0] + 0.1
    assert "tavg <= tmax" not in Imputer("linear").fit(table).constraints_


def test_constraints_omits_an_order_between_disjoint_ranges():
    table = pd.DataFrame(np.random.default_rng(0).random((100, 2)) + np.array([0, 5]))
    assert Imputer("linear").fit(table).constraints_ == []


def test_fit_finds_a_weighted_identity_between_rounded_columns():
    celsius = 2 * make_walks(200, 1)[:, 0]
    table = pd.DataFrame({"celsius": celsius, "fahrenheit": 1.8 * celsius + 32}).round(1)
    assert learn_identities(hide_cells(table)) == [{"celsius": 1.8, "fahrenheit": 1}]


def test_fit_finds_an_identity_in_float32():
    table = pd.DataFrame(1000 + make_walks(200, 4), columns=list("abcd"))
    table["total"] = table.a + table.b
    assert learn_identities(table.astype("float32")) == [{"a": 1, "b": 1, "total": 1}]


@pytest.mark.slow
def test_fit_finds_an_identity_in_a_wide_table_without_complete_rows():
    table = hide_cells(pd.DataFrame(make_walks(200, 300)).pipe(lambda x: x.assign(t=x[7] + x[150])))
    assert table.dropna().empty
    assert learn_identities(table) == [{"7": 1, "150": 1, "t": 1}]


def test_fit_finds_no_identity_between_close_sensors():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(10 * make_walks(300, 1) + rng.normal(0, 0.1, (300, 6))).round(2)
    assert learn_identities(table) == []


def test_fit_finds_no_weighted_identity_from_one_event():
    table = pd.DataFrame({"rain": np.zeros(100), "snow": np.zeros(100)})
    table.loc[50] = [3.7, 1.2]
    assert learn_identities(table) == []


def test_fit_limits_the_identities_of_a_table_of_low_rank():
    mixing = np.random.default_rng(1).normal(size=(2, 40))
    assert len(learn_identities(pd.DataFrame(make_walks(100, 2) @ mixing))) == 8


def test_inspect_notes_the_constraints_of_each_column(read_case):
    table = read_case("register_usage")
    assert jaximpute.inspect(table).note["usage_kwh"] == "usage_kwh = diff(register_kwh)"
    assert jaximpute.inspect(table, constraints=False).note["usage_kwh"] == ""


@pytest.mark.parametrize("command", ["inspect", "fill"])
@pytest.mark.parametrize("flags", [[], ["--no-constraints"]])
def test_commands_print_the_constraints_unless_turned_off(
    read_case, tmp_path, capsys, command, flags
):
    read_case("register_usage").to_csv(tmp_path / "in.csv", index=False)
    options = ["-o", str(tmp_path / "out.csv"), "--method", "linear"] if command == "fill" else []
    run_command(command, str(tmp_path / "in.csv"), *options, *flags)
    is_printed = "Constraints: usage_kwh = diff(register_kwh)." in capsys.readouterr().out
    assert is_printed == (not flags)

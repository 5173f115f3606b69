"""Options that take several values."""

import pytest
from helpers import run_command


@pytest.mark.parametrize(
    ("command_line", "expected_source", "expected_lists"),
    [
        ("in.csv -o x --time Date Time", "in.csv", {"time": ["Date", "Time"]}),
        ("--time Date Time in.csv -o x", "in.csv", {"time": ["Date", "Time"]}),
        ("--time t data -o x", "data", {"time": ["t"]}),
        (
            "--time a b in.dat --missing 1 9.5 -o x",
            "in.dat",
            {"time": ["a", "b"], "missing": ["1", "9.5"]},
        ),
        (
            "--missing -200 -9999 n.a --overwrite in.csv --out=x",
            "in.csv",
            {"missing": ["-200", "-9999", "n.a"]},
        ),
        ("--id a README.md -o x in.csv --id c", "in.csv", {"id": ["a", "README.md", "c"]}),
        ("--missing -- - -o x in.csv", "in.csv", {"missing": ["--", "-"]}),
    ],
)
def test_parse_args_separates_lists_from_the_input_path(
    command_line, expected_source, expected_lists, monkeypatch
):
    options = {}
    monkeypatch.setattr("jaximpute.cli.fill.run", options.update)

    run_command("fill", *command_line.split())

    lists = {name: value for name, value in options.items() if isinstance(value, list) and value}
    assert lists == expected_lists
    assert str(options["source"]) == expected_source
    assert str(options["out"]) == "x"

"""Tests of the rewriting of Python options as command-line flags."""

import shlex

import pytest

from jaximpute.cli_support.flags import get_flag, replace_options_with_flags
from jaximpute.messages import format_options


@pytest.mark.parametrize(
    ("option", "flag"),
    [
        ("id", "--id"),
        ("time_zone", "--time-zone"),
        ("kinds", "--kind"),
        ("hyperparameters", "--set"),
    ],
)
def test_get_flag_maps_option_name(option, flag):
    assert get_flag(option) == flag


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({"time": "when"}, ["--time", "when"]),
        ({"time": False}, ["--no-time"]),
        ({"add_rows": True}, ["--add-rows"]),
        ({"id": ["site", "plot"], "time": "year"}, ["--id", "site", "plot", "--time", "year"]),
        ({"missing": [-999, {"wave": 99.9}, "ERR"]}, ["--missing", "-999", "wave=99.9", "ERR"]),
        ({"kinds": {"wind": "angle"}}, ["--kind", "wind=angle"]),
        ({"id": "Site name"}, ["--id", "Site name"]),
        ({"ignore": ["it's", "$PATH", "a;b"]}, ["--ignore", "it's", "$PATH", "a;b"]),
        ({"time_format": "%d %b %Y"}, ["--time-format", "%d %b %Y"]),
    ],
)
def test_replace_options_with_flags_gives_shell_arguments(options, arguments):
    assert shlex.split(replace_options_with_flags(format_options(**options))) == arguments


def test_replace_options_with_flags_rewrites_every_span():
    message = "Pass `decimal='.'` or `decimal=','`, or use `date_order=`."
    expected = "Pass --decimal . or --decimal ,, or use --date-order."
    assert replace_options_with_flags(message) == expected


@pytest.mark.parametrize(
    "message", ["Set time=False.", "Call `fit` first.", "Pass `id=some_name`.", "Pass `id=[1,`."]
)
def test_replace_options_with_flags_keeps_other_text(message):
    assert replace_options_with_flags(message) == message

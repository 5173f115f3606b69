"""The ``jaximpute`` command and the options of its subcommands.

A subcommand is implemented by `run` in the module of the same name. That module is imported only
when the subcommand runs, so ``--help`` imports neither NumPy nor pandas.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from jaximpute import registry
from jaximpute.cli.options import (
    ConstraintsOption,
    IndependentOption,
    LevelOption,
    create_option,
    declare_input_options,
    declare_output_options,
    declare_plot_options,
    declare_schema_options,
    declare_training_options,
)
from jaximpute.cli_support.arguments import MultiValueCommand
from jaximpute.cli_support.process import report_errors_and_warnings, tune_jax

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Fill the gaps in time series and sparse curves.",
)

_OUTPUT_OPTIONS = ("out", "intervals", "components", "scores", "plot")
_CUSTOM_METHOD_HELP = "or your own design function, as PACKAGE.MODULE:FUNCTION."
_SERIES_METHOD_HELP = ", ".join(
    ["auto", *registry.NETWORKS, *registry.CLASSICAL_METHODS, _CUSTOM_METHOD_HELP]
)
_CURVE_METHOD_HELP = ", ".join(
    [*registry.CURVE_NETWORKS, *registry.CURVE_CLASSICAL_METHODS, _CUSTOM_METHOD_HELP]
)

OptionGroup = Callable[..., None]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line `arguments`, by default `sys.argv`, and exit."""
    with report_errors_and_warnings():
        app(args=arguments, prog_name="jaximpute")


def _register_command(name: str, *shared_groups: OptionGroup) -> Callable[[OptionGroup], None]:
    """Return a decorator that registers the subcommand `name`.

    The decorated function is never called. Its docstring is the subcommand's help, and its
    parameters, with those of `shared_groups`, are the options.
    """

    def register(command_group: OptionGroup) -> None:
        def run_command(**options: Any) -> None:
            tune_jax()
            module = importlib.import_module(f"jaximpute.cli.{name}")
            passed_options = {key: value for key, value in options.items() if value is not None}
            with _redirect_summary_to_stderr(passed_options):
                module.run(**passed_options)

        parameters = _merge_parameters([command_group, *shared_groups])
        run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        app.command(name, cls=MultiValueCommand, help=command_group.__doc__)(run_command)

    return register


def _merge_parameters(groups: Sequence[OptionGroup]) -> list[Parameter]:
    """Return the parameters of all `groups`: `source`, other required ones, and then the rest."""
    parameters: list[Parameter] = []
    for group in groups:
        parameters.extend(signature(group).parameters.values())

    def get_sort_key(parameter: Parameter) -> tuple[bool, bool]:
        is_optional = parameter.default is not Parameter.empty
        return is_optional, parameter.name != "source"

    return sorted(parameters, key=get_sort_key)


def _redirect_summary_to_stderr(
    options: Mapping[str, Any],
) -> contextlib.AbstractContextManager[object]:
    """Redirect printing to standard error if an output in `options` is standard output."""
    from jaximpute.io.outputs import is_standard_output  # Deferred to keep `--help` fast.

    output_paths = [options[name] for name in _OUTPUT_OPTIONS if name in options]
    if any(is_standard_output(path) for path in output_paths):
        return contextlib.redirect_stdout(sys.stderr)
    return contextlib.nullcontext()


@_register_command(
    "fill",
    declare_schema_options,
    declare_input_options,
    declare_output_options,
    declare_training_options,
    declare_plot_options,
)
def _declare_fill(
    method: Annotated[str | None, create_option(_SERIES_METHOD_HELP, "M")] = None,
    max_gap: Annotated[
        int | None, create_option("Leave gaps of more steps than this.", "N")
    ] = None,
    extrapolate: Annotated[
        bool | None, create_option("Fill before the first reading and after the last, or not.")
    ] = None,
    unsupported: Annotated[
        str | None,
        create_option("For gaps in which the data supports no fill. Default: leave.", "leave|fill"),
    ] = None,
    constraints: ConstraintsOption = None,
    independent: IndependentOption = None,
    add_rows: Annotated[
        bool | None, create_option("Add absent timestamps; or add no row, even in long format.")
    ] = None,
    bounds: Annotated[
        list[str] | None,
        create_option("Limits on fills; an empty side has none.", "COL=LOW:HIGH ..."),
    ] = None,
    intervals: Annotated[
        Path | None, create_option("Write each fill's interval to this file.", "FILE")
    ] = None,
    flags: Annotated[
        bool, create_option("Add a column NAME_filled for each filled column.", None, "--flags")
    ] = False,
    draws: Annotated[
        int | None, typer.Option(min=1, help="Write N tables, drawn jointly.", metavar="N")
    ] = None,
    scheduler: Annotated[
        str | None,
        create_option("For a directory, a Dask scheduler. Default: local workers.", "ADDRESS"),
    ] = None,
) -> None:
    """Write the same table with its gaps filled.

    IN and OUT may be directories of Parquet files, of any size. An interrupted run resumes when the
    command is repeated.
    """


@_register_command("inspect", declare_schema_options, declare_input_options)
def _declare_inspect(
    plot: Annotated[
        Path | None, create_option("Plot the positions of the gaps to this file.", "FILE")
    ] = None,
    constraints: ConstraintsOption = None,
) -> None:
    """Print each column's inferred role and kind, and its gaps. Nothing is fitted."""


@_register_command(
    "compare",
    declare_schema_options,
    declare_input_options,
    declare_training_options,
    declare_plot_options,
)
def _declare_compare(
    methods: Annotated[
        list[str] | None, create_option("Their names. Default: auto and the fast ones.", "M ...")
    ] = None,
    out: Annotated[
        Path | None, create_option("Write the scores to this file too.", "OUT", "-o", "--out")
    ] = None,
    plot: Annotated[
        Path | None, create_option("Plot the errors and the methods' fills to this file.", "FILE")
    ] = None,
    level: LevelOption = None,
    independent: IndependentOption = None,
    add_rows: Annotated[
        bool | None, create_option("Treat absent timestamps as gaps.", None, "--add-rows")
    ] = None,
) -> None:
    """Hold out some of the table's readings, and score how well each method fills them."""


@_register_command(
    "curves", declare_input_options, declare_output_options, declare_training_options
)
def _declare_curves(
    id: Annotated[
        str | None, create_option("The column that identifies a subject. Default: id.", "COL")
    ] = None,
    time: Annotated[str | None, create_option("The column of times. Default: time.", "COL")] = None,
    value: Annotated[
        str | None, create_option("The column of readings. Default: value.", "COL")
    ] = None,
    method: Annotated[str | None, create_option(_CURVE_METHOD_HELP, "M")] = None,
    times: Annotated[
        list[str] | None, create_option("The times of the output. Default: a grid.", "T ...")
    ] = None,
    covariates: Annotated[
        list[str] | None, create_option("Columns that are constant within a subject.", "COL ...")
    ] = None,
    band: Annotated[
        str | None, create_option("What lower and upper cover. Default: reading.", "reading|curve")
    ] = None,
    derivative: Annotated[
        int | None, create_option("1 gives each curve's velocity.", "0|1")
    ] = None,
    draws: Annotated[
        int | None, typer.Option(min=1, help="Write N draws of each curve instead.", metavar="N")
    ] = None,
    components: Annotated[
        Path | None, create_option("Write the mean and the eigenfunctions to this file.", "FILE")
    ] = None,
    scores: Annotated[
        Path | None, create_option("Write each subject's scores to this file.", "FILE")
    ] = None,
    subjects: Annotated[
        list[str] | None, create_option("The subjects to plot. Default: the first six.", "ID ...")
    ] = None,
) -> None:
    """Estimate a smooth curve for each subject, from a table with one row per reading."""


@_register_command("demo")
def _declare_demo(
    out: Annotated[Path, typer.Option(help="The output directory.")] = Path("jaximpute-demo"),
) -> None:
    """Simulate a sensor table with gaps, fill it, and compare the fills with the truth."""


@_register_command("tune")
def _declare_tune(
    time_limit: Annotated[
        float, typer.Option(min=1, help="The timeout of each trial, in seconds.")
    ] = 300,
) -> None:
    """Enable the GPU kernels that are correct and faster on this device; print its throughput."""

"""The command line that all studies share."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from jaximpute.cli_support.arguments import (
    HyperparametersOption,
    MultiValueCommand,
    parse_hyperparameters,
)
from jaximpute.cli_support.process import print_logs, report_errors_and_warnings, tune_jax
from jaximpute.custom_methods import is_custom_method
from jaximpute.experiments.runner import run_study
from jaximpute.experiments.study import Preset, Study, StudyOptions
from jaximpute.locations import check_local_input, check_local_output
from jaximpute.registry import check_choice, check_method

_PAPER_SEED_COUNT = 3

_PresetOption = Annotated[Preset, typer.Option(help="Seconds, minutes, or the full protocol.")]
_MethodsOption = Annotated[list[str] | None, typer.Option(help="One or more methods, or 'all'.")]
_PartsOption = Annotated[list[str] | None, typer.Option(help="One or more parts, or 'all'.")]
_SeedCountOption = Annotated[
    int | None,
    typer.Option("--seeds", min=1, help="The number of seeds. Default: 3 for paper, else 1."),
]
_DataDirOption = Annotated[
    Path | None, typer.Option(help="Default: $JAXIMPUTE_DATA, else download.")
]
_SimulatedOption = Annotated[bool, typer.Option("--simulated", help="Use generated data.")]
_OutputDirectoryOption = Annotated[
    Path, typer.Option("--out", help="The directory for results and figures.")
]


def main(study: Study, arguments: Sequence[str] | None = None) -> None:
    """Parse the command line, run `study` and exit.

    Args:
      study: The study to run.
      arguments: The command-line arguments. The default is ``sys.argv[1:]``.
    """
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    default_output_directory = Path("runs") / study.name

    @app.command(cls=MultiValueCommand, help=_format_help(study))
    def run_command(
        preset: _PresetOption = Preset.QUICK,
        methods: _MethodsOption = None,
        parts: _PartsOption = None,
        seed_count: _SeedCountOption = None,
        hyperparameters: HyperparametersOption = None,
        data_dir: _DataDirOption = None,
        simulated: _SimulatedOption = False,
        output_directory: _OutputDirectoryOption = default_output_directory,
    ) -> None:
        named_methods = tuple(methods or ())
        if preset is Preset.PAPER:
            seed_count = seed_count or _PAPER_SEED_COUNT
        else:
            methods = methods or list(study.quick_methods)
            parts = parts or list(study.quick_parts)

        with report_errors_and_warnings(), print_logs("speed", sys.stdout):
            # This must precede the import of a custom method's module, which may initialise JAX.
            tune_jax()
            options = StudyOptions(
                preset=preset,
                methods=_select_methods(study, methods or ()),
                parts=_select_parts(study, parts or ()),
                seeds=tuple(range(seed_count or 1)),
                data_dir=check_local_input("--data-dir", data_dir) if data_dir else None,
                simulated=simulated,
                output_directory=check_local_output("--out", output_directory),
                hyperparameters=parse_hyperparameters(hyperparameters or []),
                named_methods=named_methods,
            )
            run_study(study, options)
            print(f"Results and figures are in {output_directory}")

    app(args=arguments)


def _format_help(study: Study) -> str:
    """List the study's methods and parts, for ``--help``."""
    methods = ", ".join(study.methods)
    parts = ", ".join([*study.parts, *study.subparts])
    return (
        f"Methods: {methods}, or your own design function, as PACKAGE.MODULE:FUNCTION.\n\n"
        f"Parts: {parts}."
    )


def _select_methods(study: Study, names: Sequence[str]) -> tuple[str, ...]:
    """Validate `names` and return the methods to run. No names, or ``all``, selects all."""
    for name in names:
        method = name.removesuffix(study.method_suffix) if is_custom_method(name) else name
        check_method(method, [*study.methods, "all"])
    if not names or "all" in names:
        names = [*study.methods, *filter(is_custom_method, names)]
    return tuple(dict.fromkeys(names))


def _select_parts(study: Study, names: Sequence[str]) -> tuple[str, ...]:
    """Validate `names` and return the parts to run. No names, or ``all``, selects all."""
    for name in names:
        check_choice("part", name, [*study.parts, *study.subparts, "all"])
    if not names or "all" in names:
        names = study.parts
    return tuple(dict.fromkeys(names))

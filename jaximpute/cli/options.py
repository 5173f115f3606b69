"""Groups of options that several commands share.

Each group is a function whose signature declares the options. It is never called.
"""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaximpute.cli_support.arguments import HyperparametersOption

_SENTINEL_METAVAR = "[COL=]TEXT ..."


def create_option(help_text: str, metavar: str | None = None, *flags: str) -> Any:
    """Return a Typer option that hides its default: None stands for the library's own default."""
    return typer.Option(*flags, help=help_text, metavar=metavar, show_default=False)


LevelOption = Annotated[
    float | None, create_option("The fraction that intervals should cover. Default: 0.9.", "P")
]
ConstraintsOption = Annotated[
    bool | None, create_option("Use the relations that hold in every complete row, or not.")
]
IndependentOption = Annotated[
    bool | None, create_option("Fill each subject from its own rows only.", None, "--independent")
]


def declare_input_options(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="IN", help="A CSV, TSV, Excel or Parquet file, compressed CSV, or - for a pipe."
        ),
    ],
    sheet: Annotated[
        str | None, create_option("The workbook's sheet, if several hold tables.", "NAME")
    ] = None,
    range: Annotated[
        str | None, create_option("The table's cells in a workbook, with its header.", "A1:D400")
    ] = None,
    missing: Annotated[
        list[str] | None,
        create_option("Values that denote a gap, such as -200 or ERR.", _SENTINEL_METAVAR),
    ] = None,
    not_missing: Annotated[
        list[str] | None,
        create_option("Readings that only resemble such values.", _SENTINEL_METAVAR),
    ] = None,
    decimal: Annotated[
        str | None, create_option("The decimal separator, where 1,234 is ambiguous.", ".|,")
    ] = None,
    date_order: Annotated[
        str | None, create_option("For dates such as 03/04/2020.", "dmy|mdy|ymd")
    ] = None,
    encoding: Annotated[
        str | None, create_option("The file's encoding, if it is detected wrongly.", "NAME")
    ] = None,
    header_line: Annotated[
        int | None,
        typer.Option(min=1, help="The header's line or row, if detected wrongly.", metavar="N"),
    ] = None,
    data_line: Annotated[
        int | None,
        typer.Option(
            min=1, help="The first line or row of data, if detected wrongly.", metavar="N"
        ),
    ] = None,
) -> None:
    """Declare the options of the commands that read a table."""


def declare_output_options(
    out: Annotated[
        Path,
        create_option("Where to write the result; - is standard output.", "OUT", "-o", "--out"),
    ],
    level: LevelOption = None,
    plot: Annotated[
        Path | None, create_option("Plot the result to this PNG, SVG or PDF file.", "FILE")
    ] = None,
    model: Annotated[
        Path | None, create_option("Use this saved model, and fit nothing.", "DIR")
    ] = None,
    save_model: Annotated[Path | None, create_option("Save the fitted model here.", "DIR")] = None,
    overwrite: Annotated[bool, create_option("Allow OUT to be IN.", None, "--overwrite")] = False,
) -> None:
    """Declare the options of the commands that write a model's result."""


def declare_training_options(
    steps: Annotated[
        int | None, create_option("Training steps. Default: from the data's size.", "N")
    ] = None,
    size: Annotated[
        str | None, create_option("The network's size. Default: small.", "small|large")
    ] = None,
    hyperparameters: HyperparametersOption = None,
    seed: Annotated[int | None, create_option("The random seed. Default: 0.", "N")] = None,
) -> None:
    """Declare the options of the commands that fit a model."""


def declare_schema_options(
    time: Annotated[
        list[str] | None, create_option("The time column, or a date and a time.", "COL ...")
    ] = None,
    id: Annotated[
        list[str] | None, create_option("The columns that identify a subject.", "COL ...")
    ] = None,
    no_time: Annotated[
        bool, create_option("Rows are equally spaced, and in time order.", None, "--no-time")
    ] = False,
    no_id: Annotated[
        bool, create_option("The table is one series: it has no subjects.", None, "--no-id")
    ] = False,
    time_format: Annotated[
        str | None, create_option("A strptime format, for times that are not recognized.", "FORMAT")
    ] = None,
    time_zone: Annotated[
        str | None, create_option("The zone of local times, such as Europe/Berlin.", "ZONE")
    ] = None,
    variable: Annotated[
        str | None, create_option("In long format, the column of names.", "COL")
    ] = None,
    value: Annotated[
        str | None, create_option("In long format, the column of readings.", "COL")
    ] = None,
    columns: Annotated[
        list[str] | None,
        create_option("Fill only these, and use the others as predictors.", "COL ..."),
    ] = None,
    ignore: Annotated[
        list[str] | None, create_option("Neither fill these nor use them as predictors.", "COL ...")
    ] = None,
    kind: Annotated[
        list[str] | None, create_option("amount, count, state, angle or total.", "COL=KIND ...")
    ] = None,
) -> None:
    """Declare the options that override the inferred schema of a table of series."""


def declare_plot_options(
    plot_columns: Annotated[
        list[str] | None, create_option("Plot these. Default: the longest gaps.", "COL ...")
    ] = None,
    plot_subject: Annotated[
        list[str] | None, create_option("Plot this subject, named by each id column.", "ID ...")
    ] = None,
    plot_period: Annotated[
        list[str] | None, create_option("Plot all of this period, such as 2024-03.", "FROM [TO]")
    ] = None,
) -> None:
    """Declare the options that select the cells of a plot of series."""

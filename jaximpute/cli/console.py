"""Printing of the commands' text and tables."""

from __future__ import annotations

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table

from jaximpute.cli_support.flags import replace_options_with_flags

# Rich would limit output to a pipe or a log file to 80 columns.
_NON_TERMINAL_WIDTH = 160


def create_console() -> Console:
    """Return a console that prints text literally, since column names may resemble markup."""
    width = None if Console().is_terminal else _NON_TERMINAL_WIDTH
    return Console(markup=False, highlight=False, emoji=False, width=width)


def print_lines(*lines: str) -> None:
    """Print each of `lines` without wrapping it, with flags in place of Python options."""
    create_console().print(replace_options_with_flags("\n".join(lines)), soft_wrap=True)


def print_table(headers: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    """Print `rows` as aligned columns under `headers`."""
    table = Table(*headers, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(replace_options_with_flags, row))
    create_console().print(table)

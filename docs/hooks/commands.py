"""MkDocs hook that generates the command reference from the Typer app, so it matches ``--help``."""

import html
from typing import Any

import typer.main
from mkdocs.structure.pages import Page

from jaximpute.cli import app

REFERENCE_URI = "api/commands.md"


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Append a section for each command to the page at `REFERENCE_URI`."""
    if page.file.src_uri != REFERENCE_URI:
        return markdown
    group: Any = typer.main.get_command(app)
    sections = [_format_command(name, command) for name, command in group.commands.items()]
    return "\n\n".join([markdown, *sections])


def _format_command(name: str, command: Any) -> str:
    """Return a Markdown section with a command's help, its usage and a table of its options."""
    context = typer.Context(command, info_name=f"jaximpute {name}")
    usage = command.get_usage(context).removeprefix("Usage: ")
    rows = ["| Option | Meaning |", "|---|---|"]
    for parameter in command.params:
        help_record = parameter.get_help_record(context)
        if help_record is not None:
            flags, description = help_record
            rows.append(f"| `{flags}` | {_escape_table_cell(description)} |")
    table = "\n".join(rows)
    return f"## jaximpute {name}\n\n{command.help}\n\n```text\n{usage}\n```\n\n{table}"


def _escape_table_cell(text: str) -> str:
    return html.escape(text, quote=False).replace("|", r"\|")

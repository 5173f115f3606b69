"""Tables and charts of a study's results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import pandas as pd
from rich.console import Console
from rich.table import Table

from jaximpute.experiments.study import StudyOptions
from jaximpute.plotting.figures import plot_bars

# Published scores by method and then by setting.
PublishedScores = Mapping[str, Mapping[str, float]]

# The console width when the output is a file or a pipe, at which no table wraps.
_REDIRECTED_WIDTH = 160


def print_table(
    title: str, results: pd.DataFrame, published: PublishedScores | None = None, digits: int = 3
) -> None:
    """Print the mean and the standard deviation over seeds, for each method and setting.

    Args:
      title: The table's title.
      results: The rows of one metric. If there are none, nothing is printed.
      published: Scores to show in parentheses beside the results.
      digits: The number of decimal places.
    """
    if results.empty:
        return
    published = published or {}
    settings = list(results.setting.unique())
    caption = "published figures in brackets" if published else None
    table = Table("method", *settings, title=title, caption=caption)
    for method, rows in results.groupby("method", sort=False):
        published_scores = published.get(method, {})
        cells = []
        for setting in settings:
            values = rows.value[rows.setting == setting]
            cells.append(_format_cell(values, published_scores.get(setting), digits))
        table.add_row(method, *cells)

    console = Console()
    if not console.is_terminal and not console.is_jupyter:
        console = Console(width=_REDIRECTED_WIDTH)
    console.print(table)


def index_by_setting(
    scores_by_method: Mapping[str, Sequence[float]], settings: Sequence[str]
) -> PublishedScores:
    """Key each method's published scores by `settings`, for `print_table`."""
    return {
        method: dict(zip(settings, scores, strict=True))
        for method, scores in scores_by_method.items()
    }


def plot_means(options: StudyOptions, file_stem: str, title: str, results: pd.DataFrame) -> None:
    """Save a bar chart for each setting, of each method's mean over seeds."""
    means_by_setting = {}
    for setting, rows in results.groupby("setting", sort=False):
        means_by_setting[setting] = rows.groupby("method", sort=False).value.mean().to_dict()
    path = options.output_directory / f"{file_stem}.png"
    plot_bars(path, means_by_setting, options.format_title(title))


def _format_cell(values: pd.Series, published_score: float | None, digits: int) -> str:
    """Format ``mean ±deviation (published)``, omitting the parts that are undefined."""
    text = ""
    if len(values) > 0:
        text += f"{values.mean():.{digits}f}"
    if values.nunique() > 1:
        text += f" ±{values.std():.{digits}f}"
    if published_score is not None:
        text += f" ({published_score:.{digits}f})"
    return text

"""A new workbook, for a table that comes from another format or that a command computes."""

import io
from collections.abc import Sequence
from pathlib import Path

import openpyxl
import pandas as pd
from openpyxl.cell import Cell
from openpyxl.styles import Font
from openpyxl.utils import get_column_letter

from jaximpute.io import formats
from jaximpute.io.excel.package import Package
from jaximpute.io.excel.sheet import Area
from jaximpute.io.excel.sheet_editor import SheetEditor
from jaximpute.io.excel.values import serialize_column, serialize_value
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing import numbers
from jaximpute.tables.parsing.text import TEXT, factorize_texts, match_pattern

_ISO_TIMESTAMP = r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,3})?)?)?"
_MIN_COLUMN_WIDTH = 12
_MAX_COLUMN_WIDTH = 42


def write_workbook(frame: pd.DataFrame, path: Path, descriptions: Sequence[Sequence[str]]) -> None:
    """Write one sheet, with a frozen header and the rows of `descriptions` above the table.

    Raises:
      DataError: If a sheet cannot hold the table.
    """
    heading = [list(map(str, frame.columns)), *descriptions]
    area = Area(1, 1, frame.shape[1], len(heading) + len(frame))
    formats.check_fits_sheet(area.bottom, area.right)

    # openpyxl writes the empty workbook. It would take several times as long for the cells.
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    sheet.title = "Sheet1"
    sheet.freeze_panes = f"A{len(heading) + 1}"
    sheet.calculate_dimension = lambda: str(area)
    bold = Cell(sheet)
    bold.font = Font(name=bold.font.name, size=bold.font.size, bold=True)
    heading_style = bold.style_id
    styles = []
    for index, (name, column) in enumerate(frame.items(), 1):
        template = Cell(sheet)
        template.number_format = _get_number_format(column)
        styles.append(template.style_id)
        width = max(len(str(name)) + 2, len(template.number_format) + 2, _MIN_COLUMN_WIDTH)
        sheet.column_dimensions[get_column_letter(index)].width = min(width, _MAX_COLUMN_WIDTH)
    content = io.BytesIO()
    workbook.save(content)

    package = Package(content.getvalue())
    editor = SheetEditor(package, sheet.title)
    for row, labels in enumerate(heading, 1):
        for index, label in enumerate(labels[: area.right], 1):
            editor.set_cell(row, index, heading_style, serialize_value(label, package.epoch))
    for index, (_, column) in enumerate(frame.items(), 1):
        for row, xml in enumerate(serialize_column(column, package.epoch), len(heading) + 1):
            editor.set_cell(row, index, styles[index - 1], xml)
    editor.save()
    package.save(path)


def parse_plain_columns(frame: pd.DataFrame, decimal_separator: str | None) -> pd.DataFrame:
    """Convert columns of text to numbers or dates, where that is unambiguous and loses nothing."""
    frame = frame.copy(deep=False)
    plain_number = rf"-?(0|[1-9]\d{{0,14}})([{decimal_separator or '.'}]\d+)?"
    for name in frame.columns[frame.dtypes == TEXT]:
        texts = factorize_texts(frame[name])[1]
        texts = texts[texts != ""]
        if match_pattern(texts, plain_number).all():
            parsed = numbers.convert_to_numeric(
                frame[name], ParseOptions(decimal=decimal_separator)
            )
        elif match_pattern(texts, _ISO_TIMESTAMP).all():
            parsed = pd.to_datetime(frame[name].str.strip(), format="ISO8601", errors="coerce")
        else:
            continue
        if parsed.nunique() == texts.nunique():  # Versions such as 1.1 and 1.10 must not merge.
            frame[name] = parsed
    return frame


def _get_number_format(column: pd.Series) -> str:
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.cat.categories.to_series()
    if column.dtype.kind == "m":
        return "[h]:mm:ss"
    if column.dtype.kind == "M":
        has_times = (column.dropna() != column.dropna().dt.normalize()).any()
        return "yyyy-mm-dd hh:mm:ss" if has_times else "yyyy-mm-dd"
    return "yyyy-mm-dd" if pd.api.types.infer_dtype(column) == "date" else "General"

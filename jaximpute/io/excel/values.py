"""Cell values: converted to a frame's columns, and back to XML."""

import datetime
import decimal
import math
import re
from xml.sax.saxutils import escape

import numpy as np
import pandas as pd
from jaxtyping import Shaped

from jaximpute.errors import DataError
from jaximpute.io.excel.sheet import ERROR_VALUE
from jaximpute.tables.parsing.numbers import MAX_EXACT_INTEGER
from jaximpute.tables.parsing.text import TEXT

# Excel counts a 29 February 1900, so its earlier serial numbers are off by one.
_MIN_DATE = datetime.datetime(1900, 3, 1)
_DAY = datetime.timedelta(days=1)
_MAX_DIGITS = 15
_MAX_TEXT_LENGTH = 32_767
# The characters that XML cannot hold, and text that looks like the escape sequence for one.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def format_value(value: object, decimal_separator: str = ".") -> str:
    """Return a cell's value as text. Times have milliseconds only where they are not zero."""
    match value:
        case None:
            return ""
        case float():
            return repr(value).removesuffix(".0").replace(".", decimal_separator)
        case datetime.datetime():
            return (
                value.isoformat(" ", "milliseconds").removesuffix(".000").removesuffix(" 00:00:00")
            )
        case datetime.timedelta():
            minutes, seconds = divmod(value.total_seconds(), 60)
            return f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(
                ".000"
            )
    return str(value)


def build_column(values: Shaped[np.ndarray, "rows"], decimal_separator: str) -> pd.Series:
    """Return `values` as numbers, dates or booleans if all have that type, and else as text."""
    column = pd.Series([None if value == ERROR_VALUE else value for value in values], dtype=object)
    inferred_type = pd.api.types.infer_dtype(column)
    if inferred_type in ("datetime", "date"):
        return column.astype("datetime64[us]")
    if inferred_type == "boolean":
        return column.astype("boolean")
    if inferred_type in ("empty", "integer", "floating", "mixed-integer-float"):
        floats = column.astype(float)
        is_large = floats.abs() >= MAX_EXACT_INTEGER
        # Programs other than Excel write integers that a float64 cannot hold.
        if not any(isinstance(value, int) for value in column[is_large]):
            return floats.astype(np.int64) if ((floats % 1 == 0) & ~is_large).all() else floats
    return pd.Series([format_value(value, decimal_separator) for value in values], dtype=TEXT)


def serialize_column(column: pd.Series, epoch: datetime.datetime) -> list[str]:
    """Return each cell's element from its type on, such as ``><v>1.5</v></c>``; "" for a gap."""
    is_missing = column.isna().tolist()
    if column.dtype.kind == "f" and column.dtype.itemsize < 8:
        column = column.fillna(0).astype(str).astype(float)  # 0.1, and not 0.10000000149.
    pairs = zip(column.tolist(), is_missing, strict=True)
    return ["" if missing else serialize_value(value, epoch) for value, missing in pairs]


def serialize_value(value: object, epoch: datetime.datetime) -> str:
    """Serialize one value. It is written as text if Excel would change it as a number."""
    match value:
        case bool():
            return f' t="b"><v>{value:d}</v></c>'
        case float() if math.isfinite(value):
            return f"><v>{format_value(value)}</v></c>"
        case int() if abs(value) < 10**_MAX_DIGITS:
            return f"><v>{value}</v></c>"
        case decimal.Decimal() if len(value.normalize().as_tuple().digits) <= _MAX_DIGITS:
            return serialize_value(float(value), epoch)
        case datetime.timedelta() if value >= datetime.timedelta(0):
            return serialize_value(value / _DAY, epoch)
        case datetime.date() if getattr(value, "tzinfo", None) is None:
            timestamp = datetime.datetime.fromisoformat(value.isoformat())
            if timestamp >= max(epoch, _MIN_DATE):
                return serialize_value(timestamp - epoch, epoch)
    return _serialize_text(str(value))


def _serialize_text(text: str) -> str:
    """Serialize `text` as an inline string, which never becomes a formula or a number."""
    if len(text) > _MAX_TEXT_LENGTH:
        raise DataError(
            f"The text {text[:20]!r}... exceeds the {_MAX_TEXT_LENGTH:,} characters of a cell."
        )
    escaped = escape(_NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text))
    space = ' xml:space="preserve"' if text != text.strip() else ""
    return f' t="inlineStr"><is><t{space}>{escaped}</t></is></c>' if text else ""

"""Text files, which may be compressed or piped, decoded to UTF-8 and encoded back."""

import bz2
import codecs
import contextlib
import errno
import functools
import gzip
import io
import lzma
import math
import re
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import charset_normalizer
import pyarrow as pa

from jaximpute.errors import DataError, OptionError
from jaximpute.io import formats
from jaximpute.messages import format_truncated_list

DELIMITERS = ",;\t|"
# Raised for a truncated or mislabelled archive. zipfile raises RuntimeError for an encrypted one.
ARCHIVE_ERRORS = (EOFError, OSError, RuntimeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)

# In order of preference. A table has too few letters to tell one legacy code page from another.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_BYTE_ORDER_MARK = "\ufeff"
_CHUNK_BYTES = 2**22


class Text(NamedTuple):
    """A decoded file.

    Attributes:
      content: UTF-8 that ends in a newline, and has no byte-order mark.
      suffix: The suffix of the uncompressed file.
      prefix: The byte-order mark, if there is one that `encoding` does not write by itself.
      newline: The ending of the first line.
    """

    content: bytes
    suffix: str
    encoding: str
    prefix: str
    newline: str
    has_final_newline: bool

    def iterate_lines(self) -> Iterator[str]:
        """Yield the lines, with their endings."""
        return io.TextIOWrapper(io.BytesIO(self.content), "utf-8", newline="")

    def write(self, chunks: Iterable[str], path: Path) -> None:
        """Write `chunks` of whole lines to `path`, in this file's encoding."""
        with (
            open_output(path) as file,
            io.TextIOWrapper(file, self.encoding, newline="") as stream,
        ):
            pending = self.prefix
            for chunk in chunks:
                stream.write(pending)
                pending = chunk
            stream.write(pending if self.has_final_newline else pending.removesuffix(self.newline))


def read_text(path: Path, encoding: str | None, name: str) -> Text:
    """Read, decompress and decode a file.

    Args:
      path: The file, or ``-`` for standard input.
      encoding: By default, the first of UTF-8, UTF-16, UTF-32 and Windows-1252 that is valid.
      name: The file's name in error messages.

    Raises:
      DataError: If the file is empty, damaged or too large, or is not text in that encoding.
      OptionError: If `encoding` is unknown.
    """
    content, suffix = _read_bytes(path, name)
    codec = encoding or _detect_encoding(content)
    try:
        text = content.decode(codec)
    except LookupError:
        raise OptionError(f"`encoding={encoding!r}` is unknown. Try utf-8 or cp1252.") from None
    except UnicodeError:
        text = None
    if text is None or "\0" in text:
        raise DataError(
            f"{name} is not {encoding or 'readable'} text. Pass `encoding=`, such as cp1252, "
            "cp1250, shift-jis or utf-16-le, or save it as CSV in UTF-8."
        )
    prefix = _BYTE_ORDER_MARK if text.startswith(_BYTE_ORDER_MARK) else ""
    if text == prefix:
        raise DataError(f"{name} is empty.")
    first_ending = re.search(r"\r\n?|\n", text)
    newline = first_ending[0] if first_ending else "\n"
    has_final_newline = text.endswith(("\r", "\n"))
    text = text.removeprefix(prefix) + ("" if has_final_newline else newline)
    return Text(text.encode(), suffix, codec, prefix, newline, has_final_newline)


@contextlib.contextmanager
def open_output(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for writing, with the compression that its suffix names."""
    if path.suffix.lower() != ".zip":
        with _open_stream(path, "wb") as file:
            yield file
        return
    member = path.stem if formats.get_format_suffix(path) else f"{path.stem}.csv"
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open(member, "w", force_zip64=True) as file,
    ):
        yield file


def _open_stream(path: Path, mode: str) -> IO[bytes]:
    suffix = path.suffix.lower()
    if suffix == ".zst":
        open_zstandard = pa.input_stream if mode == "rb" else pa.output_stream
        return open_zstandard(str(path), compression="zstd")
    open_gzip = functools.partial(gzip.GzipFile, compresslevel=6, mtime=0)
    openers: dict = {".gz": open_gzip, ".bz2": bz2.open, ".xz": lzma.open}
    return openers.get(suffix, open)(path, mode)


def _read_bytes(path: Path, name: str) -> tuple[bytes, str]:
    """Return the uncompressed content of `path`, and the suffix that names its format."""
    if path == Path("-"):
        if sys.stdin is None or sys.stdin.isatty():
            raise DataError("The input is -, but nothing is piped in. Name a file, or pipe one.")
        return _read_within_limit(sys.stdin.buffer, name), ""
    try:
        if path.suffix.lower() == ".zip":
            return _read_zip(path)
        with _open_stream(path, "rb") as file:
            return _read_within_limit(file, name), formats.get_format_suffix(path)
    except ARCHIVE_ERRORS as error:
        if getattr(error, "errno", None) in (errno.EACCES, errno.EIO):
            raise
        raise DataError(
            f"{path} is truncated, damaged, or not a {path.suffix} file ({error})."
        ) from None


def _read_zip(path: Path) -> tuple[bytes, str]:
    with zipfile.ZipFile(path) as archive:
        # Directories end in a slash, and macOS adds hidden files to every archive.
        members = [name for name in archive.namelist() if not re.search(r"(^|/)(\.[^/]*)?$", name)]
        if len(members) != 1:
            raise DataError(
                f"{path} must hold one file, but holds {len(members)}: "
                f"{format_truncated_list(members)}. Extract the table."
            )
        suffix = Path(members[0]).suffix.lower()
        formats.check_suffix(path, suffix)
        with archive.open(members[0]) as file:
            return _read_within_limit(file, str(path)), suffix


def _read_within_limit(file: IO[bytes], name: str) -> bytes:
    """Read `file`, but stop as soon as its separators prove that it has too many cells."""
    content = io.BytesIO()
    counts = dict.fromkeys(f"{DELIMITERS}\n".encode(), 0)
    for chunk in iter(functools.partial(file.read, _CHUNK_BYTES), b""):
        content.write(chunk)
        # The odd pieces of a split at quotation marks are quoted text, which has no separators.
        unquoted = b"".join(chunk.split(b'"')[::2])
        counts = {byte: count + unquoted.count(byte) for byte, count in counts.items()}
        formats.check_cell_count(max(counts.values()), name)
    return content.getvalue()


def _detect_encoding(content: bytes) -> str:
    # `best()` ranks by resemblance to prose, and takes the UTF-8 of "precio €" for Windows-1252.
    matches = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf)
    encoding = min((match.encoding for match in matches), key=_ENCODINGS.index, default="utf_8")
    # Python's utf_16 codec would write the file back in this machine's byte order.
    return "utf_16_be" if content.startswith(codecs.BOM_UTF16_BE) else encoding

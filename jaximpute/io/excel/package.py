"""A workbook as a zip archive of XML parts."""

import contextlib
import io
import posixpath
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.dom import minidom
from xml.parsers.expat import ExpatError

from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.reader.excel import ExcelReader
from openpyxl.xml.constants import ARC_CONTENT_TYPES, XLSM, XLSX

from jaximpute.errors import DataError
from jaximpute.io.text import ARCHIVE_ERRORS

# The signature of the legacy format, which also wraps an encrypted workbook.
_COMPOUND_FILE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_STRICT_NAMESPACE = b"http://purl.oclc.org/ooxml/"
# Higher levels take much longer on XML, and save little.
_COMPRESSION_LEVEL = 3


class Package:
    """The parts of the workbook `content`, and the edits that `save` applies to a copy.

    Attributes:
      main_part: The part that lists the sheets.
      sheet_parts: The part of each worksheet, by name.
      shared_strings: The texts that cells refer to by index.
      epoch: The date whose serial number is 0.
      edits: The new content of each changed part.
    """

    def __init__(self, content: bytes) -> None:
        reader = ExcelReader(io.BytesIO(content), read_only=True, keep_links=False)
        if _STRICT_NAMESPACE in reader.archive.read("_rels/.rels"):
            raise ValueError("it is Strict Open XML: save it as an Excel Workbook, .xlsx")
        reader.read_manifest()
        reader.read_strings()
        reader.read_workbook()
        sheets = [
            pair for pair in reader.parser.find_sheets() if pair[1].Type.endswith("/worksheet")
        ]
        self.archive: zipfile.ZipFile = reader.archive
        self.main_part: str = reader.parser.workbook_part_name
        self.sheet_parts: dict[str, str] = {sheet.name: link.target for sheet, link in sheets}
        self.visible_sheets = [sheet.name for sheet, _ in sheets if sheet.state == "visible"]
        self.shared_strings: list[str] = reader.shared_strings
        self.epoch = reader.wb.epoch
        self.edits: dict[str, bytes] = {}

    def read_part(self, part: str) -> bytes:
        """Return the current content of `part`."""
        return self.edits.get(part) or self.archive.read(part)

    def find_elements(self, part: str, name: str) -> list[minidom.Element]:
        """Return the elements of a small `part` that have this local `name`."""
        return find_elements(minidom.parseString(self.read_part(part)), name)

    @contextlib.contextmanager
    def edit_part(self, part: str) -> Iterator[minidom.Document]:
        """Edit a small `part`. Unlike ElementTree, a DOM keeps the prefixes that Excel requires."""
        document = minidom.parseString(self.read_part(part))
        yield document
        self.edits[part] = document.toxml("UTF-8", standalone=True)

    def get_related_parts(self, part: str, relationship: str) -> list[str]:
        """Return the parts that `part` links to by a `relationship`, such as ``"table"``."""
        if get_rels_path(part) not in self.archive.namelist():
            return []
        links = get_dependents(self.archive, get_rels_path(part))
        links = getattr(links, "Relationship", links)  # openpyxl 3.1.2 wraps the list.
        return [link.target for link in links if posixpath.basename(link.Type) == relationship]

    def save(self, path: Path) -> None:
        """Write the edited copy. Excel requires its content type to match its suffix."""
        types = (XLSX, XLSM) if path.suffix.lower() == ".xlsm" else (XLSM, XLSX)
        manifest = self.read_part(ARC_CONTENT_TYPES).decode()
        self.edits[ARC_CONTENT_TYPES] = manifest.replace(*types).encode()
        with zipfile.ZipFile(path, "w") as archive:
            for entry in self.archive.infolist():
                archive.writestr(
                    zipfile.ZipInfo(entry.filename, entry.date_time),
                    self.read_part(entry.filename),
                    zipfile.ZIP_DEFLATED,
                    _COMPRESSION_LEVEL,
                )


def open_package(path: Path) -> Package:
    """Open a workbook, and verify the checksum of every part."""
    content = path.read_bytes()
    if content.startswith(_COMPOUND_FILE_SIGNATURE):
        raise DataError(
            f"{path} has a password, or is an .xls file. Save it as .xlsx without a password."
        )
    with report_damage(path):
        package = Package(content)
        corrupt_part = package.archive.testzip()
        if corrupt_part:
            raise zipfile.BadZipFile(f"its part {corrupt_part} is corrupt")
    return package


@contextlib.contextmanager
def report_damage(name: object) -> Iterator[None]:
    """Convert the errors of parsing the workbook `name` to `DataError`."""
    try:
        yield
    except (*ARCHIVE_ERRORS, ExpatError, LookupError, SyntaxError, TypeError, ValueError) as error:
        raise DataError(f"{name} is damaged or is not a plain Excel workbook ({error}).") from None


def find_elements(parent: minidom.Document | minidom.Element, name: str) -> list[minidom.Element]:
    """Return the descendants of `parent` that have this local `name`, in any namespace."""
    return list(parent.getElementsByTagNameNS("*", name))

"""Cell styles: which of them display dates, and new ones for fills."""

import re

from openpyxl.styles.numbers import BUILTIN_FORMATS, STRIP_RE, is_date_format, is_timedelta_format

from jaximpute.io.excel.package import Package, find_elements

# The built-in formats whose codes depend on the locale, as those of East Asian dates do.
_LOCALE_DATE_FORMATS = dict.fromkeys([*range(27, 32), 36, *range(50, 59)], "y-m-d")
_LOCALE_TIME_FORMATS = dict.fromkeys(range(32, 36), "h:mm")


class Styles:
    """The styles of `package`, by the indices that cells give.

    Attributes:
      date_styles: Those that display a date or a time.
      clock_styles: Those that display only a time of day, or a duration.
    """

    def __init__(self, package: Package) -> None:
        self._package = package
        self._format_ids: list[str] = []
        self._derived_styles: dict[tuple[int, str], int] = {}
        codes = BUILTIN_FORMATS | _LOCALE_DATE_FORMATS | _LOCALE_TIME_FORMATS
        self._parts = package.get_related_parts(package.main_part, "styles")
        for part in self._parts:
            for parent in package.find_elements(part, "numFmts"):
                for element in find_elements(parent, "numFmt"):
                    codes[int(element.getAttribute("numFmtId"))] = element.getAttribute(
                        "formatCode"
                    )
            for parent in package.find_elements(part, "cellXfs"):
                styles = find_elements(parent, "xf")
                self._format_ids = [style.getAttribute("numFmtId") or "0" for style in styles]
        formats = [codes.get(int(format_id), "") for format_id in self._format_ids]
        self.date_styles = {style for style, code in enumerate(formats) if is_date_format(code)}
        self.clock_styles = {
            style for style in self.date_styles if _is_clock_format(formats[style])
        }

    def derive_style(self, style: int, template: int) -> int:
        """Return a style with the colours and borders of `style`, and the format of `template`."""
        if not 0 < style < len(self._format_ids) or template >= len(self._format_ids):
            return template
        format_id = self._format_ids[template]
        if self._format_ids[style] == format_id:
            return style
        next_style = len(self._format_ids) + len(self._derived_styles)
        return self._derived_styles.setdefault((style, format_id), next_style)

    def save(self) -> None:
        """Add the derived styles to the package's edits."""
        if not self._derived_styles:
            return
        with self._package.edit_part(self._parts[0]) as document:
            parent = find_elements(document, "cellXfs")[0]
            styles = find_elements(parent, "xf")
            for style, format_id in self._derived_styles:
                derived = styles[style].cloneNode(deep=True)
                assert derived
                parent.appendChild(derived)
                derived.setAttribute("numFmtId", format_id)
                derived.setAttribute("applyNumberFormat", "1")
            parent.setAttribute("count", str(len(styles) + len(self._derived_styles)))


def _is_clock_format(code: str) -> bool:
    letters = STRIP_RE.sub("", code).lower()
    return is_timedelta_format(code) or re.fullmatch("[^dy]*[hs][^dy]*", letters) is not None

"""Compares a command's output with a line of a documented transcript."""

import re

# On another CPU or library version, an iterative fit stops at a slightly different point.
_RELATIVE_TOLERANCE = 0.005
_NUMBER = re.compile(r"(\d+(?:\.\d+)?)")
_ELLIPSIS = "..."


def parse_transcript(transcript):
    """Yield each command of a console transcript, with the lines that it is documented to print.

    In a table whose last column is "seconds", that column's values are replaced by an ellipsis.
    """
    for entry in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]:
        command, *lines = entry.splitlines()
        expected_lines = []
        has_timings = False
        for line in lines:
            if has_timings:
                line = re.sub(r"[\d.]+$", _ELLIPSIS, line)
            has_timings = has_timings or line.endswith("  seconds")
            expected_lines.append(line)
        yield command, expected_lines


def is_matching_line(actual, expected):
    """Return whether `actual` has the text and the numbers of `expected`, ignoring spacing.

    Estimates (decimals, percentages and the operands of "±") may differ by `_RELATIVE_TOLERANCE`
    or by one unit in the last documented digit. Other integers, such as counts and dates, must be
    equal. If `expected` ends in an ellipsis, the rest of `actual` is ignored.
    """
    # In both lists, text is at the even indices and numbers are at the odd ones.
    actual_parts = _NUMBER.split(" ".join(actual.split()))
    expected_parts = _NUMBER.split(" ".join(expected.split()))
    if expected.endswith(f" {_ELLIPSIS}"):
        expected_parts[-1] = expected_parts[-1].removesuffix(_ELLIPSIS)
        actual_parts = actual_parts[: len(expected_parts)]
        actual_parts[-1] = actual_parts[-1][: len(expected_parts[-1])]
    if actual_parts[::2] != expected_parts[::2] or len(actual_parts) != len(expected_parts):
        return False
    for index in range(1, len(expected_parts), 2):
        tolerance = _compute_tolerance(*expected_parts[index - 1 : index + 2])
        if abs(float(actual_parts[index]) - float(expected_parts[index])) > tolerance:
            return False
    return True


def _compute_tolerance(preceding_text, number, following_text):
    """Return the absolute tolerance for a documented `number`: 0 unless it is an estimate."""
    is_estimate = (
        "." in number or preceding_text.endswith("± ") or following_text.startswith(("%", " ±"))
    )
    if not is_estimate:
        return 0
    decimal_count = len(number.partition(".")[2])
    # 1.5 units admit a difference of exactly one unit despite floating-point error, but not two.
    return max(1.5 * 10**-decimal_count, _RELATIVE_TOLERANCE * float(number))

"""Tests that the examples, transcripts and links of the README and the manual work as written."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import run_command
from transcripts import is_matching_line, parse_transcript

REPOSITORY_ROOT = Path(__file__).parent.parent
PAGES = [
    REPOSITORY_ROOT / "README.md",
    REPOSITORY_ROOT / "CONTRIBUTING.md",
    *sorted(REPOSITORY_ROOT.glob("docs/**/*.md")),
]


def find_code_blocks(page, language):
    """Return the contents of each fenced code block of `page` that is in `language`."""
    markdown = page.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE)


def check_transcript(transcript, capfd):
    """Run each command of `transcript`, and check that it prints every documented line."""
    for command, expected_lines in parse_transcript(transcript):
        program, *arguments = shlex.split(command)
        if program == "jaximpute":
            expects_error = any(line.startswith("Error") for line in expected_lines)
            run_command(*arguments, status=1 if expects_error else 0)
        else:
            subprocess.run([program, *arguments], check=True)
        output = "".join(capfd.readouterr())
        for expected in expected_lines:
            is_printed = any(is_matching_line(actual, expected) for actual in output.splitlines())
            assert is_printed, f"`{command}` did not print\n{expected}\nIts output was\n{output}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "python")], ids=lambda page: page.stem
)
def test_page_examples_run(page, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("docs").mkdir()
    for directory in (".", "docs"):
        shutil.copy(REPOSITORY_ROOT / "docs" / "pier.csv", directory)
    for transcript in find_code_blocks(page, "console"):
        check_transcript(transcript, capfd)
    # The examples of a page share one namespace, and check their own results with `assert`.
    code = "\n".join(find_code_blocks(page, "python"))
    assert "assert " in code
    exec(compile(code, str(page), "exec"), {"__name__": __name__})


def test_relative_links_exist():
    # This covers the Markdown in a clone. `mkdocs build --strict` checks the site and its anchors.
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ("2026-03-22 00:00,8.351,87.0", "2026-03-22 00:00,8.342132,87.0"),
        ("wind 84  gaussian 81%  11 ± 2", "  wind   84   gaussian 80%   10 ± 3"),
        ("air 1.5", "air 1.4"),
        ("Error: line 466 is bad. Pass --missing 1.", "Error: line 466 is bad. ..."),
        ("auto 87% 12.5", "auto 87% ..."),
    ],
)
def test_is_matching_line_accepts_small_differences(actual, expected):
    assert is_matching_line(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ("00:00,8.442132,87.0", "00:00,8.342132,87.0"),
        ("00:00,-8.342132,87.0", "00:00,8.342132,87.0"),
        ("00:00,,87.0", "00:00,8.342132,87.0"),
        ("air 1.6", "air 1.4"),
        ("Filled 441 cells.", "Filled 440 cells."),
        ("air 275 linear", "air 275 gaussian"),
        ("air 275 gaussian", "air 275"),
        ("Error: line 467 is bad. Pass --missing.", "Error: line 466 is bad. ..."),
        ("auto 50% 0.41", "auto 87% ..."),
    ],
)
def test_is_matching_line_rejects_wrong_values(actual, expected):
    assert not is_matching_line(actual, expected)


def test_parse_transcript_ignores_timings():
    transcript = "$ compare\n  method  mae  seconds\n  auto  0.66  0.41\n$ fill\nFilled 440\n"
    assert list(parse_transcript(transcript)) == [
        ("compare", ["  method  mae  seconds", "  auto  0.66  ..."]),
        ("fill", ["Filled 440"]),
    ]

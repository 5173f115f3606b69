"""Tests that the manual builds without broken links, and that its reference matches the code."""

import html
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaximpute

REPOSITORY_ROOT = Path(__file__).parent.parent


@pytest.fixture
def site_directory(tmp_path):
    pytest.importorskip("mkdocstrings", reason="The docs extra is not installed.")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=REPOSITORY_ROOT, check=True)
    return tmp_path


def extract_text(html_path):
    """Return the text of an HTML file, without tags and with whitespace collapsed."""
    text = re.sub(r"<[^>]+>", "", html_path.read_text(encoding="utf-8"))
    return " ".join(html.unescape(text).split())


@pytest.mark.slow
def test_mkdocs_build_applies_hooks(site_directory):
    # This is a single test because each xdist worker would build its own copy of the site.
    estimators = {"tables": jaximpute.Imputer(), "curves": jaximpute.CurveImputer()}
    for page_name, estimator in estimators.items():
        text = extract_text(site_directory / f"api/{page_name}.html")
        for name, default in estimator.get_params().items():
            entry_pattern = rf" {name} \([^()]+, default: {re.escape(repr(default))} \)"
            assert re.search(entry_pattern, text), name
        assert "Examples: >>> " in text

    for page_name, expected_text in [
        ("training", "Float[np.ndarray, 'rounds']"),
        ("models", "hidden_width (int, default: 256 )"),
        ("commands", "--date-order dmy|mdy|ymd For dates such as"),
    ]:
        assert expected_text in extract_text(site_directory / f"api/{page_name}.html")

    page_html = (site_directory / "st-impute.html").read_text(encoding="utf-8")
    (image_uri,) = re.findall(r'src="([^"]+patterns.png)"', page_html)
    source_image = REPOSITORY_ROOT / "experiments/results/activity/patterns.png"
    assert (site_directory / image_uri).read_bytes() == source_image.read_bytes()

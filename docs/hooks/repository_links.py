"""MkDocs hook that lets pages link to any file in the repository by its relative path.

The same links then work in a clone and on the site. Targets outside docs/ are copied into the site
under repository/, where a directory becomes a page that lists its files.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

DOCS_DIRECTORY = Path(__file__).resolve().parent.parent
REPOSITORY_ROOT = DOCS_DIRECTORY.parent
# The path of a Markdown link that has no URL scheme, without its anchor.
_LINK_PATH = re.compile(r"(?<=\]\()[^():#\s]+(?=[)#])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Rewrite the links of every page, and add their targets to the site, recursively."""
    pending_paths = [DOCS_DIRECTORY / page.src_uri for page in files.documentation_pages()]
    visited_paths = set(pending_paths)
    while pending_paths:
        path = pending_paths.pop()
        content: str | bytes
        if path.is_dir() or path.suffix == ".md":
            content, external_targets = _render_page(path)
            pending_paths += external_targets - visited_paths
            visited_paths |= external_targets
        else:
            content = path.read_bytes()
        uri = _get_site_uri(path)
        if path.is_relative_to(DOCS_DIRECTORY):
            files.src_uris[uri].content_string = content
        else:
            files.append(File.generated(config, uri, content=content))
    return files


def _render_page(path: Path) -> tuple[str, set[Path]]:
    """Return a page's Markdown with its links rewritten, and the link targets outside docs/."""
    if path.is_dir():
        source_directory = path
        markdown = _format_directory_listing(path)
    else:
        source_directory = path.parent
        markdown = path.read_text(encoding="utf-8")
    site_directory = Path(_get_site_uri(path)).parent
    external_targets = set()

    def rewrite_link(match: re.Match[str]) -> str:
        target = (source_directory / match[0]).resolve()
        if not target.exists() or not target.is_relative_to(REPOSITORY_ROOT):
            return match[0]  # MkDocs reports the broken link.
        if not target.is_relative_to(DOCS_DIRECTORY):
            external_targets.add(target)
        return Path(os.path.relpath(_get_site_uri(target), site_directory)).as_posix()

    return _LINK_PATH.sub(rewrite_link, markdown), external_targets


def _format_directory_listing(directory: Path) -> str:
    """Return a Markdown page that links to each public entry of `directory`."""
    lines = [f"# {directory.relative_to(REPOSITORY_ROOT).as_posix()}\n"]
    for name in sorted(entry.name for entry in directory.iterdir()):
        if not name.startswith((".", "_")):
            lines.append(f"- [{name}]({name})")
    return "\n".join(lines)


def _get_site_uri(path: Path) -> str:
    """Return the source URI that MkDocs uses for a file or directory of the repository."""
    if path.is_relative_to(DOCS_DIRECTORY):
        return path.relative_to(DOCS_DIRECTORY).as_posix()
    page_path = path / "index.md" if path.is_dir() else path
    return f"repository/{page_path.relative_to(REPOSITORY_ROOT).as_posix()}"

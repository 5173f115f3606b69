"""Path validation and the cache directory. Only checkpoints may be remote, in Cloud Storage."""

from __future__ import annotations

import os
import re
from pathlib import Path

from jaximpute.errors import OptionError

GCS_PREFIX = "gs://"
# A scheme has at least two characters, which excludes Windows drives. One slash is enough, because
# pathlib and Typer normalise `gs://` to `gs:/`.
_URL_PATTERN = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]+):([/\\]+|$)(?P<path>.*)", re.IGNORECASE)


def get_cache_directory() -> Path:
    """Return the directory for compiled programs, checkpoints, downloads and autotuning results.

    Raises:
      FileNotFoundError: If ``XDG_CACHE_HOME`` is unset and the user has no home directory, as in
        some containers.
    """
    try:
        cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    except RuntimeError:
        raise FileNotFoundError(
            "The user has no home directory to hold a cache. Set XDG_CACHE_HOME."
        ) from None
    return Path(cache_home) / "jaximpute"


def is_in_cache(path: str | Path) -> bool:
    """Return whether `path` is inside the cache directory, whose contents may be deleted."""
    try:
        return Path(path).resolve().is_relative_to(get_cache_directory().resolve())
    except OSError:
        return False


def check_local_input(name: str, path: str | Path) -> Path:
    """Check that an input path is local.

    Args:
      name: The name of the argument in the error message, such as ``--model``.
      path: The value of the argument. It need not exist.

    Returns:
      `path` as a `Path`.

    Raises:
      OptionError: If `path` is a URL, such as ``gs://bucket/model``.
    """
    advice = "Copy it to this machine, or mount its storage, and give that path."
    return _check_local_path(name, path, advice)


def check_local_output(name: str, path: str | Path) -> Path:
    """Check that an output path is local.

    Args:
      name: The name of the argument in the error message, such as ``--plot``.
      path: The value of the argument. Nothing is created there.

    Returns:
      `path` as a `Path`.

    Raises:
      OptionError: If `path` is a URL, such as ``gs://bucket/model``.
    """
    advice = "Give a path on this machine, and copy the result from there."
    return _check_local_path(name, path, advice)


def resolve_checkpoint_root(directory: str | Path) -> str:
    """Normalise a checkpoint directory to the form that Orbax requires.

    Args:
      directory: A local directory, or one in Cloud Storage.

    Returns:
      An absolute path, or a ``gs://`` URL.

    Raises:
      OptionError: If `directory` is a URL with another scheme, or without a bucket.

    Example:
      >>> resolve_checkpoint_root(Path("gs://bucket/run/"))
      'gs://bucket/run'
    """
    url = _parse_url(directory)
    if url is None:
        return str(Path(directory).resolve())
    if not url.startswith(GCS_PREFIX) or url == GCS_PREFIX:
        raise OptionError(
            f"checkpoints cannot be kept at {url}: the only URLs that Orbax writes to are "
            "gs://bucket/directory. Give such a URL, or a local or mounted directory."
        )
    return url


def _check_local_path(name: str, path: str | Path, advice: str) -> Path:
    url = _parse_url(path)
    if url is not None:
        raise OptionError(f"{name} must be a local path, not the URL {url}. {advice}")
    return Path(path)


def _parse_url(path: str | Path) -> str | None:
    """Return the URL that pathlib normalised to `path`, or None if `path` is local."""
    match = _URL_PATTERN.match(os.fspath(path))
    if match is None:
        return None
    scheme = match["scheme"].lower()
    url_path = match["path"].replace("\\", "/").rstrip("/")
    return f"{scheme}://{url_path}"

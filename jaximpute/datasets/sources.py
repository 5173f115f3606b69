"""Locates a public data file: in the user's data directory, in the cache, or at its publisher."""

from __future__ import annotations

import contextlib
import dataclasses
import http.client
import os
import shutil
import tarfile
import urllib.request
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import pooch

from jaximpute.errors import DataError
from jaximpute.locations import check_local_input, get_cache_directory

_SIMULATED_HINT = "Or pass --simulated to run the study on generated data."
_CONNECT_TIMEOUT_SECONDS = 5
_READ_TIMEOUT_SECONDS = 60
_MAX_CAUSE_LENGTH = 200
# pooch raises ValueError for a wrong checksum.
_DOWNLOAD_ERRORS = (OSError, ValueError, http.client.HTTPException)
_PARSE_ERRORS = (
    ValueError,
    LookupError,
    OSError,
    EOFError,
    zlib.error,
    tarfile.TarError,
    zipfile.BadZipFile,
)


@dataclasses.dataclass(frozen=True)
class DataSource:
    """One file of a public data set.

    Attributes:
      path: The file's path relative to a data directory, where it may also be gzipped.
      url: The address to download.
      sha256: The checksum of the download. Local copies may be repacked, so they are not checked.
      member: The file's name inside the download, if the download is a zip archive.
    """

    path: str
    url: str
    sha256: str | None
    member: str | None = None

    def locate_file(self, data_dir: str | Path | None = None) -> Path:
        """Return the local path of the file.

        Args:
          data_dir: The directory that contains `path`. The default is ``$JAXIMPUTE_DATA``. If that
            is unset too, the file is downloaded into the cache.

        Raises:
          DataError: If the file is not in the data directory, or the download fails.
        """
        data_dir = data_dir or os.environ.get("JAXIMPUTE_DATA")
        if not data_dir:
            return self._download_to_cache()
        directory = check_local_input("The data directory", data_dir)
        for candidate in (directory / self.path, directory / f"{self.path}.gz"):
            if candidate.is_file():
                return candidate
        raise DataError(
            f"{directory / self.path} is missing. Download {self.url} to that path. "
            f"{_SIMULATED_HINT}"
        )

    @contextlib.contextmanager
    def locate_for_parsing(self, data_dir: str | Path | None = None) -> Iterator[Path]:
        """Yield the path from `locate_file`, and convert any parse error to `DataError`."""
        path = self.locate_file(data_dir)
        try:
            yield path
        except _PARSE_ERRORS as error:
            cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
            raise DataError(
                f"{path} is corrupt or is not the expected file ({cause}). "
                f"Download it again from {self.url}."
            ) from error

    def _download_to_cache(self) -> Path:
        """Return the file's path in the cache, downloading it if it is not there."""
        cache_path = get_cache_directory() / "data" / self.path
        if cache_path.is_file():
            return cache_path
        try:
            return self._retrieve_with_fallback(cache_path)
        except _DOWNLOAD_ERRORS as error:
            cause = type(error).__name__
            if "SHA256" in str(error):
                cause = f"its SHA-256 checksum is not {self.sha256}"
            member_hint = f" ({self.member} in that archive)" if self.member else ""
            raise DataError(
                f"Could not download {self.url} ({cause}). "
                f"Get the file{member_hint} and save it as {cache_path}, "
                f"or pass a --data-dir that contains {self.path}. {_SIMULATED_HINT}"
            ) from error

    def _retrieve_with_fallback(self, cache_path: Path) -> Path:
        """Download with `requests`, and if that fails with `urllib`.

        The PM2.5 server is reported to send the archive to `urllib` but not to `requests`
        (https://github.com/ermongroup/CSDI/issues/16). `requests` is tried first because it
        bundles its own certificates.
        """
        requests_downloader = pooch.HTTPDownloader(
            timeout=(_CONNECT_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS)
        )
        try:
            return self._retrieve_file(cache_path, requests_downloader)
        except _DOWNLOAD_ERRORS:
            return self._retrieve_file(cache_path, _download_with_urllib)

    def _retrieve_file(self, cache_path: Path, downloader: Callable[..., None]) -> Path:
        """Download and verify `url`, and return the path of the file or the extracted member."""
        known_hash = f"sha256:{self.sha256}" if self.sha256 else None
        directory = cache_path.parent
        if not self.member:
            file_path = pooch.retrieve(
                self.url, known_hash, cache_path.name, directory, downloader=downloader
            )
            return Path(file_path)
        archive_name = self.url.rsplit("/", 1)[-1]
        member_paths = pooch.retrieve(
            self.url,
            known_hash,
            archive_name,
            directory,
            processor=pooch.Unzip([self.member]),
            downloader=downloader,
        )
        return Path(member_paths[0])


def check_content(is_valid: object, message: str) -> None:
    """Raise `ValueError` unless `is_valid`. `DataSource.locate_for_parsing` adds the path."""
    if not is_valid:
        raise ValueError(message)


def _download_with_urllib(url: str, output_path: str, _: pooch.Pooch | None) -> None:
    """Write the response to `output_path`. The signature is that of a pooch downloader."""
    with (
        urllib.request.urlopen(url, timeout=_READ_TIMEOUT_SECONDS) as response,
        Path(output_path).open("wb") as file,
    ):
        shutil.copyfileobj(response, file)

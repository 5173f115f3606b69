import functools
import hashlib
import http.server
import threading
import zipfile

import pytest

from jaximpute.datasets.sources import DataSource
from jaximpute.errors import DataError


class PublisherHandler(http.server.SimpleHTTPRequestHandler):
    """Serves files, but answers `requests` for ``/status-NNN.zip`` with HTML and that status."""

    def do_GET(self):
        is_requests = self.headers["User-Agent"].startswith("python-requests")
        if is_requests and self.path.startswith("/status-"):
            self.send_error(int(self.path.removeprefix("/status-").removesuffix(".zip")))
        else:
            super().do_GET()


@pytest.fixture
def base_url(tmp_path, monkeypatch):
    """Serve `tmp_path` on loopback, and yield its address. The download cache starts empty."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(PublisherHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_locate_file_rejects_wrong_checksum(tmp_path, base_url):
    (tmp_path / "a.txt").write_bytes(b"data")
    with pytest.raises(DataError, match=r"checksum is not 0{64}"):
        DataSource("set/a.txt", f"{base_url}/a.txt", "0" * 64).locate_file()

    # The rejected download must not be cached.
    (tmp_path / "a.txt").write_bytes(b"other")
    source = DataSource("set/a.txt", f"{base_url}/a.txt", hashlib.sha256(b"other").hexdigest())
    assert source.locate_file().read_bytes() == b"other"


def test_locate_file_downloads_once(tmp_path, base_url):
    (tmp_path / "a.txt").write_bytes(b"data")
    source = DataSource("set/a.txt", f"{base_url}/a.txt", hashlib.sha256(b"data").hexdigest())

    assert source.locate_file().read_bytes() == b"data"
    (tmp_path / "a.txt").unlink()
    assert source.locate_file().read_bytes() == b"data"


def test_locate_file_extracts_each_archive_member(tmp_path, base_url):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name in "ab":
            archive.writestr(f"nested/{name}.txt", name)

    for name in "ab":
        source = DataSource(f"set/{name}.txt", f"{base_url}/all.zip", None, f"nested/{name}.txt")
        assert source.locate_file().read_text() == name


@pytest.mark.parametrize("status", [200, 403])
def test_locate_file_falls_back_to_urllib(tmp_path, base_url, status):
    archive_path = tmp_path / f"status-{status}.zip"
    with zipfile.ZipFile(archive_path, "w") as archive:
        archive.writestr("nested/a.txt", "data")
    checksum = hashlib.sha256(archive_path.read_bytes()).hexdigest()

    source = DataSource("set/a.txt", f"{base_url}/{archive_path.name}", checksum, "nested/a.txt")

    assert source.locate_file().read_text() == "data"


def test_locate_file_explains_failed_download(base_url):
    message = r"/absent\.txt.*save it as .*set/absent\.txt.*--simulated"
    with pytest.raises(DataError, match=message):
        DataSource("set/absent.txt", f"{base_url}/absent.txt", None).locate_file()

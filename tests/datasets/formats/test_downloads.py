import functools
import hashlib
import http.server
import threading

import pytest

from visionkit.datasets.formats.downloads import download_file
from visionkit.errors import DataError

SHA256 = hashlib.sha256(b"content").hexdigest()


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("VISIONKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def base_url(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "file").write_bytes(b"content")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("sha256", [SHA256, None])
def test_file_is_downloaded_once(base_url, sha256):
    path = download_file(f"{base_url}/file", sha256, "a.zip")
    assert path.read_bytes() == b"content"
    assert download_file(f"{base_url}/gone", sha256, "a.zip") == path


@pytest.mark.parametrize(("filename", "sha256"), [("gone", SHA256), ("file", "0" * 64)])
def test_download_error_includes_target_path(base_url, cache_directory, filename, sha256):
    with pytest.raises(DataError, match="Download it manually") as exc_info:
        download_file(f"{base_url}/{filename}", sha256, "a.zip")
    assert str(cache_directory / "downloads" / "a.zip") in str(exc_info.value)
    assert not (cache_directory / "downloads" / "a.zip").exists()

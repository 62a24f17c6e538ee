import hashlib
import http.server
import threading
from functools import partial

import pytest

from fl_experiments.data.files.download import fetch
from fl_experiments.errors import InputError

CONTENT = b"pixels" * 1000


@pytest.fixture
def address(tmp_path, monkeypatch):
    monkeypatch.setenv("FL_EXPERIMENTS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "a.gz").write_bytes(CONTENT)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.parametrize("digest", [hashlib.md5, hashlib.sha256])
def test_a_file_is_fetched_once(tmp_path, address, digest):
    checksums = {"a.gz": digest(CONTENT).hexdigest()}
    folder = fetch("set", address, checksums)
    (tmp_path / "a.gz").unlink()
    assert fetch("set", address, checksums) == folder == tmp_path / "cache/set"
    assert [file.read_bytes() for file in folder.iterdir()] == [CONTENT]


@pytest.mark.parametrize(("name", "cause"), [("a.gz", "checksum"), ("absent.gz", "404")])
def test_a_failure_leaves_no_file_and_says_what_to_put_where(tmp_path, address, name, cause):
    with pytest.raises(InputError, match=f"{cause}.*Put {name} from {address} into {tmp_path}/cache/set"):
        fetch("set", address, {name: "0" * 32})
    assert list((tmp_path / "cache/set").iterdir()) == []


def test_mirrors_are_tried_until_one_has_the_right_content(tmp_path, address):
    (tmp_path / "changed").mkdir()
    (tmp_path / "changed/a.gz").write_bytes(b"other pixels")
    checksums = {"a.gz": hashlib.md5(CONTENT).hexdigest()}
    with pytest.raises(InputError, match=r"absent/a\.gz \(.*404.*, nor .*changed/a\.gz \(its checksum"):
        fetch("set", f"{address}absent/", checksums, [f"{address}changed/"])
    folder = fetch("set", f"{address}absent/", checksums, [f"{address}changed/", address, f"{address}changed/"])
    assert [file.read_bytes() for file in folder.iterdir()] == [CONTENT]

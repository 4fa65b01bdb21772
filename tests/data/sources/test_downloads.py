import functools
import hashlib
import http.server
import tarfile
import threading

import pytest
from support.datasets import generate_cifar_files, generate_idx_files, load_test_data, write_files

from minidl.data.sources import downloads
from minidl.data.sources.downloads import Cifar10Source, MnistSource
from minidl.errors import UserError
from minidl.utils import terminal


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A local HTTP server: its directory, its URL, and the requests that it receives."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            requests.append(self.path)

        def copyfile(self, source, output):
            is_truncated = (tmp_path / "truncate").exists()  # once, the connection breaks half way
            (tmp_path / "truncate").unlink(missing_ok=True)
            output.write(source.read(20 if is_truncated else -1))

    (tmp_path / "site").mkdir()
    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "site"))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("MINIDL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "RETRY_COUNT", 0)
    for source in (MnistSource, Cifar10Source):
        monkeypatch.setattr(source, "base_url", f"{url}/official")
    yield tmp_path / "site", url, requests
    server.shutdown()
    server.server_close()


def compute_md5_sums(directory):
    return {path.name: hashlib.md5(path.read_bytes()).hexdigest() for path in directory.iterdir()}


def test_a_named_data_set_is_verified_and_downloaded_once(mirror, monkeypatch):
    site, url, requests = mirror
    write_files(site, generate_idx_files())
    load_mirrored = functools.partial(load_test_data, {"type": "mnist", "mirror": url}, (4, 5, 1), (3,))
    with pytest.raises(UserError, match=r"cannot download .*/official/.*404"):
        load_test_data({"type": "mnist"}, (4, 5, 1), (3,))
    with pytest.raises(UserError, match="MD5 hash"):
        load_mirrored()
    monkeypatch.setattr(MnistSource, "md5_sums", compute_md5_sums(site))
    requests.clear()
    assert load_mirrored().fingerprint == load_mirrored().fingerprint
    assert len(requests) == 4


def test_check_downloads_nothing(mirror, cli):
    _, _, requests = mirror
    assert "will be downloaded" in cli.run("check", "lenet").stdout
    assert not requests
    assert "data.path=" in cli.run("check", "resnet18").stdout


def test_cifar10_is_read_from_its_archive(mirror, monkeypatch, tmp_path):
    site, url, _ = mirror
    with tarfile.open(site / "cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add(write_files(tmp_path / "batches", generate_cifar_files()[0]), "cifar-10-batches-bin")
    monkeypatch.setattr(Cifar10Source, "md5_sums", compute_md5_sums(site))
    assert len(load_test_data({"type": "cifar10", "mirror": url}, (32, 32, 3), (2,)).test) == 4
    for path in (site, site / "cifar-10-binary.tar.gz"):
        assert len(load_test_data({"type": "cifar10", "path": path}, (32, 32, 3), (2,)).test) == 4
    assert [path.name for path in site.iterdir()] == ["cifar-10-binary.tar.gz"]


def test_an_interrupted_download_is_retried_and_shows_progress(mirror, monkeypatch, tmp_path, capsys):
    site, url, requests = mirror
    write_files(site, generate_idx_files())
    monkeypatch.setattr(MnistSource, "md5_sums", compute_md5_sums(site))
    monkeypatch.setattr(downloads, "RETRY_COUNT", 1)
    monkeypatch.setattr(terminal, "PROGRESS_LINE_INTERVAL_SECONDS", 0)
    (tmp_path / "truncate").touch()
    assert len(load_test_data({"type": "mnist", "mirror": url}, (4, 5, 1), (3,)).test) == 30
    assert len(requests) == 5 and "t10k-images-idx3-ubyte.gz: " in capsys.readouterr().err

import hashlib
import http.server
import threading

import pytest

from fedsemi.core.errors import InputError
from fedsemi.data import download, sources


@pytest.fixture
def server(tmp_path, monkeypatch, idx_files, cifar_archive):
    """A server on loopback that stands in for every download address."""
    served = idx_files | {"cifar-10-python.tar.gz": cifar_archive()}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests.append(self.path)
            content = served[self.path[1:]]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(self.server.damage(content))

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.damage = [], bytes
        address = f"http://127.0.0.1:{server.server_port}/"
        for name, (_, sums) in sources.DOWNLOADS.items():
            own = {file: hashlib.md5(served[file]).hexdigest() for file in sums}
            monkeypatch.setitem(sources.DOWNLOADS, name, (address, own))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(sources, "DEBIAN_FASHION_MNIST", tmp_path / "debian")
        monkeypatch.setattr(download, "cache_folder", lambda name: tmp_path / "cache" / name)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("name", "files"), [("mnist", 4), ("fashion-mnist", 4), ("cifar10", 1)])
def test_a_set_is_downloaded_once_with_progress(server, load, capsys, name, files):
    assert load(name, clients=2).fingerprint == load(name, clients=2).fingerprint
    assert len(server.requests) == files
    printed = capsys.readouterr()
    assert "100%" in printed.err and not printed.out


def test_a_damaged_cached_file_is_fetched_again(server, load, tmp_path):
    whole = load("mnist", clients=2).fingerprint
    (tmp_path / "cache/mnist/train-labels-idx1-ubyte.gz").write_bytes(b"damaged")
    assert load("mnist", clients=2).fingerprint == whole and len(server.requests) == 5


@pytest.mark.parametrize(
    ("damage", "words"),
    [(lambda content: content[:-5], "5 more expected"), (lambda content: content[::-1], "does not match")],
)
def test_a_bad_download_leaves_nothing(server, load, tmp_path, damage, words):
    server.damage = damage
    with pytest.raises(InputError, match=words):
        load("cifar10")
    assert not list((tmp_path / "cache/cifar10").iterdir())


def test_offline_the_error_says_what_to_put_where(server, load, tmp_path, idx_files):
    server.shutdown()
    server.server_close()
    with pytest.raises(InputError) as caught:
        load("mnist")
    folder = tmp_path / "cache/mnist"
    assert all(word in str(caught.value) for word in (str(folder), *idx_files))
    for name, content in idx_files.items():
        (folder / name).write_bytes(content)
    assert len(load("mnist", clients=2).labels) == 80


def test_debians_fashion_mnist_saves_the_download(server, load, tmp_path, idx_files):
    (tmp_path / "debian").mkdir()
    for name, content in idx_files.items():
        (tmp_path / "debian" / name).write_bytes(content)
    assert len(load("fashion-mnist", clients=2).labels) == 80 and not server.requests

import io
import pickle
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cuda", "cpu"],
        help="where the tests marked `cuda` run. Without this option they are skipped if there is no GPU",
    )


def pytest_configure(config):
    if config.getoption("device") == "cuda" and not _has_gpu():
        raise pytest.UsageError("torch finds no CUDA device here, so the CUDA path cannot be tested.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not item.config.getoption("device") and not _has_gpu():
        pytest.skip("needs CUDA")


def _has_gpu():
    import torch

    return torch.cuda.is_available()


@pytest.fixture
def device(request):
    """For the tests marked `cuda`."""
    return request.config.getoption("device") or "cuda"


@pytest.fixture
def audit(tmp_path, monkeypatch):
    """Runs a small audit of digits in this process, without drawing its report."""
    from small import SMALL

    import fedsemi

    monkeypatch.setattr("fedsemi.runner.audit.write_run_report", lambda result: None)
    folders = (tmp_path / f"run-{number}" for number in range(1000))

    def audit(overrides=None, out=None):
        return fedsemi.run(SMALL, out or next(folders), overrides=overrides)

    return audit


@pytest.fixture
def command(tmp_path):
    """Runs the command line in a process of its own, in the test's folder."""

    def command(*arguments, **options):
        words = [sys.executable, "-m", "fedsemi", *map(str, arguments)]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False, **options)

    return command


@pytest.fixture
def cifar_archive():
    """An archive in CIFAR-10's format. An image's green plane is 20 times its label."""

    def batch(rows, protocol):
        labels = np.arange(rows) % 10
        pixels = np.random.default_rng(rows).integers(256, size=(rows, 3072), dtype=np.uint8)
        pixels[:, 1024:2048] = 20 * labels[:, None]
        return pickle.dumps({b"data": pixels, b"labels": labels.tolist()}, protocol)

    def archive(**replaced):
        members = {f"data_batch_{number}": batch(20, max(number, 2)) for number in range(1, 6)}
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as tar:
            for name, content in (members | {"test_batch": batch(10, 2)} | replaced).items():
                info = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))
        return buffer.getvalue()

    return archive


@pytest.fixture(scope="session")
def language(tmp_path_factory):
    """Overrides that make a small audit one of a tiny language model."""
    from tiny_language import language_settings

    return language_settings(tmp_path_factory.mktemp("language"))

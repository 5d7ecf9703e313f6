import subprocess
import sys

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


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

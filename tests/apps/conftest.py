from pathlib import Path

import pytest
from folders import app_folder

import fedsemi

FEW = {"audit.trials": 24, "audit.calibration_trials": 20, "audit.pairs": 48, "compute.workers": 0}
TINY = {
    "base": str(Path(__file__).parent),
    "data": {"source": "synthetic", "clients": 10, "rows": 600},
    "training": {"rounds": 2, "clients_per_round": 3},
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Audits a scenario with few replays, without drawing its report."""
    monkeypatch.setattr("fedsemi.runner.audit.write_run_report", lambda result: None)
    folders = (tmp_path / f"run-{number}" for number in range(1000))

    def run(scenario, overrides=None, out=None, size=FEW):
        return fedsemi.run(scenario, out or next(folders), overrides=size | (overrides or {}))

    return run


@pytest.fixture
def run_strategy(run):
    """Audits a strategy of `programs.py`, by default against a noise multiplier of 1."""

    def run_strategy(name, overrides=None, **options):
        claim = {} if "privacy.epsilon" in (overrides or {}) else {"privacy": {"noise_multiplier": 1.0}}
        return run(TINY | claim | {"flower": {"strategy": f"programs:{name}"}}, overrides, **options)

    return run_strategy


@pytest.fixture
def app(tmp_path):
    """Makes the folder of an app of this form, with edits to its files."""
    folders = (tmp_path / "apps" / f"app-{number}" for number in range(1000))
    return lambda form, *edits, **config: app_folder(next(folders), form, *edits, **config)

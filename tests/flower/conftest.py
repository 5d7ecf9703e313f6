import shutil
from pathlib import Path

import pytest

import fedsemi
import fedsemi.flower  # Turns Flower's telemetry off.
from fedsemi.scenario.shipped import shipped_scenarios

FEW_TRIALS = {"audit.trials": 60, "audit.calibration_trials": 24, "compute.workers": 0}
TINY = {
    "base": str(Path(__file__).parent),
    "data": {"source": "synthetic", "clients": 10, "rows": 600},
    "training": {"rounds": 2, "clients_per_round": 3},
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Audits a scenario with few trials, without drawing its report."""
    monkeypatch.setattr("fedsemi.runner.audit.write_run_report", lambda result: None)
    folders = (tmp_path / f"run-{number}" for number in range(1000))

    def run(scenario, overrides=None, out=None, size=FEW_TRIALS):
        return fedsemi.run(scenario, out or next(folders), overrides=size | (overrides or {}))

    return run


@pytest.fixture
def run_strategy(run):
    """Audits a strategy of `programs.py`."""
    return lambda name, overrides=None, **options: run(
        TINY | {"flower": {"strategy": f"programs:{name}"}}, overrides, **options
    )


@pytest.fixture
def app(tmp_path):
    """A copy of the shipped app, as its scenario and a function that edits one of its files."""
    folder = tmp_path / "app"
    shutil.copytree(shipped_scenarios()["flower/app"].with_name("quickstart-pytorch"), folder)

    def edit(name, old, new):
        path = folder / "pytorchexample" / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    return {"flower": {"app": str(folder)}}, edit

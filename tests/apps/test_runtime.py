"""fedsemi's own apps under `flwr run`."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from fedsemi.runner.ray_start import quiet_environment
from fedsemi.scenario.shipped import shipped_scenarios

SCENARIO = """
data = { source = "digits", clients = 6 }
training = { rounds = 3, clients_per_round = 4 }
"""


@pytest.mark.slow
def test_flwr_run_gives_the_same_snapshots(run, tmp_path):
    scenario, out, home = tmp_path / "small.toml", tmp_path / "flwr-run", tmp_path / "home"
    scenario.write_text(SCENARIO)
    home.mkdir()
    tools, app = Path(sys.executable).parent, shipped_scenarios()["flower/app"].with_name("builtin-app")
    words = [tools / "flwr", "run", app, "--stream", "--run-config", f"scenario='{scenario}' out='{out}'"]
    words += ["--federation-config", "num-supernodes=6 client-resources-num-cpus=1"]
    with quiet_environment(str(home)):
        environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}", "FLWR_HOME": str(home)}
    try:
        done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=300, check=False)
    finally:
        # `flwr run` leaves a SuperLink running. Only this test's processes have this home.
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get("FLWR_HOME") == str(home):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    expected = sorted((run(scenario).folder / "snapshots").iterdir())
    assert len(expected) == 4
    for path in expected:
        assert (out / "snapshots" / path.name).exists(), done.stdout + done.stderr
        for name, array in load_file(out / "snapshots" / path.name).items():
            np.testing.assert_allclose(array, load_file(path)[name], atol=1e-6)

"""Whatever ends an audit, none of the app's processes is left, and repeating the command finishes it."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest

from fedsemi.core.errors import AuditError

END = "    assert result.arrays"
DAEMON = "__import__('subprocess').Popen(['sleep', '600'], start_new_session=True)"


@pytest.fixture
def left(tmp_path, monkeypatch):
    """The processes that this test has started and that still run, once they have had time to end."""
    monkeypatch.setenv("STARTED_BY", str(tmp_path))

    def running():
        found = psutil.process_iter(["environ", "cmdline"])
        return [one for one in found if (one.info["environ"] or {}).get("STARTED_BY") == str(tmp_path)]

    def left(patience=20):
        deadline = time.monotonic() + patience
        while running() and time.monotonic() < deadline:
            time.sleep(0.1)
        return running()

    yield left
    for process in running():
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("__import__('os')._exit(0)", "process ended in round 4 with no exception"),
        ("__import__('time').sleep(600)", "hangs in round 4"),
        pytest.param("raise SystemExit(3)", r"(?s)in round 3, at its end:.*SystemExit: 3", marks=pytest.mark.slow),
    ],
)
def test_an_app_that_exits_or_hangs_leaves_no_process(run, app, left, monkeypatch, ending, words):
    monkeypatch.setattr("fedsemi.apps.process.PATIENCE_S", 1.5)
    with pytest.raises(AuditError, match=words.replace("round 4", "round 4, or after its last")):
        run(app("numpy_only", ("numpy_only.py", END, f"    {DAEMON}; {ending}")))
    assert left(0) == []


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["command", "actor"])
def test_a_killed_audit_leaves_no_process_and_is_finished_by_repeating_it(run, app, left, tmp_path, victim):
    folder, out = app("own_loop"), tmp_path / "killed"
    settings = {"privacy.noise_multiplier": 1, "audit.attacks": ["aimed"], "audit.pairs": 200}
    words = [sys.executable, "-m", "fedsemi", "run", folder, "--out", out]
    words += [
        f"--set={key}={value}" for key, value in (settings | {"compute.workers": 2 * (victim == "actor")}).items()
    ]
    with subprocess.Popen(words) as process:
        while not any(out.glob("trials/*/*.npz")):
            assert process.poll() is None
            time.sleep(0.05)
        family = psutil.Process(process.pid).children(recursive=True)
        actors = (one for one in family if one.name().startswith("ray::") and one.children())
        os.kill(next(actors).pid if victim == "actor" else process.pid, signal.SIGKILL)
    assert process.returncode == (0 if victim == "actor" else -signal.SIGKILL)
    assert left() == []
    resumed, whole = (run(folder, settings, out=path, size={"compute.workers": 0}) for path in (out, None))
    assert resumed.epsilon_lower == whole.epsilon_lower > 4


@pytest.mark.slow
def test_ray_actors_give_the_same_scores(run_strategy, left):
    settings = {"flower.mods": ["programs:counts_in_context"], "training.rounds": 3, "audit.rounds": [2]}
    here, there = (run_strategy("with_module_state", settings | {"compute.workers": workers}) for workers in (0, 2))
    np.testing.assert_array_equal(here.scores(), there.scores())
    assert here.epsilon_lower == there.epsilon_lower
    assert left() == []

"""Whatever stops a run, the same command finishes it with the same scores, and never with stale work."""

import errno
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import tomli_w
from filelock import FileLock
from outcomes import contents
from small import SMALL, TINY

import fedsemi
from fedsemi import AuditError, InputError
from fedsemi.runner import blocks, workers
from fedsemi.simulator.checkpoints import Checkpoints


def fail_after(monkeypatch, owner, name, calls, error):
    original, left = getattr(owner, name), iter(range(calls))

    def failing(*arguments):
        if next(left, None) is None:
            raise error
        return original(*arguments)

    monkeypatch.setattr(owner, name, failing)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("fedsemi.core.workspace._LARGEST_BLOCK", 256)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("where", ["training", "trials"])
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_stopped_run_resumes_where_it_was(audit, tmp_path, monkeypatch, where, error):
    settings = {
        "privacy.mechanism": "ftrl",
        "server.optimizer": "fedadam",
        "audit.rounds": [2, 3],
        "audit.trials": 1000,
    }
    undisturbed = audit(settings)
    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, AuditError)):
        fail_after(patch, *((Checkpoints, "save", 3) if where == "training" else (blocks, "save_arrays", 5)), error)
        audit(settings, tmp_path / "out")
    with pytest.raises(InputError, match="unfinished"):
        fedsemi.load(tmp_path / "out")
    fail_after(monkeypatch, workers, "run_block", 8 if where == "training" else 3, AssertionError("a block ran twice"))
    resumed = audit(settings, tmp_path / "out")
    assert resumed.rows == undisturbed.rows
    np.testing.assert_array_equal([resumed.scores(row) for row in (0, 1)], [undisturbed.scores(row) for row in (0, 1)])


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signalled_process_loses_no_block(audit, tmp_path, stop, status):
    scenario = SMALL | {"audit": SMALL["audit"] | {"trials": 170_000}}
    (tmp_path / "s.toml").write_text(tomli_w.dumps(scenario))
    process = subprocess.Popen(
        [sys.executable, "-m", "fedsemi", "run", "s.toml", "--out", "out"],
        cwd=tmp_path,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while process.poll() is None and not list(tmp_path.glob("out/trials/*/*.npz")):
        time.sleep(0.01)
    process.send_signal(stop)
    assert process.wait() == status
    saved = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/trials/*/*.npz")}
    resumed = audit({"audit.trials": 170_000}, tmp_path / "out")
    assert saved == {path: path.stat().st_mtime_ns for path in saved}
    np.testing.assert_array_equal(resumed.scores(), audit({"audit.trials": 170_000}).scores())


def test_a_finished_run_is_not_run_again(audit, monkeypatch):
    first = audit()
    fail_after(monkeypatch, workers, "run_block", 0, AssertionError("a block ran twice"))
    assert audit({"compute.workers": 2}, first.folder) == first


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"privacy.clip_norm": 0.6}, "privacy.clip_norm was 0.5, and is now 0.6"),
        ({"seed": 1}, "seed was 0"),
        ({"audit.calibration_trials": 50}, "calibration_trials was 0"),
    ],
)
def test_a_folder_of_other_settings_is_refused_untouched(audit, change, message):
    folder = audit().folder
    before = {path: content for path, content in contents(folder).items() if path.name != "run.log"}
    with pytest.raises(InputError, match=message):
        audit(change, folder)
    assert before.items() <= contents(folder).items()


def test_another_version_takes_a_new_folder_and_never_resumes_the_old(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    few = {"audit.trials": 10}
    old = fedsemi.run(SMALL, overrides=few)
    for module in ("fedsemi.results.folders", "fedsemi.runner.folder"):
        monkeypatch.setattr(f"{module}.__version__", "99.0")
    assert fedsemi.run(SMALL, overrides=few).folder != old.folder
    with pytest.raises(InputError, match="cannot be mixed"):
        fedsemi.run(SMALL, old.folder, overrides=few)


def test_changed_data_is_refused(audit, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "data.npz"
    features, labels = rng.normal(size=(400, 3)), rng.integers(2, size=400)
    np.savez(path, x=features, y=labels)
    folder = audit({"data.source": str(path)}).folder
    features[0, 0] += 1
    np.savez(path, x=features, y=labels)
    with pytest.raises(InputError, match="the data changed"):
        audit({"data.source": str(path)}, folder)


def test_a_stored_scenario_runs_as_it_is(audit, tmp_path):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "data.npz", x=rng.normal(size=(400, 3)), y=rng.integers(2, size=400))
    first = audit(
        {"base": str(tmp_path), "data.source": "data.npz", "privacy.target_epsilon": 5, "training.sampling": "fixed"}
    )
    assert 'base = ".."' in (first.folder / "scenario.toml").read_text()
    assert fedsemi.run(first.folder / "scenario.toml", tmp_path / "again").rows == first.rows
    assert fedsemi.run(first.folder / "scenario.toml", first.folder) == first


def test_a_folder_of_other_files_is_refused(audit, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="other files"):
        audit(out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


def test_two_processes_cannot_write_one_folder(audit, tmp_path):
    (tmp_path / "out").mkdir()
    with FileLock(tmp_path / "out/.lock"), pytest.raises(InputError, match="Another process"):
        audit(out=tmp_path / "out")


def test_a_damaged_block_is_named(audit):
    folder = audit(TINY).folder
    (block,) = folder.glob("trials/*/counted-*")
    block.write_bytes(block.read_bytes()[:100])
    with pytest.raises(AuditError, match=f"{block.name} is damaged"):
        audit(TINY | {"audit.trials": 1000}, folder)

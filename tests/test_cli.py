import json
import os

import numpy as np
import pytest
import tomli_w
from outcomes import imports, tracing_imports
from small import SMALL
from typer.testing import CliRunner

import fedsemi
from fedsemi.cli import app
from fedsemi.scenario.shipped import shipped_scenarios


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.toml").write_text(tomli_w.dumps(SMALL))
    return lambda *words: CliRunner().invoke(app, list(words), catch_exceptions=False)


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["--help"], 0),
        (["list"], 0),
        (["run", "missing.toml"], 2),
        (["run", "quickstart", "--set", "audit.rounds=[99]"], 2),
        (["check", "quickstart", "--set", "data.source=gone.csv"], 2),
    ],
)
def test_help_and_scenario_errors_import_no_engine(command, words, status):
    done = command(*words, env=tracing_imports())
    assert done.returncode == status and "Traceback" not in done.stderr
    assert "typer" in imports(done) and not imports(done) & {"torch", "flwr", "ray", "scipy"}


def test_resuming_in_process_imports_neither_flower_nor_ray(command, audit):
    folder = audit({"audit.trials": 10}).folder
    done = command(
        "run", folder / "scenario.toml", "--out", folder, "--set", "audit.trials=20", "--json", env=tracing_imports()
    )
    assert json.loads(done.stdout)["rows"][0]["trials"] == 20
    assert "torch" in imports(done) and not imports(done) & {"flwr", "ray"}


def test_a_run_leaves_its_folder_and_strict_json(invoke, tmp_path):
    done = invoke("run", "small.toml", "--out", "out", "--json")
    printed = json.loads(done.stdout, parse_constant=pytest.fail)
    assert done.exit_code == 0 and printed == json.loads((tmp_path / "out/result.json").read_text())
    assert printed["verdict"] == "not-refuted" and printed["claim"]["epsilon"] == pytest.approx(4.377, abs=1e-3)
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names >= {"scenario.toml", "result.json", "rounds.csv", "report.html", "run.log", "scores", "snapshots"}
    assert len(list((tmp_path / "out/snapshots").iterdir())) == 5
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in (tmp_path / "out").rglob("*.*"))
    (tmp_path / "out").rename(tmp_path / "moved")
    assert json.loads(fedsemi.load("moved").to_json()) == printed
    shown = invoke("run", "small.toml", "--out", "moved").stdout
    assert (
        "Not refuted." in shown
        and f"between {int(100 * printed['epsilon_lower']) / 100:.2f}" in shown
        and "does not prove" in " ".join(shown.split())
    )


def test_a_refuted_claim_exits_3(invoke, monkeypatch):
    monkeypatch.setattr("fedsemi.simulator.mechanisms.central.Central.weights", lambda _, norms, *rest: norms * 0 + 1)
    done = invoke("run", "small.toml")
    assert done.exit_code == 3 and "Refuted." in done.stdout


@pytest.mark.parametrize(
    "settings",
    [
        ["model.kind=linear", "data.source=synthetic", "training.learning_rate=1e4"],
        ["model.kind=mlp", "privacy.mechanism=none", "training.learning_rate=1e20"],
        ["server.learning_rate=1e38"],
        ["server.learning_rate=1e-30"],
        ["server.learning_rate=1e7", "privacy.noise_multiplier=1000", "training.sampling=fixed"],
    ],
)
def test_a_run_that_diverges_reports_no_bound(invoke, tmp_path, settings):
    done = invoke("run", "small.toml", "--out", "out", *(f"--set={setting}" for setting in settings))
    assert done.exit_code == 1 and "diverged" in done.stderr and not (tmp_path / "out/result.json").exists()


def test_check_trains_nothing(invoke, tmp_path):
    plan = json.loads(invoke("check", "small.toml", "--set", "privacy.target_epsilon=3", "--json").stdout)
    assert plan["training"]["epsilon"] == pytest.approx(3, abs=0.01) and plan["claim"]["covers"] == "round"
    assert (plan["facts"]["parameters"], plan["work"]["total_trials"]) == (650, 4000)
    assert "training.epsilon" in invoke("check", "small.toml").stdout
    assert [path.name for path in tmp_path.iterdir()] == ["small.toml"]


def test_an_audit_that_cannot_fit_in_memory_is_refused(invoke):
    done = invoke(
        "check",
        "small.toml",
        "--set=model.kind=mlp",
        "--set=model.hidden=[4000, 4000]",
        "--set=audit.game=one-run",
        "--set=audit.canaries=1000000",
    )
    assert done.exit_code == 2 and "GiB" in done.stderr and "audit.canaries" in done.stderr


def test_list_and_init(invoke, tmp_path):
    assert [line.split()[0] for line in invoke("list").stdout.splitlines()] == list(shipped_scenarios())
    assert invoke("init", "quickstart").exit_code == 0
    copy = tmp_path / "quickstart.toml"
    assert copy.read_text() == shipped_scenarios()["quickstart"].read_text()
    copy.write_text("# mine")
    assert invoke("init", "quickstart").exit_code == 2 and copy.read_text() == "# mine"


def test_bound(invoke, tmp_path):
    absent, present = np.random.default_rng(0).normal([[0], [2]], size=(2, 500))
    rows = [f"{member},{score}" for member, scores in enumerate((absent, present)) for score in scores]
    (tmp_path / "scores.csv").write_text("\n".join(["member,score", *rows]))
    expected = fedsemi.epsilon_lower_bound(absent, present, delta=1e-5).epsilon
    assert (
        json.loads(invoke("bound", "scores.csv", "--delta", "1e-5", "--json").stdout)["epsilon_lower"] == expected > 2
    )
    assert f"ε ≥ {int(100 * expected) / 100:.2f}" in invoke("bound", "scores.csv", "--delta", "1e-5").stdout
    assert invoke("bound", "scores.csv", "--delta", "2").exit_code == 2


def test_output_survives_a_terminal_without_unicode(command):
    done = command("check", "paper/mean", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "Traceback" not in done.stderr

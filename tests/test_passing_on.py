"""What `result.json` and the report hold of the data, and what reaches a terminal."""

import json
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st
from outcomes import contents
from small import SMALL
from typer.testing import CliRunner

import fedsemi
from fedsemi.cli import app

STORED = Path(__file__).parent / "stored" / "format-1"
SECRET, SHOW = "Zebrafever", {"report.show_data": True}
FEW = {"training.rounds": 1, "training.sampling": "fixed", "audit.trials": 20}
CONTROLS = "\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e\u2066\x7f"
RAW = re.compile("[\x07\x1b\x9b\r\u202e\u2066\x7f]")
# Its loss fails once the checks are over, as code does that meets a row it cannot handle.
FAILING = """
from pathlib import Path
import torch

def loss(outputs, labels):
    if Path({flag!r}).exists():
        raise KeyError({message!r}) from RuntimeError({message!r})
    return torch.nn.functional.cross_entropy(outputs, labels)
"""


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False, color=True)


def table_scenario(folder, column="illness", **tables):
    rng = np.random.default_rng(0)
    rows = [f"{rng.normal():.3f},{rng.choice([SECRET, SECRET.lower(), 'flu'])},{row % 2}" for row in range(400)]
    (folder / "rows.csv").write_text("\n".join([f'age,"{column}",label', *rows]), encoding="utf-8")
    scenario = {
        "data": {"source": "rows.csv", "label_column": "label", "clients": 10},
        "training": {"rounds": 1, "sampling": "fixed"},
        "audit": {"trials": 20, "reference_size": 20},
        "compute": SMALL["compute"],
    }
    (folder / "s.toml").write_text(tomli_w.dumps(scenario | tables), encoding="utf-8")
    return folder / "s.toml"


def failing_sweep(folder, message):
    (folder / "failing.py").write_text(FAILING.format(flag=str(folder / "out/sweep.json"), message=message))
    return table_scenario(folder, model={"loss": "failing:loss"}, sweep={"seed": [0]})


def quoting(folder):
    """The names of the files that are passed on and hold the secret."""
    return {
        path.name
        for path, content in contents(folder).items()
        if SECRET.encode() in content and path.name not in ("private.json", "run.log")
    }


def test_cells_are_on_the_terminal_and_are_passed_on_only_while_asked_for(invoke, tmp_path):
    scenario, out = table_scenario(tmp_path), tmp_path / "out"
    assert SECRET in invoke("run", scenario, "--out", out).stdout and SECRET in invoke("check", scenario).stdout
    first, blocks = fedsemi.load(out), {path: path.stat().st_mtime_ns for path in out.glob("trials/*/*")}
    assert not quoting(out) and SECRET not in first._repr_html_() + first.to_json() + repr(first)
    shown = fedsemi.run(scenario, out, overrides=SHOW)
    assert quoting(out) == {"result.json", "report.html"} and SECRET in shown._repr_html_()
    assert shown.rows == first.rows and shown.scenario.report.show_data
    assert SECRET not in invoke("run", scenario, "--out", out, "--json").stdout
    assert not quoting(out) and fedsemi.load(out) == first
    assert blocks == {path: path.stat().st_mtime_ns for path in blocks}
    assert json.loads((out / "run.json").read_text())["looks"] == ["20 trials"]


@pytest.mark.parametrize("sweep", [{}, {"sweep.seed": [0]}], ids=["run", "sweep"])
def test_a_real_row_is_pictured_only_while_asked_for(tmp_path, monkeypatch, sweep):
    monkeypatch.chdir(tmp_path)
    for show in (False, True, False):
        fedsemi.run(SMALL, overrides=FEW | sweep | {"canary.kind": "outlier"} | (SHOW if show else {}))
        (folder,) = (tmp_path / "runs").iterdir()
        assert any(b"image/png" in page.read_bytes() for page in folder.rglob("report.html")) == show
        assert any(folder.rglob("*.png")) == show


def test_a_failed_cell_passes_on_its_reason_only_while_asked_for(invoke, tmp_path):
    scenario, out = failing_sweep(tmp_path, SECRET), tmp_path / "out"
    done = invoke("run", scenario, "--out", out)
    assert done.exit_code == 1 and SECRET in done.stdout
    assert invoke("report", out, STORED, "--out", "both").exit_code == 0
    assert not quoting(out) and not quoting(tmp_path / "both") and SECRET not in fedsemi.load(out)._repr_html_()
    shutil.rmtree(out)
    fedsemi.run(scenario, out, overrides=SHOW)
    assert quoting(out) == {"result.json", "report.html", "summary.csv"}


def test_the_report_of_an_old_folder_quotes_and_pictures_nothing(invoke, tmp_path):
    cell = shutil.copytree(STORED, tmp_path / "old" / "cell")
    values = json.loads((cell / "result.json").read_text(encoding="utf-8"))
    values["notes"] += [
        f"Column 'illness' has both '{SECRET}' and 'zebrafever', which are kept apart.",
        f"Text, with the categories that recur in the reference share: {SECRET} (3).",
        f"Not used: {SECRET}.",
    ]
    message = f"The server releases 'recall_{SECRET}' of train with no noise added to what clients report."
    values["findings"] = [{"kind": "metrics", "message": message}]
    (cell / "result.json").write_text(json.dumps(values))
    cells = [{"name": "cell", "settings": {"seed": 0}, "error": None}]
    cells.append({"name": "failed", "settings": {"seed": 1}, "error": f"KeyError: {SECRET}"})
    sweep = {"format": 1, "verdict": None, "p_value": 1, "cells": cells, "timing": values["timing"]}
    old = cell.parent
    (old / "result.json").write_text(json.dumps(sweep))
    (old / "sweep.json").write_text('{"format": 1}')
    before = contents(old)
    assert not any(SECRET in fedsemi.load(folder)._repr_html_() for folder in (old, cell))
    invoke("report", cell, STORED, "--out", "both")
    assert (tmp_path / "both/report.html").exists() and not quoting(tmp_path / "both") and contents(old) == before
    assert invoke("report", old).exit_code == 0
    assert not quoting(old) and not any(old.rglob("*.png")) and b"image/png" not in (cell / "report.html").read_bytes()
    assert fedsemi.load(cell).worded(show_data=True).notes == values["notes"]
    assert SECRET in (old / "private.json").read_text()
    assert stat.S_IMODE(cell.stat().st_mode) == stat.S_IMODE(old.stat().st_mode) == 0o700


def test_control_characters_in_columns_and_paths_stay_text(invoke, tmp_path):
    scenario, out = table_scenario(tmp_path, column="ill" + CONTROLS.replace("\r", "")), f"out{CONTROLS}"
    for words in (
        ["check", scenario],
        ["check", scenario, "--json"],
        ["run", scenario, "--out", out],
        ["run", scenario, "--out", out, "--json"],
        ["run", scenario, "--out", out, "--set", "audit.calibration_trials=7"],
        ["report", out],
        ["init", "quickstart", "--out", f"copy{CONTROLS}"],
        ["run", f"missing{CONTROLS}"],
        ["list", CONTROLS],
    ):
        done = invoke(*words)
        printed = (done.stdout_bytes + done.stderr_bytes).decode()
        assert not RAW.search(printed) and "\\u202e" in printed, words
    log = (tmp_path / out / "run.log").read_bytes().decode()
    assert not RAW.search(log) and "\\u202e" in log


def test_control_characters_in_sweep_values_and_exceptions_stay_text(invoke, tmp_path):
    scenario = failing_sweep(tmp_path, f"bad{CONTROLS}row")
    shutil.copy(tmp_path / "rows.csv", tmp_path / f"{CONTROLS}.csv")
    axis = "sweep.data.source=" + json.dumps([f"{CONTROLS}.csv"]).replace("\x7f", "\\u007f")
    for words in (["check"], ["run", "--out", "out"]):
        done = invoke(*words, scenario, "--set", axis)
        printed = (done.stdout_bytes + done.stderr_bytes).decode()
        assert not RAW.search(printed) and "\\u202e" in done.stdout
    assert not any(RAW.search(log.read_bytes().decode()) for log in tmp_path.glob("out/*/run.log"))


def test_control_characters_in_warnings_and_tracebacks_stay_text():
    program = f"""
import warnings, fedsemi.api, fedsemi.cli

def check(*arguments, **options):
    warnings.warn({CONTROLS!r})
    raise RuntimeError({CONTROLS!r})

fedsemi.api.check = check
fedsemi.cli.main()
"""
    done = subprocess.run([sys.executable, "-c", program, "check", "quickstart"], capture_output=True, check=False)
    printed = done.stderr.decode()
    assert done.returncode == 1 and not RAW.search(printed)
    assert "UserWarning: \\x1b]0" in printed and "RuntimeError: \\x1b]0" in printed


@given(st.text(st.sampled_from(CONTROLS + '\\"é数\n')))
def test_json_keeps_its_value_and_holds_no_control_character(text):
    printed = fedsemi.load(STORED).model_copy(update={"notes": [text]}).to_json()
    assert json.loads(printed)["notes"] == [text] and not RAW.search(printed)

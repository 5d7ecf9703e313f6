"""The manual's commands run as written, in order, in an empty folder. Only the number of replays is cut."""

import re
import shlex
from pathlib import Path

import pytest
from apps.folders import app_folder
from typer.testing import CliRunner

from fedsemi.cli import app

ROOT = Path(__file__).parents[1]
FEW = ["--set=audit.trials=32", "--set=audit.pairs=64", "--set=training.rounds=2", "--set=compute.workers=0"]


def blocks(page, *languages):
    text = page.read_text(encoding="utf-8")
    return re.findall(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", text, re.M | re.S)


def commands(page):
    lines = (line.removeprefix("$ ") for block in blocks(page, "sh", "console") for line in block.splitlines())
    # A cluster's address is the reader's to fill in; tests/runner/test_ray.py makes one.
    return [line for line in lines if line.startswith("fedsemi ") and "HOST" not in line]


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if commands(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app_folder(tmp_path / "my-app", "numpy_only")
    for line in commands(page):
        words = shlex.split(line, comments=True)[1:]
        done = CliRunner().invoke(app, words + FEW * (words[0] == "run"))
        assert done.exit_code == (3 if "exit status 3" in line else 0), (line, done.output)


def test_the_python_of_the_first_audit_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (code,) = blocks(ROOT / "docs/results.md", "python")
    exec(code)
    assert capsys.readouterr().out.startswith("not-refuted")

"""What `make` does before it installs anything, on machines with other Pythons."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
VERSION = (ROOT / ".python-version").read_text().strip()
needs_make = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def make(tmp_path):
    """Runs make where `python3` is of another version, and `right/bin` holds one that fits."""
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    script(tmp_path / "tools/python3", "exit 1")
    for tool in ("make", "cat", "ls", "grep", "touch"):
        (tmp_path / "tools" / tool).symlink_to(shutil.which(tool))
    # Without pip, an environment is made at once.
    script(tmp_path / f"right/bin/python{VERSION}", f'exec "{sys.executable}" "$@" --without-pip')

    def make(*words):
        environment = {"PATH": str(tmp_path / "tools")}
        return subprocess.run(["make", *words], cwd=tmp_path, env=environment, capture_output=True, text=True)

    return make


@needs_make
@pytest.mark.parametrize("target", ["demo", "test"])
def test_without_the_right_python_make_says_how_to_get_it(make, tmp_path, target):
    done = make(target)
    assert done.returncode and f"uv python install {VERSION}" in done.stderr and not (tmp_path / ".venv").exists()


@needs_make
@pytest.mark.parametrize(
    ("tool", "body"),
    [
        (f"python{VERSION}", 'exec "{right}/bin/python{version}" "$@"'),
        ("pyenv", 'echo "{right}"'),
        ("uv", 'echo "{right}/bin/python{version}"'),
    ],
)
def test_the_right_python_is_found(make, tmp_path, tool, body):
    script(tmp_path / "tools" / tool, body.format(right=tmp_path / "right", version=VERSION))
    assert make("environment").returncode == 0
    assert f"version = {VERSION}." in (tmp_path / ".venv/pyvenv.cfg").read_text()


@needs_make
@pytest.mark.parametrize(
    ("files", "remade"),
    [
        ([".made-by-fedsemi", "lib/python3.11/site-packages/torch"], True),
        ([".installed", "bin/fedsemi", "lib/python3.11/site-packages/torch"], True),
        (["lib/python3.15/site-packages/pip"], True),
        (["bin/fedsemi", "lib/python3.11/site-packages/torch"], False),
        (["lib/python3.15/site-packages/pip", "notes.txt"], False),
    ],
    ids=["ours", "ours from 0.2", "empty", "the user's", "with the user's file"],
)
def test_an_environment_of_another_python_is_remade_only_if_nothing_of_the_users_is_lost(make, tmp_path, files, remade):
    for name in ("bin/python", "pyvenv.cfg", *files):
        script(tmp_path / ".venv" / name, "exit 1")
    done = make("environment", f"PYTHON={tmp_path}/right/bin/python{VERSION}")
    assert (done.returncode == 0) == remade != (tmp_path / ".venv" / files[-1]).exists()
    assert remade or "left as it is" in done.stderr


def test_pip_accepts_the_python_of_the_version_file_alone():
    major, minor = map(int, VERSION.split("."))
    versions = [f"{major}.{minor + step}.0" for step in (-1, 0, 1)]
    assert list(SpecifierSet(PROJECT["requires-python"]).filter(versions)) == [f"{VERSION}.0"]


def test_every_dependency_is_pinned_to_a_version_that_it_allows():
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines()[1:])
    for wanted in map(Requirement, [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["dev"]]):
        assert pins[wanted.name] in wanted.specifier, wanted

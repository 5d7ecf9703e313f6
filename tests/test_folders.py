"""A folder is private, fedsemi changes only its own files in it, and what it lost is made again or named."""

import json
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from outcomes import contents
from small import SMALL, TINY
from typer.testing import CliRunner

import fedsemi
from fedsemi import InputError
from fedsemi.cli import app

FEW = TINY | {
    "training.rounds": 2,
    "training.sampling": "fixed",
    "server.optimizer": "fedadam",
    "audit.trials": 40,
    "audit.reference_size": 20,
}
MORE = {"audit.trials": 60}


def run(out, overrides=None):
    return fedsemi.run(SMALL, out, overrides=FEW | (overrides or {}))


def report(*words):
    return CliRunner().invoke(app, ["report", *map(str, words)], catch_exceptions=False)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return run(tmp_path_factory.mktemp("original") / "run")


@pytest.fixture(scope="module")
def extended(original, tmp_path_factory):
    return run(shutil.copytree(original.folder, tmp_path_factory.mktemp("extended") / "run"), MORE)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original.folder, tmp_path / "run")


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


@pytest.mark.usefixtures("open_umask")
def test_every_folder_is_its_owners_alone_and_parents_stay_as_they_are(tmp_path, folder):
    shared = tmp_path / "shared"
    (shared / "empty").mkdir(parents=True)
    folder.chmod(0o755)
    run(folder)
    run(shared / "empty", {"sweep.seed": [0]})
    report(folder, shared / "empty", "--out", shared / "both")
    assert (mode(shared), mode(folder), mode(shared / "both")) == (0o777, 0o700, 0o700)
    assert [path for path in shared.rglob("*") if mode(path) & 0o077] == []


@pytest.mark.parametrize(
    "files",
    [
        {"sweep.json": '{"method": "bayes"}', "summary.csv": "mine"},
        {"sweep.json": '{"format": 1}', "summary.csv": "mine", "report.html": "mine"},
        {"sweep.json": '{"format": 1, "method": "bayes"}'},
        {"run.json": '{"format": 1}'},
        {"run-report.json": '{"format": 1, "by": "me"}', "report.html": "mine"},
        {"uv.lock": "mine", "film.partial": "mine"},
        {".lock": "held by my script"},
    ],
    ids=lambda files: "+".join(files),
)
def test_a_folder_of_someone_elses_is_left_as_it_is(tmp_path, original, files):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    tmp_path.chmod(0o755)
    for overrides in ({}, {"sweep.seed": [0]}):
        with pytest.raises(InputError, match="Choose another --out"):
            run(tmp_path, overrides)
    assert report(original.folder, "--out", tmp_path).exit_code == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files and mode(tmp_path) == 0o755


def test_a_sweep_resumes_in_its_own_folder_and_in_no_other_sweeps(audit, tmp_path):
    out = audit(FEW | {"sweep.seed": [0]}).folder
    before = contents(out)
    for other in ({"sweep.privacy.clip_norm": [1]}, {"sweep.seed": [1], "privacy.clip_norm": 2}):
        with pytest.raises(InputError, match="another sweep"):
            audit(FEW | other, out)
    assert contents(out) == before
    assert audit(FEW | MORE | {"sweep.seed": [1]}, out).cells[0].result.rows[0].trials == 60
    (out / "sweep.json").write_text('{"format": 1}')
    assert len(audit(FEW | MORE | {"sweep.seed": [1, 2]}, out).cells) == 2


def test_files_that_the_user_adds_survive_and_leftovers_do_not(folder):
    names = [".film.partial", "notes/.draft.12.partial", "plots/leakage.svg", "plots/canary.png", "scores/mine.npz"]
    (folder / "notes").mkdir()
    for name in names:
        (folder / name).write_text("mine")
    leftover = folder / "scores" / ".claim.npz.x1.fedsemi-partial"
    leftover.touch()
    run(folder, MORE)
    assert report(folder).exit_code == 0
    assert [(folder / name).read_text() for name in names] == ["mine"] * len(names) and not leftover.exists()


@pytest.mark.parametrize("name", ["plots/roc.svg", "report.html", "scenario.toml", "run.log", "private.json"])
def test_a_file_that_the_user_changed_is_named_and_kept(folder, extended, name):
    (folder / name).write_text("# mine")
    with pytest.raises(InputError, match=f"{name}.*Move it"):
        run(folder, MORE)
    assert (folder / name).read_text() == "# mine"
    (folder / name).unlink()
    assert run(folder, MORE).rows == extended.rows == fedsemi.load(folder).rows and (folder / name).exists()


def test_the_report_of_an_old_folder_replaces_only_what_its_page_shows(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "stored" / "format-1", tmp_path / "old")
    mine = folder / "plots" / "gap-run-client.svg"
    mine.write_text("<svg/>")
    assert report(folder).exit_code == 0 and mine.read_text() == "<svg/>"


def test_a_stored_scenario_that_is_edited_and_run_keeps_its_comments(folder, extended):
    scenario = folder / "scenario.toml"
    edited = "# More trials.\n" + scenario.read_text().replace("\ntrials = 40", "\ntrials = 60")
    scenario.write_text(edited)
    assert fedsemi.run(scenario, folder).rows == extended.rows and scenario.read_text() == edited


@pytest.mark.parametrize("name", ["run.log", ".lock", "plots", "scores", "trials/round-0002", "rounds.csv"])
def test_nothing_is_written_through_a_link(folder, tmp_path, name):
    (tmp_path / "elsewhere").mkdir()
    (folder / ".lock").touch()
    (folder / name).symlink_to((folder / name).rename(tmp_path / "elsewhere" / "target"))
    before = contents(tmp_path / "elsewhere")
    with pytest.raises(InputError, match=name):
        run(folder, MORE)
    assert contents(tmp_path / "elsewhere") == before and (folder / name).is_symlink()


def test_init_writes_through_no_link(tmp_path):
    (tmp_path / "quickstart.toml").symlink_to(tmp_path / "elsewhere")
    assert CliRunner().invoke(app, ["init", "quickstart", "--out", str(tmp_path)]).exit_code == 2
    assert not (tmp_path / "elsewhere").exists()


def spoil(path, how):
    content = path.read_bytes()
    # At a line's end, where TOML is still valid.
    end = content.rfind(b"\n", 0, len(content) // 2) + 1 if path.suffix == ".toml" else len(content) // 2
    path.unlink() if how == "missing" else path.write_bytes(content[:end])


@pytest.mark.parametrize("how", ["missing", "cut"])
@pytest.mark.parametrize(
    "name",
    [
        *("scores/round-0002.npz", "scores/claim.npz", "plots/roc.svg", "rounds.csv", "report.html"),
        *("result.json", "private.json", "scenario.toml"),
        *("server-state/round-0001.safetensors", "snapshots/round-0000.safetensors"),
    ],
)
def test_repeating_the_command_makes_a_lost_file_again_at_no_further_look(folder, original, name, how):
    spoil(folder / name, how)
    if name.startswith(("scores", "result", "scenario")):
        done = report(folder)
        assert done.exit_code == 2 and name in done.stderr and "Repeat the command" in done.stderr
    again = run(folder)
    assert (again.rows, again.notes, again.p_value) == (original.rows, original.notes, original.p_value)
    assert json.loads((folder / "run.json").read_text())["looks"] == ["40 trials"]
    # These two hold the time that the run took.
    if name not in ("result.json", "report.html"):
        assert (folder / name).read_bytes() == (original.folder / name).read_bytes()
    assert fedsemi.load(folder).rows == again.rows and (folder / "report.html").read_text().endswith("</html>")


@pytest.mark.parametrize("how", ["missing", "cut"])
@pytest.mark.parametrize(
    "name", ["server-state/round-0001.safetensors", "snapshots/round-0001.safetensors", "trials/round-0002/about.json"]
)
def test_a_run_that_lost_a_file_is_extended_like_a_whole_one(audit, folder, extended, name, how):
    spoil(folder / name, how)
    if name.startswith("trials"):
        (folder / "result.json").unlink()
        audit(FEW, folder)
    np.testing.assert_array_equal(audit(FEW | MORE, folder).scores(), extended.scores())


def test_lost_noise_that_the_server_only_gathers_later_is_not_taken_for_none(audit):
    settings = FEW | {"privacy.mechanism": "ftrl", "server.optimizer": "fedavg", "training.sampling": "cyclic"}
    first = audit(settings)
    scores = first.scores()
    (first.folder / "server-state/round-0001.safetensors").unlink()
    shutil.rmtree(first.folder / "trials")
    np.testing.assert_array_equal(audit(settings, first.folder).scores(), scores)
    assert (first.folder / "server-state/round-0001.safetensors").exists()


@pytest.mark.parametrize(("how", "cause"), [("missing", "is missing"), ("cut", "is damaged")])
def test_without_its_record_of_looks_a_run_opens_but_is_not_resumed(folder, original, how, cause):
    spoil(folder / "run.json", how)
    with pytest.raises(InputError, match=f"run.json {cause}.*estore it"):
        run(folder)
    assert fedsemi.load(folder).rows == original.rows

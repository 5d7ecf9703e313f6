"""An app changes no file outside its copy, its replays reach nobody, and its trials follow what it read."""

import socket

import pytest

import fedsemi
from fedsemi.apps.scratch import Contents
from fedsemi.core.errors import AuditError, InputError

LEAST = {"audit.attacks": ["aimed"], "audit.pairs": 16}
END = "    assert result.arrays"
EACH_ROUND = """
class FedAvg(FedAvg):
    def aggregate_train(self, server_round, replies):
        {}
        return super().aggregate_train(server_round, replies)

server, client ="""


def in_each_round(code):
    return "numpy_only.py", "server, client =", EACH_ROUND.format(code)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_the_apps_own_files_stay_as_they_were_and_replays_open_no_connection(run, app, tmp_path):
    with socket.create_server(("127.0.0.1", 0), backlog=500) as tracker:
        writes = "open('results.csv', 'w').write('new'); open('large.bin', 'ab').write(b'new')"
        writes += "; __import__('os').mkdir(f'round-{server_round}')"
        calls = f"__import__('socket').socket().connect_ex({tracker.getsockname()})"
        guarded = f"{writes}\n        with __import__('contextlib').suppress(OSError):\n            {calls}"
        folder = app("numpy_only", in_each_round(guarded))
        (folder / "results.csv").write_text("old")
        (folder / "large.bin").write_bytes(bytes(5 * 2**20))
        before = contents(tmp_path / "apps")
        assert run(folder, LEAST).verdict == "not-refuted"
        assert contents(tmp_path / "apps") == before
        tracker.setblocking(False)
        connections = 0
        with pytest.raises(BlockingIOError):
            while tracker.accept()[0].close() is None:
                connections += 1
    assert connections == 3, "one for each round of the real run"


@pytest.mark.slow
def test_a_warning_names_the_users_file_and_not_its_copy(run, app, capfd):
    folder = app("numpy_only", in_each_round("__import__('warnings').warn('mind this')"))
    run(folder, LEAST)
    assert any(line.startswith(str(folder)) and "mind this" in line for line in capfd.readouterr().err.splitlines())


@pytest.mark.slow
def test_replays_get_what_the_real_run_downloaded(run, app):
    with socket.create_server(("127.0.0.1", 0)) as host:
        fetch = f"__import__('socket').create_connection({host.getsockname()}).close(); open('rows', 'w').close()"
        folder = app(
            "numpy_only", in_each_round(f"if not __import__('os').path.exists('rows'): {fetch}\n        open('rows')")
        )
        result = run(folder, LEAST)
    assert result.verdict == "not-refuted"
    assert not any("starts your code anew" in note for note in result.notes)


@pytest.mark.parametrize(
    "write",
    [
        "open(PATH, 'w')",
        pytest.param("__import__('os').remove(PATH)", marks=pytest.mark.slow),
        pytest.param("import torch; torch.save(torch.ones(1), PATH)", marks=pytest.mark.slow),
    ],
)
def test_a_write_outside_is_stopped_and_named(run, app, tmp_path, write):
    (path := tmp_path / "model.pt").write_text("old")
    with pytest.raises(AuditError, match=f"tried to change {path}, and was stopped"):
        run(app("numpy_only", ("numpy_only.py", END, "    " + write.replace("PATH", repr(str(path))))))
    assert path.read_text() == "old"


def test_compiled_code_is_confined_too(run, app, tmp_path):
    (path := tmp_path / "model.pt").write_text("old")
    write = f"    assert __import__('ctypes').CDLL(None).truncate({bytes(path)!r}, 0) == 0, 'it was refused'"
    with pytest.raises(AuditError, match="it was refused"):
        run(app("numpy_only", ("numpy_only.py", END, write)))
    assert path.read_text() == "old"


def test_where_the_system_cannot_confine_the_user_must_agree(app, monkeypatch):
    monkeypatch.setattr("fedsemi.apps.landlock.available", lambda: False)
    folder = app("numpy_only")
    with pytest.raises(InputError, match=r"flower\.unconfined=true"):
        fedsemi.check(folder)
    assert fedsemi.check(folder, overrides={"flower.unconfined": True}).claim.source == "app"
    monkeypatch.delattr("os.fork")
    with pytest.raises(InputError, match="WSL"):
        fedsemi.check(folder)


def test_trials_are_reused_only_while_all_that_the_app_read_is_the_same(run, app, tmp_path, monkeypatch):
    (package := tmp_path / "elsewhere" / "rates.py").parent.mkdir()
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setenv("RATE", "1")
    reads = "open('rate.json').read(); __import__('pathlib').Path('optional').exists(); "
    reads += "__import__('rates'); __import__('os').environ.get('RATE')"
    folder = app("numpy_only", in_each_round(reads), rounds=2)
    (folder / "rate.json").write_text("1"), package.write_text("RATE = 1")
    first = run(folder, LEAST)
    (folder / "README.md").write_text("never read")
    assert run(folder, LEAST, out=first.folder).timing == first.timing
    for path in (folder / "rate.json", package):
        before = path.read_text()
        path.write_text(before.replace("1", "2"))
        with pytest.raises(InputError, match=f"{path.name} has changed"):
            run(folder, LEAST, out=first.folder)
        path.write_text(before)
    (folder / "optional").touch()
    with pytest.raises(InputError, match="optional has changed"):
        run(folder, LEAST, out=first.folder)
    (folder / "optional").unlink()
    monkeypatch.setenv("RATE", "2")
    with pytest.raises(InputError, match=r"\$RATE has changed"):
        run(folder, LEAST, out=first.folder)


@pytest.mark.slow
def test_without_out_an_edited_input_gets_a_new_folder(app, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = app("numpy_only", in_each_round("open('rate.json').read()"))
    folders = []
    for rate in "121":
        (folder / "rate.json").write_text(rate)
        folders.append(fedsemi.run(folder, overrides=LEAST).folder)
    assert folders[0] == folders[2] != folders[1]


def test_environments_runs_and_large_files_are_linked_to_and_not_copied(tmp_path):
    folder = tmp_path / "app"
    for name in ("app.py", "data/small.csv", "env/pyvenv.cfg", "runs/one/run.json", "__pycache__/app.pyc", "../beside"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "data/large.npy").write_bytes(bytes(5 * 2**20))
    copy = Contents.of(folder).write(tmp_path / "scratch").folder
    linked = {str(path.relative_to(copy)) for path in copy.rglob("*") if path.is_symlink()}
    assert linked == {"env", "runs/one", "data/large.npy"}
    assert [(copy / name).read_text() for name in ("data/small.csv", "../beside")] == ["data/small.csv", "../beside"]
    assert not (copy / "__pycache__").exists()

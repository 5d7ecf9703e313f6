import importlib
import os
import sys

import pytest

from fedsemi.core.errors import AuditError, InputError
from fedsemi.core.usercode import load_object, source_fingerprint, spec_problem, user_modules, users_code


def write(folder, **modules):
    for name, source in modules.items():
        path = folder / f"{name.replace('__', '/')}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    return folder


def test_equally_named_modules_stay_apart(tmp_path):
    main = "def value():\n    from helper import VALUE\n    return VALUE"
    first = write(tmp_path / "a", mine=main, helper="VALUE = 1")
    second = write(tmp_path / "b", mine=main, helper="VALUE = 2")
    assert [load_object("mine:value", base, "key")() for base in (first, second, first)] == [1, 2, 1]
    assert "no module 'mine'" in spec_problem("mine:value", tmp_path)


def test_an_edit_of_equal_length_is_read_and_changes_the_fingerprint(tmp_path):
    write(tmp_path, pack__mine="from .parts import VALUE", pack__parts="VALUE = 1", unrelated="")
    before = source_fingerprint("pack.mine:VALUE", tmp_path)
    assert load_object("pack.mine:VALUE", tmp_path, "key") == 1
    write(tmp_path, unrelated="X = 1")
    assert source_fingerprint("pack.mine:VALUE", tmp_path) == before
    write(tmp_path, pack__parts="VALUE = 2")
    assert load_object("pack.mine:VALUE", tmp_path, "key") == 2
    assert source_fingerprint("pack.mine:VALUE", tmp_path) != before
    assert not list(tmp_path.rglob("__pycache__"))


def test_an_unchanged_module_runs_once(tmp_path):
    write(tmp_path, mine="class Net:\n    size = 3")
    net = load_object("mine:Net", tmp_path, "key")
    assert load_object("mine:Net", tmp_path, "key") is net
    assert [module.__name__ for module in user_modules()] == ["mine"]


@pytest.mark.parametrize("getter", ["import helper", "helper = __import__('hel' + 'per')"])
def test_an_edit_to_a_module_that_a_function_imports_is_read(tmp_path, getter):
    write(tmp_path, mine=f"def value():\n    {getter}\n    return helper.VALUE", helper="VALUE = 1")
    value = load_object("mine:value", tmp_path, "key")
    assert value() == 1 and load_object("mine:value", tmp_path, "key") is value
    # Python's bytecode knows only the length and the second of an edit.
    second = int((tmp_path / "helper.py").stat().st_mtime)
    write(tmp_path, helper="VALUE = 2")
    os.utime(tmp_path / "helper.py", (second + 0.999999,) * 2 if getter == "import helper" else (second + 5,) * 2)
    assert load_object("mine:value", tmp_path, "key")() == 2


def test_the_folder_comes_before_the_callers_modules_and_claims_no_others(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path / "callers", twin="VALUE = 1"))
    monkeypatch.syspath_prepend(write(tmp_path / "scenario", twin="VALUE = 2", bystander=""))
    monkeypatch.syspath_prepend(tmp_path / "callers")
    assert importlib.import_module("twin").VALUE == 1 and importlib.import_module("bystander")
    assert load_object("twin:VALUE", tmp_path / "scenario", "key") == 2
    assert [module.__name__ for module in user_modules()] == ["twin"]
    del sys.modules["bystander"]


def test_a_script_does_not_hide_the_standard_module_of_its_name(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    write(tmp_path, mine="from colorsys import rgb_to_hsv", colorsys="1 / 0")
    assert load_object("mine:rgb_to_hsv", tmp_path, "key")(0, 0, 0) == (0, 0, 0)


def test_installed_modules_are_found_beside_a_data_folder_of_their_name(tmp_path):
    (tmp_path / "numpy").mkdir()
    assert load_object("numpy.linalg:norm", tmp_path, "key") is sys.modules["numpy.linalg"].norm
    assert source_fingerprint("numpy.linalg:norm", tmp_path) != source_fingerprint("numpy:sum", tmp_path)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("mine", "module:name"),
        ("absent:make", "absent.py does not exist"),
        ("mine.py:make", "without .py"),
        ("mine:mkae", "It defines: make"),
        ("broken:make", "ZeroDivisionError"),
        ("random:make", "Rename the file"),
    ],
)
def test_faults_name_the_key_and_the_fix(tmp_path, spec, words):
    write(tmp_path, mine="def make(): ...", broken="1 / 0", random="")
    with pytest.raises(InputError, match=f"(?s)^model.kind: .*{words}"):
        load_object(spec, tmp_path, "model.kind")


def test_checking_a_spec_runs_nothing(tmp_path):
    write(tmp_path, loud="raise SystemExit")
    assert spec_problem("loud:make", tmp_path) is None


def test_a_failure_shows_the_users_own_line(tmp_path):
    make = load_object("mine:make", write(tmp_path, mine="def make():\n    return {}['gone']"), "key")
    with pytest.raises(AuditError, match=r'(?s)round 3.*mine.py", line 2.*KeyError') as caught:  # noqa: SIM117
        with users_code("round 3"):
            make()
    assert "usercode.py" not in str(caught.value).replace("test_usercode.py", "")

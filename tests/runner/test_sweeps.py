import csv

import pytest
from small import TINY

import fedsemi
from fedsemi import InputError
from fedsemi.runner import inputs, workers
from fedsemi.simulator.training import Federation

BASE = TINY | {"training.sampling": "fixed", "audit.trials": 500}


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


def test_cells_share_data_and_training_runs_and_equal_single_runs(audit, monkeypatch):
    reads, trainings = counted(monkeypatch, inputs, "load_split"), counted(monkeypatch, Federation, "train")
    grid = {"privacy.noise_multiplier": [1, 2], "canary.kind": ["update", "natural"]}
    sweep = audit(BASE | {"sweep": grid})
    assert (len(reads), len(trainings)) == (1, 2)
    assert sweep.p_value == min(1, 4 * min(cell.result.p_value for cell in sweep.cells))
    assert sweep.cells[3].result.rows == audit(BASE | sweep.cells[3].settings).rows
    assert fedsemi.load(sweep.folder) == sweep
    with (sweep.folder / "summary.csv").open(encoding="utf-8-sig") as summary:
        assert [row["canary.kind"] for row in csv.DictReader(summary)] == ["update", "natural"] * 2


def test_adding_a_value_runs_only_the_new_cells(audit, monkeypatch):
    first = audit(BASE | {"sweep.seed": [0, 1]})
    ran = counted(monkeypatch, workers, "run_block")
    second = audit(BASE | {"sweep.seed": [2, 0, 1]}, first.folder)
    assert {block.seed for _, block, _ in ran} == {2} and second.cells[1:] == first.cells
    with pytest.raises(InputError, match=r"privacy\.clip_norm was"):
        audit(BASE | {"sweep.seed": [3, 0], "privacy.clip_norm": 2}, first.folder)
    assert len(ran) == 1


def test_a_failed_cell_leaves_the_others_and_shows_in_the_status(command, tmp_path):
    (tmp_path / "s.toml").write_text(
        '[data]\nsource = "digits"\n[training]\nrounds = 2\nsampling = "fixed"\n[audit]\ntrials = 50\n'
        '[sweep]\n"server.learning_rate" = [1e38, 1]\n'
    )
    done = command("run", "s.toml", "--out", "out")
    assert done.returncode == 1 and done.stderr.index("diverged") < done.stderr.index("Cell 2 of 2")
    sweep = fedsemi.load(tmp_path / "out")
    assert sweep.verdict is None and [cell.result is None for cell in sweep.cells] == [True, False]


def test_a_fault_that_only_the_data_shows_stops_the_sweep_before_it_starts(audit, tmp_path):
    with pytest.raises(InputError, match=r"At model\.kind = linear"):
        audit({"sweep.model.kind": ["softmax", "linear"]}, tmp_path / "out")
    assert not (tmp_path / "out").exists()

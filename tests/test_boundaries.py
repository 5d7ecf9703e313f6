"""What each part may reach, and what users may count on."""

import gc
import subprocess
import sys
from types import FunctionType, ModuleType

import numpy as np
import pytest
import torch
from outcomes import contents
from small import SMALL, TINY, small_subject

import fedsemi
from fedsemi.audit.attacks.semi import Semi
from fedsemi.scenario.catalog import MECHANISMS


def arrays_within_reach(*roots):
    """Through attributes, containers, closures, bound methods and the arrays that views were cut from."""
    seen, pending = {}, list(roots)
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, type | ModuleType):
            continue
        seen[id(item)] = item
        if isinstance(item, torch.Tensor):
            yield bytes(torch.empty(0, dtype=torch.uint8).set_(item.untyped_storage()).numpy())
        elif isinstance(item, np.ndarray):
            yield item.tobytes()
            pending.append(item.base)
        elif isinstance(item, FunctionType):
            # Not its globals, which lead to the whole interpreter.
            pending += [item.__closure__, item.__defaults__, item.__kwdefaults__]
        else:
            pending += gc.get_referents(item)


def rows_within_reach(split, rows, *roots):
    memory = b"".join(arrays_within_reach(*roots))
    return sum(split.features[row].tobytes() in memory for row in rows)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"canary.kind": "natural", "audit.game": "full", "model.pretrain_epochs": 1},
        {"canary.kind": "crafted", "privacy.mechanism": "adaptive", "server.optimizer": "fedadam"},
        {"privacy.mechanism": "dp-sgd", "privacy.neighbours": "replace"},
    ],
    ids=["update", "full", "crafted", "dp-sgd"],
)
def test_an_attack_can_reach_no_clients_row(audit, monkeypatch, settings):
    settings = TINY | {"data.rows": 400, "training.rounds": 2, "audit.trials": 8} | settings
    handed, prepare = [], Semi.prepare

    def spying(self, observer, rounds):
        scorer = prepare(self, observer, rounds)
        handed.extend([self, observer])
        return lambda releases: handed.append(releases) or scorer(releases)

    monkeypatch.setattr(Semi, "prepare", spying)
    audit(settings)
    split = small_subject(settings).inputs.split
    assert len(handed) > 2 and rows_within_reach(split, split.clients.rows, handed) == 0
    # The search does find rows that are there.
    assert rows_within_reach(split, split.reference, handed) == len(split.reference)


def test_validating_a_scenario_imports_no_engine():
    code = """
import sys
from fedsemi import Scenario
from fedsemi.scenario.catalog import ATTACKS, MECHANISMS
from fedsemi.scenario.load import read_draft
from fedsemi.scenario.sweep import expand

audit = {"game": "full", "attacks": list(ATTACKS)}
cells = expand(read_draft({"audit": audit, "sweep": {"privacy.mechanism": list(MECHANISMS)}}))
print(len(cells), *{"torch", "flwr", "ray", "scipy"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split() == [str(len(MECHANISMS))]


@pytest.mark.parametrize("mechanism", ["none", "adaptive", "distributed", "skellam", "ftrl", "blt", "dp-sgd"])
def test_training_gives_the_same_snapshots_without_flower(audit, monkeypatch, mechanism):
    settings = TINY | {"privacy.mechanism": mechanism, "training.dropout": 0.2, "training.rounds": 3, "audit.trials": 8}
    settings |= {"server.optimizer": "fedavgm", "training.clients_per_round": 4}
    with monkeypatch.context() as patch:
        # As on a machine without it: the import fails, and nothing finds the package.
        for name in ("flwr", "fedsemi.simulator.flower.strategy"):
            patch.setitem(sys.modules, name, None)
        without = audit(settings).folder
    through = audit(settings).folder
    for part in ("snapshots", "server-state"):
        first, second = ({path.name: data for path, data in contents(one / part).items()} for one in (without, through))
        assert len(first) == 4 and first == second


def test_the_python_names_of_the_released_manual_work(tmp_path, monkeypatch):
    """Those of 0.2. Add to them, and change none."""
    monkeypatch.chdir(tmp_path)
    result = fedsemi.run("quickstart", overrides={"audit.trials": 1000, "training.rounds": 2, "audit.rounds": [2]})
    assert result.verdict == "not-refuted" and 0 < result.epsilon_lower < result.claim.epsilon
    assert [finding.message for finding in result.findings] == [] and "Not refuted" in result._repr_html_()
    absent, present = fedsemi.load(result.folder).scores()
    bound = fedsemi.epsilon_lower_bound(absent, present, delta=1e-5)
    assert isinstance(bound, fedsemi.Bound) and bound.epsilon == pytest.approx(result.rows[0].epsilon_lower)

    stored = result.folder / "scenario.toml"
    assert fedsemi.check(stored).claim == result.claim
    assert [step.round for step in fedsemi.trace(result.folder, stored, 0).rounds] == [1, 2]
    by_dict, by_object = (fedsemi.run(one, tmp_path / "out") for one in (SMALL, fedsemi.Scenario(**SMALL)))
    assert isinstance(by_dict, fedsemi.Result) and by_object == by_dict
    with pytest.raises(fedsemi.InputError):
        fedsemi.run("no-such-scenario")
    with pytest.raises(fedsemi.AuditError):
        fedsemi.run(SMALL, overrides={"server.learning_rate": 1e38})

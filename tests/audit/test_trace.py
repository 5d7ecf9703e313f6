import json

import numpy as np
import pytest
import safetensors.torch
import torch
from small import small_subject

import fedsemi

SCENARIO = {"data": {"source": "synthetic", "rows": 3000, "features": 150}}
INSERTED = 10


@pytest.fixture(scope="module")
def outside_run():
    """Plain SGD by another program, with its own names. It takes each of a few rows in one step alone."""
    split = small_subject({"data": SCENARIO["data"]}).inputs.split
    features, labels = torch.tensor(split.features), torch.tensor(split.labels)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = torch.nn.Linear(150, 10)
    batches = split.clients.rows[: 11 * 8].reshape(11, 8)
    optimiser, states = torch.optim.SGD(model.parameters(), 0.1), []
    for rows in batches:
        states.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(features[rows]), labels[rows]).backward()
        optimiser.step()
    return states, int(batches[INSERTED - 1, 0]), split.clients.rows[-40:].tolist()


SAVERS = {
    "global_{}.pt": torch.save,
    "resnet18-round{}.safetensors": safetensors.torch.save_file,
    "round-{}-weights.npz": lambda state, path: np.savez(path, *(tensor.numpy() for tensor in state.values())),
}


def saved(folder, states, pattern="global_{}.pt"):
    for round_, state in enumerate(states):
        SAVERS[pattern](state, folder / pattern.format(round_))
    return folder


@pytest.mark.parametrize("pattern", SAVERS)
def test_a_member_is_found_in_its_round(tmp_path, outside_run, pattern):
    states, member, _ = outside_run
    trace = fedsemi.trace(saved(tmp_path, states, pattern), SCENARIO, member)
    assert [step.round for step in trace.rounds] == list(range(1, 11))
    assert trace.likeliest_round == INSERTED and trace.p_value < 0.01
    assert max(trace.rounds, key=lambda step: step.loss_diff).round == INSERTED


def test_p_values_of_other_records_are_uniform(tmp_path, outside_run):
    states, _, others = outside_run
    p_values = np.array([fedsemi.trace(saved(tmp_path, states[:3]), SCENARIO, row).p_value for row in others[:25]])
    assert (p_values < 0.1).sum() <= 7 and 0.3 < p_values.mean() < 0.7


def test_the_command_reads_a_run_folder(command, audit):
    folder = audit({"audit.trials": 10}).folder
    done = command("trace", folder, "--scenario", folder / "scenario.toml", "--target", 5, "--json")
    trace = json.loads(done.stdout)
    assert len(trace["rounds"]) == 4 and "no ε" in trace["notes"][0]


@pytest.mark.parametrize(
    ("spoil", "target", "message"),
    [
        (lambda folder: None, 3000, "from 0 to 2,999"),
        (lambda folder: torch.save({}, folder / "final.pt"), 0, "no round in its name"),
        (lambda folder: torch.save({}, folder / "copy_1.pt"), 0, "a round of its own"),
        (lambda folder: torch.save(torch.nn.Linear(1, 1), folder / "global_1.pt"), 0, "could run code"),
        (lambda folder: torch.save({"weight": torch.ones(3)}, folder / "global_1.pt"), 0, "does not fit"),
        (lambda folder: (folder / "global_1.pt").unlink(), 0, "at least two"),
    ],
)
def test_bad_input_is_refused(tmp_path, outside_run, spoil, target, message):
    spoil(saved(tmp_path, outside_run[0][:2]))
    with pytest.raises(fedsemi.InputError, match=message):
        fedsemi.trace(tmp_path, SCENARIO, target)

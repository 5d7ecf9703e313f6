"""The trainers against each other, against plain PyTorch, and against Opacus."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small import CPU, small_federation

from fedsemi.core.mechanism import StepPrivacy
from fedsemi.core.rng import Rng
from fedsemi.core.shards import Shards
from fedsemi.core.training import Schedule
from fedsemi.simulator.batches import ExtraRecord, poisson_batches, shuffled_batches
from fedsemi.simulator.local import LocalTraining
from fedsemi.simulator.loop_trainer import LoopTrainer
from fedsemi.simulator.stack_trainer import StackTrainer

STACKS = {
    "cnn": {"model.kind": "cnn", "privacy.mechanism": "dp-sgd"},
    "softmax": {},
    "mlp": {"model.kind": "mlp", "model.hidden": [12, 7]},
    "linear": {"model.kind": "linear", "data.source": "synthetic", "data.rows": 900, "training.learning_rate": 0.05},
}


def small(overrides=None):
    federation, state = small_federation(overrides)
    return federation.system, federation.clients, state


def plain_update(system, shards, start, client):
    module, data, schedule = copy.deepcopy(system.model.module), shards.only(client), system.local.schedule
    torch.nn.utils.vector_to_parameters(start.clone(), module.parameters())
    optimiser = torch.optim.SGD(module.parameters(), lr=system.local.learning_rate)
    batches = list(zip(data.features.split(schedule.batch_size), data.labels.split(schedule.batch_size), strict=True))
    for features, labels in batches * schedule.epochs:
        optimiser.zero_grad()
        outputs = module(features)
        if labels.is_floating_point():
            torch.nn.functional.mse_loss(outputs[:, 0], labels).backward()
        else:
            torch.nn.functional.cross_entropy(outputs, labels).backward()
        optimiser.step()
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach() - start


@pytest.mark.parametrize("model", STACKS)
def test_local_training_equals_a_plain_loop(model):
    unequal = {"data.alpha": 0.3, "data.clients": 12, "training.local_epochs": 2, "training.learning_rate": 0.05}
    system, shards, state = small(unequal | STACKS[model])
    assert isinstance(system.local.trainer, StackTrainer)
    starts = state.parameters + 0.05 * Rng(CPU, 0).normal(3, system.model.size)
    clients = shards.everyone
    expected = torch.stack([plain_update(system, shards, starts[client % 3], client) for client in clients.tolist()])
    for trainer in {system.local.trainer, LoopTrainer(system.model)}:
        updates = replace(system.local, trainer=trainer, privacy=None).updates(
            starts, shards, clients, None, clients % 3
        )
        torch.testing.assert_close(updates, expected, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("extra", ["none", "record", "gradient"])
@pytest.mark.parametrize("model", STACKS)
def test_batched_clipping_equals_opacus(model, extra):
    system, shards, state = small(STACKS[model])
    record = {
        "none": None,
        "record": ExtraRecord(5 * shards.features[:1], shards.labels[:1]),
        "gradient": ExtraRecord(gradient=Rng(CPU, 1).normal(1, system.model.size)),
    }[extra]
    batches = list(poisson_batches(shards, torch.tensor([3]), 15, 6, Rng(CPU, 2), record))
    batched, opacus = (
        trainer(system.model).descend(state.parameters, batches, 0.3, StepPrivacy(1.5, 0.0), Rng(CPU, 3))
        for trainer in (type(system.local.trainer), LoopTrainer)
    )
    torch.testing.assert_close(batched, opacus, atol=1e-5, rtol=1e-4)
    unclipped = system.local.trainer.descend(state.parameters, batches, 0.3, StepPrivacy(1e6, 0.0), Rng(CPU, 3))
    assert not torch.allclose(batched, unclipped, atol=1e-3)


@pytest.mark.parametrize("trainer", [StackTrainer, LoopTrainer])
def test_noise_scale_of_dp_sgd(trainer):
    system, shards, state = small({"model.kind": "mlp"})
    # The noise dwarfs the clipped gradients: 4 steps, each of standard deviation rate·z·C / batch.
    local = LocalTraining(trainer(system.model), Schedule(8, fixed_steps=4), 0.1, StepPrivacy(1e-3, 500.0))
    update = local.updates(state.parameters, shards, torch.tensor([0]), Rng(CPU, 0))
    assert float(update.std()) == pytest.approx(2 * 0.1 * 0.5 / 8, rel=0.02)


def test_a_canary_record_changes_neither_rate_nor_divisor():
    _, shards, _ = small()
    clients, rows = torch.zeros(4000, dtype=torch.long), int(shards.sizes[0])
    record = ExtraRecord(shards.features[:1], shards.labels[:1])
    (without,), (with_,) = (poisson_batches(shards, clients, 10, 1, Rng(CPU, 0), x) for x in (None, record))
    assert torch.equal(with_.mask[:, :-1], without.mask) and torch.equal(with_.divisor, without.divisor)
    assert float(with_.mask[:, -1].float().mean()) == pytest.approx(10 / rows, abs=0.025)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(1, 12))
def test_each_pass_takes_each_row_once(sizes, batch):
    offsets = np.cumsum([0, *sizes])
    rows = torch.arange(offsets[-1])
    shards = Shards.single(rows[:, None].float(), rows).dealt(rows, offsets)
    passes = [-(-size // batch) for size in sizes]
    clients = torch.tensor([client for client, count in enumerate(passes) if count == passes[0]])
    batches = list(shuffled_batches(shards, clients, batch, 2 * passes[0], Rng(CPU, 0)))
    for place, client in enumerate(clients):
        taken = torch.cat([batch.labels[place][batch.mask[place]] for batch in batches])
        for one_pass in taken.view(2, -1):
            assert one_pass.sort().values.tolist() == list(range(offsets[client], offsets[client + 1]))


@pytest.mark.parametrize("trainer", [StackTrainer, LoopTrainer])
@pytest.mark.parametrize("private", [False, True])
def test_fedprox_descends_the_loss_with_its_proximal_term(trainer, private):
    settings = {"training.proximal_mu": 0.7, "training.batch_size": 100, "training.local_steps": 4}
    system, shards, state = small(STACKS["mlp"] | settings)
    module, data, start = copy.deepcopy(system.model.module), shards.only(3), state.parameters[0]
    optimiser = torch.optim.SGD(module.parameters(), lr=system.local.learning_rate)
    for _ in range(4):
        optimiser.zero_grad()
        distance = torch.nn.utils.parameters_to_vector(module.parameters()) - start
        (torch.nn.functional.cross_entropy(module(data.features), data.labels) + 0.35 * distance @ distance).backward()
        optimiser.step()
    expected = torch.nn.utils.parameters_to_vector(module.parameters()).detach() - start

    local = replace(system.local, trainer=trainer(system.model), privacy=StepPrivacy(1e6, 0.0) if private else None)
    found, plain = (
        each.updates(state.parameters, shards, torch.tensor([3]), Rng(CPU, 0))[0]
        for each in (local, replace(local, proximal_mu=0.0))
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    assert found.norm() < 0.8 * plain.norm()

"""Server optimisers against independent implementations, and undone again."""

import numpy as np
import pytest
import torch
from small import CPU, small_system

from fedsemi.core.mechanism import Sums
from fedsemi.core.rng import Rng

RATE, TAU = 0.07, 1e-3


def run_rounds(name, means):
    system, state = small_system({"privacy.mechanism": "none", "server.optimizer": name, "server.learning_rate": RATE})
    states = [state]
    for mean in means:
        states.append(system.finish_round(states[-1], Sums(mean.clone(), torch.ones(1)), Rng(CPU, 0)))
    return system, states


def by_torch(name, start, means):
    """torch's optimisers descend, so they are given the negative mean update."""
    parameter = start.clone().requires_grad_()
    if name == "fedadagrad":
        optimiser = torch.optim.Adagrad([parameter], RATE, initial_accumulator_value=TAU**2, eps=TAU)
    elif name == "fedadam":
        # After very many steps, Adam's bias correction is 1.
        optimiser = torch.optim.Adam([parameter], RATE, betas=(0.9, 0.99), eps=TAU)
        moments = {"exp_avg": torch.zeros_like(start), "exp_avg_sq": torch.full_like(start, TAU**2)}
        optimiser.state[parameter] = {"step": torch.tensor(1e6), **moments}
    else:
        optimiser = torch.optim.SGD([parameter], RATE, momentum=0.9 * (name == "fedavgm"))
    for mean in means:
        parameter.grad = -mean
        optimiser.step()
    return parameter.detach()


def by_flowers_yogi(start, means):
    from fedsemi.simulator.flower.grid import InProcessGrid, quiet_flower  # isort: skip
    from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.serverapp.strategy import FedYogi

    remaining = iter(means)

    def client(message, context):
        moved = message.content["arrays"]["w"].numpy() + next(remaining).numpy()
        content = {"arrays": ArrayRecord({"w": Array(moved)}), "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    strategy = FedYogi(fraction_evaluate=0.0, min_train_nodes=1, min_available_nodes=1, eta=RATE, tau=TAU)
    strategy.v_t = {"w": np.full(start.shape, TAU**2)}
    with quiet_flower():
        result = strategy.start(InProcessGrid(client, 1), ArrayRecord({"w": Array(start.double().numpy())}), len(means))
    return torch.tensor(result.arrays["w"].numpy()).float()


@pytest.mark.parametrize("name", ["fedavg", "fedavgm", "fedadagrad", "fedadam", "fedyogi"])
def test_update_rule(name):
    means = 0.02 * Rng(CPU, 1).normal(8, 1, 650)
    _, states = run_rounds(name, means)
    start = states[0].parameters
    expected = by_flowers_yogi(start, means) if name == "fedyogi" else by_torch(name, start, means)
    torch.testing.assert_close(states[-1].parameters, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["fedavg", "fedavgm", "fedadagrad", "fedadam", "fedyogi"])
@pytest.mark.parametrize(("round_", "recovered"), [(1, 0.999), (10, 0.97)])
def test_an_observer_recovers_the_mean_update(name, round_, recovered):
    """Adam's and Yogi's steps have a second preimage, which now and then is the true one."""
    means = 0.05 * Rng(CPU, 1).normal(round_, 1, 650)
    system, (*_, before, after) = run_rounds(name, means)
    undone = system.optimiser.undo((after.parameters - before.parameters) / RATE, before.optimiser)
    assert float(torch.isclose(undone, means[-1], atol=1e-3).float().mean()) >= recovered

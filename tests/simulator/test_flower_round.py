"""A replayed round against the same round through Flower messages."""

from dataclasses import replace

import pytest
import torch
from scipy import stats
from small import CPU, TINY, small_system

from fedsemi.audit.auditor import AuditingClient
from fedsemi.audit.canary import Canary
from fedsemi.audit.games.federated import Rounds
from fedsemi.core.insertion import Insertion
from fedsemi.simulator.honest import Bank
from fedsemi.simulator.local import everyone
from fedsemi.core.rng import Rng
from fedsemi.simulator.system import System
from fedsemi.simulator.flower.strategy import train_trunk

ROUNDS = 250


def through_flower(system, state, seed):
    scenario, states = system.scenario.model_copy(update={"seed": seed}), []
    reseeded = replace(system, mechanism=replace(system.mechanism, scenario=scenario))
    train_trunk(reseeded, state, state.round + 1, states.append)
    return states[0].parameters


def replayed(system, state, canary, present):
    clients = everyone(system.clients)
    bank = Bank.of(system, state, system.sampler.possible(state.round + 1, CPU), 10_000, 1)
    auditor, round_ = AuditingClient(system, canary, clients[:1], clients, {}), state.round + 1
    rounds = Rounds(system, state, [state.round, round_], {round_: bank}, auditor, Insertion((round_,)))
    return rounds.releases(present, 4000, Rng(CPU, 1))[0].values[-1]


def assert_alike(first, second):
    """Along the mean step, along the main direction of variation, along a random one, and in spread."""
    centre = first.mean(0)
    main = torch.linalg.svd(first - centre, full_matrices=False).Vh[0]
    directions = torch.stack([centre, main, Rng(CPU, 2).normal(len(centre))]).T
    for statistic in (
        *(lambda steps, w=w: steps @ w for w in directions.T),
        lambda steps: (steps - centre).norm(dim=1),
    ):
        assert stats.ks_2samp(statistic(first), statistic(second)).pvalue > 0.001


@pytest.mark.parametrize(
    "settings",
    [
        {"data.alpha": 0.5},
        {"privacy.mechanism": "adaptive", "training.dropout": 0.3},
        {"privacy.mechanism": "distributed", "privacy.min_survivors": 2, "training.dropout": 0.2},
        {"privacy.mechanism": "local", "training.sampling": "fixed"},
        {"privacy.mechanism": "ftrl", "server.optimizer": "fedavgm"},
    ],
    ids=lambda settings: settings.get("privacy.mechanism", "central"),
)
def test_an_honest_round_is_distributed_alike(settings):
    # So little noise that the clients' training and the cohort show too.
    quiet = {"privacy.noise_multiplier": 0.1, "training.clients_per_round": 3, "privacy.neighbours": "replace"}
    system, state = small_system(TINY | quiet | {"training.batch_size": 60} | settings)
    states = [state]
    train_trunk(system, state, 1, states.append)
    state = states[-1]
    messages = torch.cat([through_flower(system, state, seed) for seed in range(1, ROUNDS + 1)])
    clients = everyone(system.clients)
    bank = Bank.of(system, state, system.sampler.possible(2, CPU), 10_000, 1)
    # An insertion in another round leaves this one to the honest clients.
    rounds = Rounds(
        system, state, [1, 2], {2: bank}, AuditingClient(system, None, clients, clients, {}), Insertion((3,))
    )
    replays = rounds.releases(False, 4000, Rng(CPU, 1))[0].values[-1]
    assert_alike(replays - state.parameters, messages - state.parameters)


def test_a_round_with_the_canary_is_distributed_alike():
    """Through Flower, client 0 holds the canary's rows; in the replay, the auditing client takes its seat."""
    settings = {"training.sampling": "cyclic", "training.clients_per_round": 3, "training.batch_size": 60}
    system, state = small_system(TINY | settings | {"privacy.noise_multiplier": 0.3})
    own = system.clients.rows[: system.clients.offsets[1]]
    labels = system.clients.labels.clone()
    labels[own] = (labels[own] + 1) % 4
    planted = System(**vars(system) | {"clients": replace(system.clients, labels=labels)})
    messages = torch.cat([through_flower(planted, state, seed) for seed in range(ROUNDS)]) - state.parameters
    canary = Canary.of_data(planted.clients.only(0))
    assert_alike(replayed(system, state, canary, True) - state.parameters, messages)
    with pytest.raises(AssertionError):
        assert_alike(replayed(system, state, canary, False) - state.parameters, messages)

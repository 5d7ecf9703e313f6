"""A replayed round against the same round through Flower messages."""

from dataclasses import replace

import pytest
import torch
from scipy import stats
from small import CPU, TINY, small_federation

from fedsemi.core.auditor import Contribution
from fedsemi.core.insertion import Insertion
from fedsemi.core.rng import Rng
from fedsemi.simulator.flower.strategy import train_through_flower
from fedsemi.simulator.honest import StoredUpdates
from fedsemi.simulator.replay import RoundsReplay
from fedsemi.simulator.units import ClientLevel

ROUNDS = 250


def through_flower(federation, state, seed):
    """The state one round later."""
    system, states = federation.system, []
    training = system.mechanism.training.model_copy(update={"rounds": state.round + 1})
    system = replace(system, mechanism=replace(system.mechanism, training=training), seed=seed)
    train_through_flower(replace(federation, system=system), state, states.append)
    return states[0]


def replayed(federation, state, canary=None, present=False):
    """Without a canary, the insertion is in another round, which leaves this one to the honest clients."""
    system, clients, round_ = federation.system, federation.clients, state.round + 1
    honest = {round_: StoredUpdates.of(system, state, clients, 100, 10_000, 1)}
    auditing = canary and ClientLevel(system, "run").auditing_client(canary, False, clients, None, {})
    insertion = Insertion((round_ if canary else round_ + 1,))
    replay = RoundsReplay(system, state, [state.round, round_], honest, auditing, insertion, earlier=None, tensors=1)
    return replay.run(present, 4000, Rng(CPU, 1))[0].values[-1]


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
    federation, state = small_federation(TINY | quiet | {"training.batch_size": 60} | settings)
    state = through_flower(federation, state, 0)
    messages = torch.cat([through_flower(federation, state, seed).parameters for seed in range(1, ROUNDS + 1)])
    replays = replayed(federation, state)
    assert_alike(replays - state.parameters, messages - state.parameters)


def test_a_round_with_the_canary_is_distributed_alike():
    """Through Flower, client 0 holds the canary's rows; in the replay, the auditing client takes its seat."""
    settings = {"training.sampling": "cyclic", "training.clients_per_round": 3, "training.batch_size": 60}
    federation, state = small_federation(TINY | settings | {"privacy.noise_multiplier": 0.3})
    own = federation.clients.rows[: federation.clients.offsets[1]]
    labels = federation.clients.labels.clone()
    labels[own] = (labels[own] + 1) % 4
    planted = replace(federation, clients=replace(federation.clients, labels=labels))
    messages = torch.cat([through_flower(planted, state, seed).parameters for seed in range(ROUNDS)]) - state.parameters
    canary = Contribution(data=planted.clients.only(0))
    assert_alike(replayed(federation, state, canary, True) - state.parameters, messages)
    with pytest.raises(AssertionError):
        assert_alike(replayed(federation, state, canary, False) - state.parameters, messages)

"""Each mechanism's noise and sensitivity against its definition, and its ε against dp-accounting."""

import math

import dp_accounting as dp
import numpy as np
import pytest
import torch
from small import CPU, small_subject, small_system

from fedsemi import InputError
from fedsemi.core.mechanism import Sums
from fedsemi.core.rng import Rng
from fedsemi.core.updates import Updates

CLIP, NOISE, COHORT = 0.5, 1.3, 10


def system_with(mechanism, **more):
    return small_system({"privacy.mechanism": mechanism, "privacy.noise_multiplier": NOISE} | more)


def one_round(system, state, table, trials=1, replies=COHORT, seed=0):
    """The state after a round in which the first `replies` rows of `table` are sent."""
    index = torch.arange(COHORT).expand(trials, -1)
    updates, rng = Updates.of(table, index, index < replies, torch.full_like(index, 40)), Rng(CPU, seed, state.round)
    sums = system.mechanism.contribute([updates], system.model.size, state.mechanism, [rng])
    return system.finish_round(state, sums, rng)


@pytest.mark.parametrize(
    ("mechanism", "replies", "deviation"),
    [
        ("none", 10, 0),
        ("dp-sgd", 10, 0),
        ("central", 7, NOISE),
        ("adaptive", 10, (NOISE**-2 - (4 * NOISE) ** -2) ** -0.5),
        ("local", 7, NOISE * math.sqrt(7)),
        ("distributed", 10, NOISE),
        ("distributed", 7, NOISE * math.sqrt(0.7)),
        ("ftrl", 10, NOISE),
    ],
)
def test_noise_on_zero_updates(mechanism, replies, deviation):
    system, state = system_with(mechanism, **{"privacy.min_survivors": 7})
    after = one_round(system, state, torch.zeros(COHORT, system.model.size), 100, replies)
    noise = (after.parameters - state.parameters) * COHORT / CLIP
    assert float(noise.std()) == pytest.approx(deviation, rel=0.01)
    assert float(noise.std(0).min()) >= 0.7 * deviation, "every coordinate has fresh noise in every trial"


@pytest.mark.parametrize("mechanism", ["central", "adaptive", "local", "distributed", "ftrl"])
@pytest.mark.parametrize(("norm", "moved"), [(0.2, 0.2), (1e4, CLIP)])
def test_one_client_moves_the_sum_by_at_most_the_clip_norm(mechanism, norm, moved):
    system, state = system_with(mechanism)
    table = Rng(CPU, 1).normal(COHORT, system.model.size)
    table[0] *= norm / table[0].norm()
    with_, without = (one_round(system, state, rows) for rows in (table, torch.cat([0 * table[:1], table[1:]])))
    assert float((with_.parameters - without.parameters).norm()) * COHORT == pytest.approx(moved, rel=1e-3)


def test_without_privacy_the_mean_is_weighted_by_rows():
    system, state = system_with("none")
    table, seats = Rng(CPU, 1).normal(2, system.model.size), torch.tensor([[0, 1]])
    updates = Updates.of(table, seats, seats >= 0, torch.tensor([[10, 30]]))
    after = system.finish_round(state, system.mechanism.contribute([updates], 650, {}, [Rng(CPU, 0)]), Rng(CPU, 0))
    torch.testing.assert_close(after.parameters[0] - state.parameters[0], 0.25 * table[0] + 0.75 * table[1])


def test_the_adaptive_count_has_sensitivity_one_half_and_its_own_noise():
    system, state = system_with("adaptive")
    seat, mechanism = torch.zeros(1, 1, dtype=torch.long), system.mechanism
    sent = [Updates.of(torch.full((1, 4), value), seat, seat == 0, seat) for value in (0.01, 9.0)]
    tallies = [float(mechanism.tally(updates, state.mechanism)) for updates in (*sent, Updates.null(seat == 0, seat))]
    assert tallies == [0.5, -0.5, 0]
    release = mechanism.release(Sums(torch.zeros(20_000, 1), torch.zeros(20_000)), 1, state.mechanism, Rng(CPU, 0))
    counts = (release.memory["clip_norm"] / CLIP).log() / 0.2 * COHORT
    assert float(counts.std()) == pytest.approx(2 * NOISE, rel=0.02)


def test_the_adaptive_clip_norm_finds_the_quantile():
    system, state = system_with("adaptive", **{"privacy.noise_multiplier": 0.1, "privacy.target_quantile": 0.8})
    table = torch.eye(COHORT, system.model.size) * torch.arange(1, COHORT + 1)[:, None]
    for _ in range(150):
        state = one_round(system, state, table)
    assert 7.5 < float(state.mechanism["clip_norm"]) < 9.5


def test_a_count_that_spends_the_whole_budget_is_refused():
    with pytest.raises(InputError, match="count_noise"):
        _ = small_subject({"privacy.mechanism": "adaptive", "privacy.count_noise": 0.5}).description


def test_a_distributed_round_with_too_few_survivors_is_aborted():
    system, state = system_with("distributed", **{"privacy.min_survivors": 7, "server.optimizer": "fedavgm"})
    table = torch.ones(COHORT, system.model.size)
    state = one_round(system, state, table)
    after = one_round(system, state, table, replies=6)
    assert torch.equal(after.parameters, state.parameters)
    assert torch.equal(after.optimiser["momentum"], state.optimiser["momentum"])


def test_tree_noise_has_one_node_for_each_bit_of_the_round():
    system, state = system_with("ftrl", **{"training.rounds": 12})
    start, sums = state.parameters, {}
    for round_ in range(1, 13):
        state = one_round(system, state, torch.zeros(COHORT, system.model.size), 60)
        sums[round_] = (state.parameters - start) * COHORT / (CLIP * NOISE)
        assert float(sums[round_].var()) == pytest.approx(round_.bit_count(), rel=0.03)
    for first, second, shared in [(4, 7, 1), (6, 7, 2), (7, 8, 0), (10, 12, 1)]:
        assert float((sums[first] * sums[second]).mean()) == pytest.approx(shared, abs=0.04)


def by_accountant(event, count=1, replace=False):
    relation = dp.NeighboringRelation.REPLACE_ONE if replace else dp.NeighboringRelation.ADD_OR_REMOVE_ONE
    return dp.pld.PLDAccountant(relation, 1e-3).compose(event, count).get_epsilon(1e-5)


def tree_sensitivity(population, rounds):
    """By brute force: the squared norm of the worst client's participations, summed within each released node."""
    taken = np.zeros((population, rounds))
    for seat in range(rounds * COHORT):
        taken[seat % population, seat // COHORT] = 1
    nodes = np.array([[end - (end & -end) <= t < end for t in range(rounds)] for end in range(1, rounds + 1)])
    return int(np.square(taken @ nodes.T).sum(1).max())


GAUSSIAN, SAMPLED = dp.GaussianDpEvent(NOISE), dp.PoissonSampledDpEvent(1 / 3, dp.GaussianDpEvent(NOISE))
SURVIVING = dp.GaussianDpEvent(NOISE * math.sqrt(0.6))
ADAPTIVE = dp.ComposedDpEvent([dp.GaussianDpEvent((NOISE**-2 - 36**-1) ** -0.5), dp.GaussianDpEvent(2 * 3.0)])
STEP = dp.PoissonSampledDpEvent(0.5, GAUSSIAN)


@pytest.mark.parametrize(
    ("mechanism", "more", "one_round", "whole_run"),
    [
        ("central", {}, (GAUSSIAN,), (SAMPLED, 7)),
        ("central", {"training.dropout": 0.5}, (GAUSSIAN,), (SAMPLED, 7)),
        ("central", {"privacy.neighbours": "replace"}, (GAUSSIAN, 1, True), (SAMPLED, 7, True)),
        ("central", {"training.sampling": "fixed"}, (GAUSSIAN,), (GAUSSIAN, 7)),
        ("central", {"training.sampling": "cyclic"}, (GAUSSIAN,), (GAUSSIAN, 3)),
        ("adaptive", {"training.sampling": "fixed", "privacy.count_noise": 3.0}, (ADAPTIVE,), (ADAPTIVE, 7)),
        ("local", {}, (GAUSSIAN,), (GAUSSIAN, 7)),
        ("distributed", {"privacy.min_survivors": 6}, (SURVIVING,), (SURVIVING, 7)),
        ("ftrl", {"audit.rounds": [1, 7]}, (GAUSSIAN, 3), (GAUSSIAN, tree_sensitivity(30, 7))),
        ("ftrl", {"data.clients": 23, "audit.rounds": [5]}, (GAUSSIAN, 2), (GAUSSIAN, tree_sensitivity(23, 7))),
        ("dp-sgd", {}, (STEP, 2), (STEP, 14)),
        ("dp-sgd", {"training.sampling": "cyclic", "training.local_steps": 5}, (STEP, 5), (STEP, 15)),
    ],
)
def test_claims_match_dp_accounting(mechanism, more, one_round, whole_run):
    settings = {"privacy.mechanism": mechanism, "privacy.noise_multiplier": NOISE, "training.rounds": 7} | more
    description = small_subject(settings).description
    assert description.claim.epsilon == pytest.approx(by_accountant(*one_round), abs=0.01)
    assert description.training.epsilon == pytest.approx(by_accountant(*whole_run), abs=0.01)


def test_a_sampled_canary_is_tested_against_the_whole_run():
    description = small_subject({"canary.participation": "sampled"}).description
    assert (description.claim.covers, description.claim.epsilon) == ("run", description.training.epsilon)


def test_the_record_level_claim_covers_every_client():
    subject = small_subject(
        {"privacy.mechanism": "dp-sgd", "data.alpha": 0.3, "data.clients": 8, "training.batch_size": 64}
    )
    each = {
        rows: by_accountant(dp.PoissonSampledDpEvent(min(64 / rows, 1), dp.GaussianDpEvent(1.0)), math.ceil(rows / 64))
        for rows in subject.inputs.split.clients.sizes.tolist()
    }
    assert subject.description.claim.epsilon == pytest.approx(max(each.values()), abs=0.01)
    assert each[subject.mechanism.client_rows[subject.mechanism.most_exposed("round")[0]]] == max(each.values())


def test_a_sampled_canary_record_is_hosted_by_a_client_that_gets_a_turn():
    settings = {"privacy.mechanism": "dp-sgd", "data.alpha": 0.5, "canary.participation": "sampled"}
    mechanism = small_subject(settings | {"training.sampling": "cyclic", "training.clients_per_round": 1}).mechanism
    assert mechanism.most_exposed("run").max() < 4 and len(mechanism.run_claims()) <= 4


@pytest.mark.parametrize(
    "mechanism", ["central", "adaptive", "local", "distributed", "skellam", "ftrl", "blt", "banded", "dp-sgd"]
)
def test_target_epsilon_is_met(mechanism):
    description = small_subject({"privacy.mechanism": mechanism, "privacy.target_epsilon": 2}).description
    assert 1.99 < description.training.epsilon <= 2


@pytest.mark.parametrize(
    "settings", [{"privacy.mechanism": "none"}, {"privacy.noise_multiplier": 0}, {"privacy.target_epsilon": math.inf}]
)
def test_no_noise_claims_nothing(settings):
    description = small_subject(settings).description
    assert description.claim.epsilon is None and description.training.epsilon is None

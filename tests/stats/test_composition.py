"""The aimed audit of a whole run: participation, composition and the grouping of steps."""

import math
import tracemalloc

import numpy as np
import pytest
from aimed_pairs import DELTA, at_most, gaussian_pairs, gaussian_scores, sampled
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import optimize, special, stats

from fedsemi.stats.accounting import GaussianReleases
from fedsemi.stats.certified import CertifiedCurve
from fedsemi.stats.composition import Steps, composed_by_step, composed_epsilon, composed_p_value
from fedsemi.stats.curves import Gaussian
from fedsemi.stats.grouping import MOST_GROUPS, group_order, group_steps
from fedsemi.stats.loss_sum import repeated, summed_epsilon
from fedsemi.stats.participation import Certain, Hidden, HiddenPlace, Nested, Seen
from fedsemi.stats.strata import Goal

SEEDS = [60, pytest.param(1000, marks=pytest.mark.slow)]


def exact(mu):
    """The Gaussian curve itself, so that no statistical slack hides a numerical error."""
    scores = np.arange(-6, 12, 0.02)
    return CertifiedCurve.through(special.ndtr(-scores - mu), special.ndtr(-scores))


def epsilon_of_mixture(weights, mus, delta=DELTA):
    """Of Gaussian mechanisms, where the observer sees which one ran."""

    def excess(epsilon):
        second = np.exp(epsilon + special.log_ndtr(-mus / 2 - epsilon / mus))
        return weights @ (special.ndtr(mus / 2 - epsilon / mus) - second) - delta

    return optimize.brentq(excess, 0, 1e5)


def epsilon_if_seen(rate, steps, mu):
    counts = np.arange(1, steps + 1)
    return epsilon_of_mixture(stats.binom.pmf(counts, steps, rate), mu * np.sqrt(counts))


@pytest.mark.parametrize("delta", [1e-2, 1e-5, 1e-12, 1e-18])
@pytest.mark.parametrize(("mu", "steps"), [(1, 1), (1, 50), (0.1, 100), (0.01, 100_000), (25, 50)])
def test_gaussian_curves_compose_to_just_under_the_exact_epsilon(mu, steps, delta):
    assert 0.995 < summed_epsilon([(exact(mu), steps)], delta) / Gaussian(mu * steps**0.5).epsilon(delta) <= 1


def test_unequal_steps_share_a_grid():
    epsilon = summed_epsilon([(exact(3), 1), (exact(0.05), 2000), (exact(9), 0)], 1e-12)
    assert 0.995 < epsilon / Gaussian(14**0.5).epsilon(1e-12) <= 1


@pytest.mark.parametrize(("z", "rate", "steps"), [(1, 0.1, 50), (1.1, 0.004, 10_000), (0.5, 0.02, 5)])
def test_hidden_participation_agrees_with_the_accountant(z, rate, steps):
    epsilon = summed_epsilon([(sampled(rate).apply(exact(1 / z), 1.0), steps)], DELTA)
    assert 0.995 < epsilon / GaussianReleases(z, steps, rate).epsilon(DELTA) <= 1


@given(st.floats(1e-6, 0.9), st.floats(0.01, 0.99), st.integers(1, 300), st.sampled_from([0.1, 1e-5, 1e-12]))
def test_coin_flips_compose_as_the_binomial_says(fpr, gap, steps, delta):
    tpr, heads = fpr + gap * (1 - fpr), np.arange(steps + 1)
    truth = 0.0
    for absent, present in [(fpr, tpr), (1 - tpr, 1 - fpr)]:
        low, high = (np.logaddexp.accumulate(stats.binom.logpmf(heads[::-1], steps, p)) for p in (absent, present))
        above = np.exp(high) > delta
        truth = np.max(np.log(np.exp(high[above]) - delta) - low[above], initial=truth)
    epsilon = summed_epsilon([(CertifiedCurve.through(np.array([fpr]), np.array([tpr])), steps)], delta)
    assert 0.99 * truth <= epsilon <= truth


def test_participation_in_sight_mixes_over_the_count():
    epsilon = summed_epsilon([(sampled(0.1, Seen).apply(exact(1), 1.0), 30)], DELTA)
    assert 0.995 < epsilon / epsilon_if_seen(0.1, 30, 1) <= 1


@pytest.mark.parametrize(("steps", "mu"), [(1, 1), (4, 0.5), (25, 0.3)])
def test_a_round_of_several_steps_is_one_larger_step(steps, mu):
    assert not repeated(exact(mu), steps).exceeds(Gaussian(mu * steps**0.5))
    truths = {
        Seen: epsilon_if_seen(0.1, 30, mu * steps**0.5),
        Hidden: GaussianReleases(1 / mu / steps**0.5, 30, 0.1).epsilon(DELTA),
    }
    for kind, truth in truths.items():
        curve = Nested(sampled(0.1, kind), steps, Certain()).apply(exact(mu), 1.0)
        assert 0.99 < summed_epsilon([(curve, 30)], DELTA) / truth <= 1


def test_a_round_of_dp_sgd_in_a_certain_client_is_its_steps():
    curve = Nested(Certain(), 20, sampled(0.05)).apply(exact(1), 1.0)
    assert 0.99 < summed_epsilon([(curve, 10)], DELTA) / GaussianReleases(1, 200, 0.05).epsilon(DELTA) <= 1


def test_one_participation_at_a_hidden_place_is_what_the_largest_score_shows():
    rng, thresholds = np.random.default_rng(0), np.array([1.5, 2.5, 3.5])
    noise = rng.normal(size=(400_000, 10))
    fpr, tpr = (np.mean((noise + mu * np.eye(10)[0]).max(axis=1)[:, None] > thresholds, axis=0) for mu in (0, 2))
    assert HiddenPlace(10).apply(exact(2), 1.0).power(fpr) == pytest.approx(tpr, rel=0.05)
    # Far in the tail, 1 − (1 − FPR)^m rounds to 0 unless it is taken in logarithms.
    epsilon = HiddenPlace(10).apply(exact(20), 1.0).epsilon(DELTA)
    assert epsilon == pytest.approx(Gaussian(20).epsilon(DELTA) - math.log(10), abs=0.05)


@pytest.mark.parametrize(("rate", "draws"), [(0.1, 50), (0.004, 5000), (0.9, 30), (0.5, 1)])
def test_a_measured_rate_is_too_high_no_more_often_than_the_level(rate, draws):
    hits = np.arange(min(draws, 100) + 1)
    limits = np.array([Hidden(hit, draws).lower_rate(0.05) for hit in hits])
    assert 0 <= stats.binom.pmf(hits, draws, rate) @ (limits > rate) <= 0.05
    assert Hidden(draws, draws).lower_rate(0.05) == pytest.approx(0.05 ** (1 / draws))


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize(("kind", "mu"), [(Hidden, 1), (Seen, 1), (Hidden, 0)])
def test_a_run_passes_its_true_epsilon_no_more_often_than_the_level(kind, mu, seeds):
    truth = mu and (GaussianReleases(1, 30, 0.1).epsilon(DELTA) if kind is Hidden else epsilon_if_seen(0.1, 30, 1))
    p_values = []
    for seed in range(seeds):
        hits = np.random.default_rng([seed, 1]).binomial(1000, 0.1)
        groups = [Steps([gaussian_pairs(seed, 2000, mu, 10**6)], 30, kind(hits, 1000))]
        p_values.append(composed_p_value(groups, truth, DELTA))
    for level in (0.001, 0.05):
        assert at_most(np.sum(np.array(p_values) <= level), seeds, level)


@pytest.mark.parametrize(
    ("z", "rate", "steps", "single", "share"),
    [
        (1, 0.1, 30, True, 0.95),
        (1, 0.1, 50, True, 0.95),
        (1, 0.02, 5, True, 0.93),
        (1, 0.2, 50, True, 0.95),
        (1, 0.01, 1000, False, 0.95),
        (1.1, 0.004, 10_000, False, 0.95),
        (2, 1, 20, False, 0.96),
        (10, 1, 100, False, 0.9),
    ],
)
def test_a_run_is_certified_nearly_whole(z, rate, steps, single, share):
    truth = GaussianReleases(z, steps, rate).epsilon(DELTA)
    for seed in range(3):
        groups = [Steps([gaussian_pairs(seed, mu=1 / z, goal=Goal(single, steps, rate))], steps, sampled(rate))]
        assert share < composed_epsilon(groups, DELTA, 0.05) / truth <= 1


def test_the_composed_p_value_is_the_least_level_that_refutes():
    groups = [Steps([gaussian_pairs(0)], 50, sampled(0.1))]
    for level in (0.05, 0.00025, 1e-12):
        assert composed_p_value(groups, composed_epsilon(groups, DELTA, level) - 1e-6, DELTA) == level
    assert composed_p_value(groups, composed_epsilon(groups, DELTA, 0.05), DELTA) == 1


def test_the_level_is_divided_among_sets_of_pairs_and_a_group_is_its_weakest():
    weak, strong = gaussian_pairs(0, 300, 1), gaussian_pairs(1, 300, 3)
    alone = composed_epsilon([Steps([weak], 10, Certain())], DELTA, 0.025)
    assert composed_epsilon([Steps([strong, weak], 10, Certain())], DELTA, 0.05) == pytest.approx(alone, rel=1e-3)
    halves = [Steps([weak], 5, Certain()), Steps([weak], 5, Certain())]
    assert composed_epsilon(halves, DELTA, 0.025) == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize(("mu", "steps"), [(30, 50), (1e9, 50), (1e9, 10**6), (1, 10**6)])
def test_memory_is_bounded_with_next_to_no_noise(mu, steps):
    groups = [Steps([gaussian_pairs(0, 1000, mu, 10**6)], steps, sampled(0.1))]
    tracemalloc.start()
    epsilon = composed_epsilon(groups, DELTA, 0.05)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 30e6
    # The expected loss of the steps with the canary; where μ = 1, of all steps.
    assert epsilon > (0.1 * steps * 400 if mu > 1 else steps * 0.005)


def test_prefixes_follow_the_order_of_the_steps():
    groups = [Steps([gaussian_pairs(0, mu=mu)], 5, Certain()) for mu in (2, 0.5)]
    ends, bounds = zip(*composed_by_step(groups, DELTA, 0.05, [-1] + [1] * 5 + [0] * 5, points=3), strict=True)
    assert ends == (1, 6, 11) and bounds[0] == 0 and bounds[2] == composed_epsilon(groups, DELTA, 0.05)
    assert 0.9 < bounds[1] / Gaussian(0.5 * 5**0.5).epsilon(DELTA) <= 1
    assert len(composed_by_step(groups, DELTA, 0.05)) == 8
    with pytest.raises(ValueError, match="order"):
        composed_by_step(groups, DELTA, 0.05, [0] * 10)


def audit_schedule(seed, mus, replayable=True):
    """The groups of a run with these shifts, and the share of its true ε that they certify."""
    absent = np.random.default_rng(seed).normal(size=8)
    seeds = [[seed, 1 + step * (not replayable)] for step in range(len(mus))]
    scan = [
        gaussian_scores(np.random.default_rng(s), absent, mu, 7850, replayable)
        for s, mu in zip(seeds, mus, strict=True)
    ]
    groups = group_steps(scan - absent, 4000, replayable=replayable)
    steps = []
    for group in groups:
        count, goal = round(4000 * group.share), Goal(False, len(mus))
        pairs = gaussian_pairs([seed, 0, group.member], count, mus[group.member], goal=goal, replayable=replayable)
        steps.append(Steps([pairs], len(group.steps), Certain()))
    return groups, composed_epsilon(steps, DELTA, 0.05) / Gaussian(np.linalg.norm(mus)).epsilon(DELTA)


@pytest.mark.parametrize(
    ("mus", "share"),
    [
        (np.full(50, 0.5), 0.95),
        (0.25 / 0.97 ** np.arange(50), 0.75),
        (1 / np.linspace(4, 0.8, 30), 0.75),
        (np.geomspace(0.02, 0.2, 1000), 0.55),
        (np.r_[np.full(20, 0.2), 2, np.full(20, 0.2)], 0.85),
        (np.r_[np.full(20, 1), 0, np.full(20, 1)], 0.95),
    ],
)
def test_a_schedule_is_certified_without_being_accused(mus, share):
    groups, certified = audit_schedule(0, mus)
    assert share < certified <= 1
    assert all(mus[group.member] == mus[list(group.steps)].min() for group in groups)


@pytest.mark.parametrize("seeds", [10, pytest.param(400, marks=pytest.mark.slow)])
def test_a_scan_of_noise_that_cannot_be_replayed_vouches_for_no_other_step(seeds):
    for seed in range(seeds):
        groups, certified = audit_schedule(seed, np.r_[np.full(19, 0.1), 1.0], replayable=False)
        assert all(group.steps == (group.member,) for group in groups)
        assert certified <= 1


def test_a_step_that_protects_in_another_way_is_left_out():
    (group,) = group_steps([[1, 1, 1], [1, 1, 1], [0, 1.6, 1.6], [1, 1, math.nan]], 100, replayable=True)
    assert (group.steps, group.member, group.shift) == ((0, 1), 0, 1)
    assert group_order([group], 4) == [0, 0, -1, -1]


@given(
    arrays(float, st.tuples(st.integers(1, 30), st.integers(1, 3)), elements=st.floats(-1, 50) | st.floats(width=32)),
    st.integers(1, 10**5),
    st.booleans(),
    st.floats(0, 1),
)
def test_any_scan_gives_a_few_disjoint_groups(scan, pairs, replayable, rate):
    groups = group_steps(scan, pairs, replayable=replayable, rate=rate)
    steps = [step for group in groups for step in group.steps]
    assert 1 <= len(groups) <= MOST_GROUPS and len(steps) == len(set(steps))
    assert sum(group.share for group in groups) == pytest.approx(1)
    for group in groups:
        assert group.member in group.steps
        assert len(group.steps) == 1 or scan[list(group.steps)].mean(axis=1).min() == pytest.approx(group.shift)


def test_steps_that_agree_by_chance_are_not_grouped():
    groups = group_steps(np.ones((20, 4)), 4000, replayable=False)
    assert [group.steps for group in groups] == [(step,) for step in range(MOST_GROUPS)]

"""The aimed method, from calibration to verdict, on mechanisms whose true ε is known."""

import math

import numpy as np
import pytest
import torch
from bare_subject import DELTA, audit_bare, gaussian
from dp_accounting.pld import privacy_loss_distribution

from fedsemi.stats.accounting import GaussianReleases
from fedsemi.stats.looks import verdict_of

UNIT = GaussianReleases(1.0)
SMALL, LARGE = 12, 3000


def laplace(sums, round_, rng):
    centred = rng.uniform(*sums.shape) - 0.5
    return sums - (centred.sign() * torch.log1p(-2 * centred.abs())).float()


def quantised(sums, round_, rng):
    return (4 * gaussian(sums, round_, rng)).round() / 4


def laplace_epsilon(size):
    """Of a canary that is spread evenly."""
    one = privacy_loss_distribution.from_laplace_mechanism(1.0, size**-0.5, value_discretization_interval=1e-4)
    return one.self_compose(size).get_epsilon_for_delta(DELTA)


def refuted(readings):
    return any(verdict_of(reading.p_value) == "refuted" for reading in readings)


def outcomes(name, size, seeds):
    """For each seed, the bound over the true ε, and whether the claim is refuted."""
    options, release, claim, true = {}, gaussian, UNIT, UNIT.epsilon(DELTA)
    if name == "laplace":
        # A Laplace shift of d is √(π/2)·d-GDP at most.
        release, claim, true = laplace, GaussianReleases(math.sqrt(2 / math.pi)), laplace_epsilon(size)
    elif name == "quantised":
        release = quantised
    elif name == "subsampled":
        true = GaussianReleases(1.0, 5, 0.2).epsilon(DELTA)
        options = {"rounds": 5, "rate": 0.2, "run_epsilon": true}
    found = [audit_bare(release, [size], seed, claim, **options) for seed in seeds]
    return np.array([readings[-1].row.epsilon_lower / true for readings in found]), np.array(list(map(refuted, found)))


MECHANISMS = pytest.mark.parametrize("name", ["gaussian", "laplace", "quantised", "subsampled"])


@MECHANISMS
@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_sound_mechanism_is_not_accused_on_a_few_seeds(name, size):
    shares, refutations = outcomes(name, size, range(8))
    assert (shares > 1).sum() <= 1 and not refutations.any()
    assert np.median(shares) > (0.6 if size == LARGE else 0.2)


@pytest.mark.slow
@MECHANISMS
@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_sound_mechanism_keeps_to_both_error_rates_over_1000_seeds(name, size):
    shares, refutations = outcomes(name, size, range(1000))
    print(f"{name} {size}: above {(shares > 1).sum()}, refuted {refutations.sum()}, median {np.median(shares):.3f}")
    assert (shares > 1).mean() <= 0.05 and refutations.mean() <= 0.003


def test_noise_at_097_of_the_claim_is_refuted():
    def short(sums, round_, rng):
        return sums + 0.97 * rng.normal(*sums.shape)

    assert all(refuted(audit_bare(short, [7850], seed, UNIT, pairs=400)) for seed in range(4))


def test_noise_that_the_seed_cannot_replay_gives_a_weak_bound_and_no_wrong_one():
    entropy = torch.Generator().manual_seed(0)

    def unseeded(sums, round_, rng):
        return sums + torch.randn(sums.shape, generator=entropy)

    true = GaussianReleases(1.0, 10).epsilon(DELTA)
    found = [audit_bare(unseeded, [300], seed, UNIT, 600, rounds=10, run_epsilon=true) for seed in range(10)]
    assert not any(map(refuted, found))
    assert all(0 < one.row.epsilon_lower < 0.7 * UNIT.epsilon(DELTA) for one, _ in found)
    # The scan cannot tell which round protects best, so only rounds with pairs of their own are composed.
    assert all(run.row.composed_steps <= 6 and run.row.epsilon_lower < true for _, run in found)


@pytest.mark.parametrize("broken", [0.0, math.nan, math.inf])
def test_a_release_with_no_cosine_is_neither_dropped_nor_scored_zero(broken):
    def often_skipped(sums, round_, rng):
        return gaussian(sums, round_, rng).masked_fill(rng.uniform(len(sums), 1) < 0.5, broken)

    # Whoever sees a skipped round learns nothing, so δ goes twice as far.
    true = UNIT.epsilon(2 * DELTA)
    found = [audit_bare(often_skipped, [300], seed, UNIT, 1000) for seed in range(5)]
    assert not any(map(refuted, found))
    assert all(one.row.trials == 1000 and 0.3 * true < one.row.epsilon_lower < true for (one,) in found)


@pytest.mark.parametrize("noise", [[1] + [6] * 19, list(np.geomspace(4, 1.5, 20))], ids=["one weak round", "decaying"])
def test_a_sound_noise_schedule_is_certified_and_not_refuted(noise):
    def scheduled(sums, round_, rng):
        return sums + noise[round_ - 1] * rng.normal(*sums.shape)

    true = GaussianReleases(sum(z**-2 for z in noise) ** -0.5).epsilon(DELTA)
    for seed in range(2):
        readings = audit_bare(scheduled, [2000], seed, GaussianReleases(noise[0]), 3000, rounds=20, run_epsilon=true)
        assert not refuted(readings) and 0.75 * true < readings[1].row.epsilon_lower < true


def test_a_tensor_with_too_little_noise_is_found_among_all_the_others():
    def bare_bias(sums, round_, rng):
        return sums + rng.normal(*sums.shape) * torch.cat([torch.ones(3000), torch.full((30,), 0.5)])

    assert refuted(audit_bare(bare_bias, [3000, 30], 0, UNIT))


def test_scattered_coordinates_with_no_noise_are_found():
    def leftovers(sums, round_, rng):
        return sums + rng.normal(*sums.shape) * (torch.arange(sums.shape[1]) % 100 > 0)

    assert audit_bare(leftovers, [3000], 0, UNIT)[0].row.epsilon_lower > 20


@pytest.mark.parametrize("kind", ["uniform", "a random tenth bare"])
def test_noise_of_the_right_size_and_the_wrong_shape_is_refuted(kind):
    def odd(sums, round_, rng):
        if kind == "uniform":
            return sums + (rng.uniform(*sums.shape).float() - 0.5) * 12**0.5
        return sums + rng.normal(*sums.shape) * (rng.uniform(*sums.shape) > 0.1) / 0.9**0.5

    (reading,) = audit_bare(odd, [650], 0, UNIT, 1000)
    assert refuted([reading]) and reading.row.epsilon_lower > 1.5 * UNIT.epsilon(DELTA)

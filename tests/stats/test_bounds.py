"""Validity, tightness and power of the estimators."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from fedsemi import InputError, epsilon_lower_bound
from fedsemi.stats.accounting import GaussianReleases, noise_for
from fedsemi.stats.bound import TrialScores
from fedsemi.stats.curves import Gaussian, Line, Profile
from fedsemi.stats.fitted import fit_score
from fedsemi.stats.one_run import CanaryScores
from fedsemi.stats.rank import RankTests
from fedsemi.stats.roc import auc, roc

ESTIMATORS = ["rank", "clopper-pearson", "dkw"]


def randomized_response(rng, present, size, low=0.0, high=1.0):
    return np.where((rng.random(size) < special.expit(1.0)) == present, high, low)


# A sampler of scores in either world, and the true ε at δ = 0.
MECHANISMS = {
    "no signal": (lambda rng, present, size: rng.normal(size=size), 0.0),
    "no signal, few values": (lambda rng, present, size: rng.choice([-np.inf, 0, 1, np.inf], size), 0.0),
    "all tied": (lambda rng, present, size: np.zeros(size), 0.0),
    "laplace": (lambda rng, present, size: rng.laplace(float(present), size=size), 1.0),
    "randomized response": (randomized_response, 1.0),
    "randomized response, ±inf": (lambda *draw: randomized_response(*draw, -np.inf, np.inf), 1.0),
}


def at_most(alarms, runs, rate):
    """A count that a method with this false-alarm rate passes 999 times in 1,000."""
    return alarms <= stats.binom.ppf(0.999, runs, rate)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_false_alarm_rate(mechanism, estimator):
    (draw, truth), rng, runs, alarms = MECHANISMS[mechanism], np.random.default_rng(1), 300, 0
    for run in range(runs):
        calibration = np.concatenate([draw(rng, present, 100) for present in (False, True)])
        scores = TrialScores(draw(rng, False, 600), draw(rng, True, 400), estimator, calibration, seed=run)
        # The rank bound exceeds ε exactly when that ε's line is rejected, which is quicker to ask.
        alarms += scores.p_value(Line(truth, 0)) < 0.05 if estimator == "rank" else scores.epsilon(0, 0.05) > truth
    assert at_most(alarms, runs, 0.05)
    if estimator == "rank":
        assert alarms >= 2, "rank should use most of its error rate"


@pytest.mark.parametrize(("estimator", "share"), [("rank", 0.5), ("clopper-pearson", 0.4), ("dkw", 0.3)])
def test_tightness_on_the_gaussian_mechanism(estimator, share):
    rng, truth = np.random.default_rng(2), Gaussian(1.0).epsilon(1e-5)
    bounds = [
        epsilon_lower_bound(rng.normal(size=10_000), rng.normal(1, size=10_000), delta=1e-5, estimator=estimator)
        for _ in range(9)
    ]
    assert share * truth < np.median([bound.epsilon for bound in bounds]) < truth
    assert 0.88 * truth < np.median([bound.epsilon_gaussian for bound in bounds]) < truth


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_perfect_attack_reaches_the_ceiling(estimator):
    bound = epsilon_lower_bound([-np.inf] * 1000, [np.inf] * 1000, delta=1e-5, estimator=estimator)
    assert bound.epsilon == pytest.approx(bound.epsilon_ceiling) and bound.epsilon > 3 and bound.auc == 1


def test_rank_p_values_match_simulation():
    rng = np.random.default_rng(3)
    for rank, hits, curve in [(2, 30, Line(1, 1e-3)), (128, 520, Gaussian(1)), (32, 998, Gaussian(4.2))]:
        fpr, tpr = rng.beta(rank, 1001 - rank, 400_000), rng.beta(hits, 1001 - hits, 400_000)
        test = RankTests(*np.array([[rank], [1000], [hits], [1000]], float))
        assert test.p_values(curve)[0] == pytest.approx(np.mean(tpr <= curve.power(fpr)), rel=0.05)


def test_the_verdict_catches_too_little_noise():
    rng = np.random.default_rng(4)
    p_values = [TrialScores(rng.normal(0, 0.8, 2000), rng.normal(1, 0.8, 2000)).p_value(Gaussian(1)) for _ in range(40)]
    assert np.mean(np.array(p_values) <= 1e-3) >= 0.85


@pytest.mark.parametrize("swapped", [False, True])
def test_a_subsampled_curve_holds_in_both_tails_and_is_tight(swapped):
    rng, curve, sound, broken = np.random.default_rng(5), GaussianReleases(0.7, rate=0.2).curve(), 0, 0

    def p_value(noise):
        absent, present = rng.normal(0, noise, 3000), rng.normal(rng.random(3000) < 0.2, noise)
        return (TrialScores(-present, -absent) if swapped else TrialScores(absent, present)).p_value(curve)

    for _ in range(150):
        sound, broken = sound + (p_value(0.7) < 0.05), broken + (p_value(0.4) < 0.001)
    assert at_most(sound, 150, 0.05) and broken > 130


def test_a_profile_follows_the_curve_that_it_came_from():
    epsilons, fprs = np.linspace(0, 8, 200), np.logspace(-7, -0.01, 50)
    deltas = special.ndtr(0.5 - epsilons) - np.exp(epsilons) * special.ndtr(-0.5 - epsilons)
    profile, exact = Profile.of(epsilons, deltas), Gaussian(1).power(fprs)
    assert np.all(profile.power(fprs) >= exact * (1 - 1e-9))
    assert profile.power(fprs) == pytest.approx(exact, rel=1e-3)
    assert profile.size(profile.power(fprs)) == pytest.approx(fprs)


@pytest.mark.parametrize("target", [0.05, 4.0])
def test_noise_is_sized_for_the_most_exposed(target):
    def claims(noise):
        return [GaussianReleases(noise, 1, 1.0), GaussianReleases(noise, 20, 0.3), GaussianReleases(noise, 30, 0.02)]

    noise = noise_for(target, 1e-5, claims)
    assert 0.99 * target < max(claim.epsilon(1e-5) for claim in claims(noise)) <= target


def test_one_run_false_alarm_rate():
    rng, runs, lines, curves = np.random.default_rng(6), 200, 0, 0
    for run in range(runs):
        included = rng.random(2000) < 0.5
        response = CanaryScores(randomized_response(rng, included, 2000), included, run)
        lines += response.epsilon(0, 0.05) > 1
        curves += CanaryScores(rng.normal(included), included, run).p_value(Gaussian(1)) < 0.05
    assert at_most(lines, runs, 0.05) and at_most(curves, runs, 0.05)
    assert CanaryScores(rng.normal(3 * included), included).p_value(Gaussian(0.3)) < 1e-3


def test_a_fitted_score_finds_a_shift_or_a_change_of_scale():
    rng = np.random.default_rng(7)
    for change, best in [
        (lambda x: x + np.eye(5)[0], special.ndtr(math.sqrt(0.5))),
        (lambda x: x * [3, 1, 1, 1, 1], 0.795),
    ]:
        score = fit_score(rng.normal(size=(1000, 5)), change(rng.normal(size=(1000, 5))))
        sides = score(rng.normal(size=(5000, 5))), score(change(rng.normal(size=(5000, 5))))
        assert auc(*map(np.sort, sides)) == pytest.approx(best, abs=0.025)


SCORES = st.lists(st.one_of(st.floats(allow_nan=False), st.sampled_from([0.0, 1.0])), min_size=5, max_size=60)


@given(SCORES, SCORES, st.sampled_from(ESTIMATORS))
def test_a_bound_depends_on_order_alone_and_stays_below_its_ceiling(absent, present, estimator):
    bound = epsilon_lower_bound(absent, present, delta=1e-5, estimator=estimator)
    ranks = np.split(stats.rankdata(absent + present, "dense"), [len(absent)])
    assert epsilon_lower_bound(*ranks, delta=1e-5, estimator=estimator) == bound
    assert 0 <= bound.epsilon <= bound.epsilon_ceiling + 1e-6


@given(SCORES, SCORES)
def test_auc_and_roc_match_counting(absent, present):
    absent, present = np.sort(absent), np.sort(present)
    pairs = (present[:, None] > absent).mean() + (present[:, None] == absent).mean() / 2
    assert auc(absent, present) == pytest.approx(pairs)
    assert roc(absent, present, (np.arange(3000) + 0.5) / 3000).mean() == pytest.approx(pairs, abs=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"absent": [0, 1, np.nan, 2, 3]}, "NaN"),
        ({"present": [1, 2]}, "at least 4"),
        ({"present": np.ones((5, 5))}, "one score per trial"),
        ({"absent": list("abcde")}, "numbers"),
        ({"delta": 1.0}, "delta"),
        ({"confidence": 95}, "confidence"),
        ({"estimator": "best"}, "estimator"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        epsilon_lower_bound(**{"absent": range(5), "present": range(5), "delta": 1e-5} | change)

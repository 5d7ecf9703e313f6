"""The aimed audit of one step: the null score, the strata and the certified curve."""

import dataclasses
import json
import math

import numpy as np
import pytest
from aimed_pairs import BOTH, DELTA, at_most, gaussian_pairs, gaussian_scores
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

from fedsemi.stats.accounting import GaussianReleases
from fedsemi.stats.certified import CertifiedCurve, Pairs
from fedsemi.stats.cosine import LEAST_DIMENSIONS, cosine_at, null_score
from fedsemi.stats.curves import Gaussian, Line
from fedsemi.stats.strata import Goal, Strata, plan_strata

DIMENSIONS = [10, 11, 650, 7850, 10**6, 10**8]
SEEDS = [30, pytest.param(1000, marks=pytest.mark.slow)]
TRUE_EPSILON = Gaussian(1).epsilon(DELTA)


@pytest.mark.parametrize("k", [10, 200])
def test_the_score_of_a_random_direction_is_standard_normal(k):
    directions = np.random.default_rng(0).normal(size=(20_000, k))
    scores = null_score(directions[:, 0] / np.linalg.norm(directions, axis=1), k)
    assert stats.kstest(scores, "norm").pvalue > 0.01


@pytest.mark.parametrize("k", DIMENSIONS[2:])
@pytest.mark.parametrize("score", [3, 25, 31, 50])
def test_the_far_tail_is_the_integral_of_the_density(k, score):
    cosine = float(cosine_at(score, k))
    log_peak = (k - 3) / 2 * math.log1p(-(cosine**2))
    reach = min(1.0, cosine + 60 * (1 - cosine**2) / (k * cosine))
    area, _ = integrate.quad(lambda x: math.exp((k - 3) / 2 * math.log1p(-x * x) - log_peak), cosine, reach, epsabs=0)
    log_tail = log_peak + math.log(area) - special.betaln((k - 1) / 2, 0.5)
    assert special.log_ndtr(-score) == pytest.approx(log_tail, abs=1e-6)


@pytest.mark.parametrize("k", DIMENSIONS)
def test_the_score_is_finite_rises_and_is_inverted(k):
    near = 1 - np.geomspace(1e-3, 1e-17, 50)
    positive = np.concatenate([np.geomspace(1e-9, 0.99, 5000), near, [1 + 1e-15]])
    scores = null_score(np.concatenate([-positive[::-1], positive]), k)
    assert np.isfinite(scores).all() and (np.diff(scores) >= 0).all()
    wanted = np.linspace(-9, 9, 101)
    assert null_score(cosine_at(wanted, k), k) == pytest.approx(wanted, abs=1e-9)


def test_a_cosine_that_rounds_to_one_is_not_scored_as_impossible():
    true_cosine = 1 - 1e-13
    t = true_cosine * math.sqrt(9 / (1 - true_cosine**2))
    assert null_score(1.0, 10) <= stats.norm.isf(stats.t.sf(t, 9))
    with pytest.raises(ValueError, match="at least 10 dimensions"):
        null_score(0.5, LEAST_DIMENSIONS - 1)


@pytest.mark.parametrize("edges", [(1, 0.1, 0.5, 0), (1, 0.1, 0.1, 0), (0.9, 0.5, 0.1, 0), (1, 0.5, math.nan, 0)])
def test_strata_cannot_overlap(edges):
    with pytest.raises(ValueError, match="fall from 1 to 0"):
        Strata(edges, (0.5, 0.25, 0.25))


@given(
    pairs=st.integers(1, 10**5),
    delta=st.sampled_from([0, 1e-12, 1e-5, 0.3]),
    k=st.sampled_from(DIMENSIONS),
    shift=st.floats() | st.floats(0, 5),
    goal=st.builds(Goal, st.booleans(), st.integers(0, 10**6), st.sampled_from([0, 1e-6, 0.1, 1]), st.booleans()),
)
def test_any_plan_can_be_stored_resumed_and_cut_short(pairs, delta, k, shift, goal):
    strata = plan_strata(pairs, delta, k, shift, goal)
    assert Strata(**json.loads(json.dumps(dataclasses.asdict(strata)))) == strata
    uniforms = np.random.default_rng(pairs).random(500)
    uniforms[:30] = 0
    whole = strata.draw(0, uniforms)
    assert np.isfinite(whole).all()
    assert np.array_equal(whole[123:], strata.draw(123, uniforms[123:]))
    counts = np.bincount(strata.of(0, pairs), minlength=len(strata.shares))
    assert counts == pytest.approx(pairs * np.array(strata.shares), abs=8)


def test_tails_are_uniform_in_their_stratum():
    strata = Strata((1, 1e-3, 1e-9, 0), (0, 1, 0))
    tails = special.ndtr(-strata.draw(0, np.random.default_rng(0).random(5000)))
    assert stats.kstest(tails, stats.uniform(1e-9, 1e-3 - 1e-9).cdf).pvalue > 0.01


@dataclasses.dataclass
class Sampled:
    """The ROC curve of a unit shift that is there with this probability."""

    rate: float

    def power(self, fpr):
        return self.rate * Gaussian(1).power(fpr) + (1 - self.rate) * fpr


def holed(lost):
    """The ROC curve of a unit shift whose score is lost with this probability. No slack hides an error here."""
    fpr = special.ndtr(-np.arange(-5, 12, 0.002))
    return CertifiedCurve.through(fpr, (1 - lost) * Gaussian(1).power(fpr) * (1 + 1e-4))


# The present score from the absent one, and the true curve.
LAWS = {
    "gaussian": (lambda rng, u: gaussian_scores(rng, u, 1, 7850), Gaussian(1)),
    "gaussian, few dimensions": (lambda rng, u: gaussian_scores(rng, u, 1, 10), Gaussian(1)),
    "gaussian, not replayable": (lambda rng, u: gaussian_scores(rng, u, 1, 7850, False), Gaussian(1)),
    "no signal": (lambda rng, u: u, Line(0, 0)),
    "no signal, partly replayable": (lambda rng, u: 0.99 * u + 0.0199**0.5 * rng.normal(size=len(u)), Line(0, 0)),
    "sampled": (lambda rng, u: u + (rng.random(len(u)) < 0.7), Sampled(0.7)),
    "often not finite": (lambda rng, u: np.where(rng.random(len(u)) < 0.3, np.inf, u + 1), holed(0.3)),
    "seldom not finite": (lambda rng, u: np.where(rng.random(len(u)) < 0.03, np.nan, u + 1), holed(0.03)),
}


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize("count", [100, 2000])
def test_the_curve_passes_the_true_one_no_more_often_than_the_level(law, count, seeds):
    present, truth = LAWS[law]
    strata = plan_strata(count, DELTA, 7850, 1, BOTH)
    alarms = dict.fromkeys([0.001, 0.05, 0.5], 0)
    for rng in map(np.random.default_rng, range(seeds)):
        absent = strata.draw(0, rng.random(count))
        pairs = Pairs(strata, absent, present(rng, absent), 7850)
        for level in alarms:
            alarms[level] += pairs.curve(level).exceeds(truth)
    assert all(at_most(count, seeds, level) for level, count in alarms.items())


def laplace(rng, shape):
    return rng.laplace(size=shape)


def uniform_and_bare(rng, shape):
    return rng.uniform(-2, 2, shape) * (rng.random(shape) < 0.9)


@pytest.mark.parametrize(
    ("noise", "release"), [(laplace, np.asarray), (laplace, np.round), (laplace, np.sign), (uniform_and_bare, np.round)]
)
def test_the_curve_is_under_and_near_the_roc_of_independent_trials(noise, release):
    k, count, trials = 16, 4000, 200_000
    rng = np.random.default_rng(0)

    def unit(vectors):
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.where(lengths > 0, vectors / np.maximum(lengths, 1e-300), np.eye(k)[0])

    def scores(canaries, noises):
        return null_score(np.sum(canaries * unit(release(noises + 2 * canaries)), axis=1), k)

    strata, noises = plan_strata(count, 1e-3, k, 1, Goal(False, 20)), noise(rng, (count, k))
    absent, view, other = strata.draw(0, rng.random(count)), unit(release(noises)), rng.normal(size=(count, k))
    other, cosine = unit(other - view * np.sum(other * view, axis=1, keepdims=True)), cosine_at(absent, k)[:, None]
    curve = Pairs(strata, absent, scores(cosine * view + np.sqrt(1 - cosine**2) * other, noises), k).curve(0.05)

    independent = scores(unit(rng.normal(size=(trials, k))), noise(rng, (trials, k)))
    thresholds = np.array([0.0, 1.0, 2.0, 3.0])
    share = curve.power(special.ndtr(-thresholds)) / np.mean(independent[:, None] > thresholds, axis=0)
    assert (share < 1).all() and (share > [0.9, 0.8, 0.6, 0.4]).all()


@pytest.mark.parametrize(
    ("count", "k", "goal", "share"),
    [(4000, 7850, BOTH, 0.985), (4000, 5000, BOTH, 0.98), (100, 7850, BOTH, 0.95), (30, 7850, Goal(), 0.93)],
)
def test_one_step_is_certified_nearly_whole(count, k, goal, share):
    bounds = [gaussian_pairs(seed, count, k=k, goal=goal).curve(0.025).epsilon(DELTA) for seed in range(20)]
    assert share * TRUE_EPSILON <= min(bounds) <= max(bounds) <= TRUE_EPSILON


@pytest.mark.parametrize(("count", "noise"), [(4000, 0.97), (100, 0.95), (200, 0.95)])
def test_a_little_too_little_noise_is_refuted(count, noise):
    assert all(gaussian_pairs(seed, count, 1 / noise).p_value(Gaussian(1)) <= 0.00025 for seed in range(20))


def test_the_p_value_is_where_the_curve_begins_to_pass():
    pairs, claim = gaussian_pairs(0, 200), Gaussian(0.97)
    p_value = pairs.p_value(claim)
    assert pairs.curve(p_value).exceeds(claim) and not pairs.curve(p_value / 1.03).exceeds(claim)
    assert pairs.p_value(Gaussian(1.1)) == 1


def test_noise_that_cannot_be_replayed_gives_a_weak_bound():
    assert 0.2 < gaussian_pairs(0, replayable=False).curve(0.05).epsilon(DELTA) / TRUE_EPSILON < 0.7


@pytest.mark.parametrize("mu", [8, 30, 60, 1000])
def test_next_to_no_noise_is_measured_and_an_honest_claim_of_it_stands(mu):
    pairs, epsilon = gaussian_pairs(0, 1000, mu, 10**8), Gaussian(mu).epsilon(DELTA)
    assert 0.99 * min(epsilon, 680) < pairs.curve(0.05).epsilon(DELTA) <= min(epsilon, pairs.ceiling(DELTA, 0.05))
    assert min(pairs.p_value(Gaussian(mu)), pairs.p_value(Line(epsilon, DELTA))) > 0.05


def test_a_sampled_claim_is_refuted_only_by_a_step_that_is_not_sampled():
    pairs = gaussian_pairs(0)
    assert pairs.p_value(GaussianReleases(1, rate=0.5).curve()) < 1e-6
    assert pairs.p_value(GaussianReleases(1, count=2, rate=0.99).curve()) == 1


def test_pairs_cannot_be_dropped():
    pairs = gaussian_pairs(0, 100)
    with pytest.raises(ValueError, match="dropped"):
        Pairs(pairs.strata, np.delete(pairs.absent, 5), np.delete(pairs.present, 5), 7850)


@given(st.lists(st.tuples(st.floats(), st.booleans()), max_size=60), st.floats(1e-9, 0.5))
def test_any_scores_give_a_concave_curve_that_a_lost_pair_never_raises(rows, level):
    strata = Strata((1, 0.3, 1e-4, 0), (0.5, 0, 0.5))
    absent = strata.draw(0, np.full(len(rows), 0.5))
    present, lost = np.array(rows, dtype=float).reshape(-1, 2).T
    curve = Pairs(strata, absent, present, 7850).curve(level)
    assert (np.diff(np.diff(curve.tpr) / np.diff(curve.fpr)) < 0).all()
    assert 0 <= curve.epsilon(DELTA) < 700 and np.isfinite([curve.log_fpr, curve.log_tpr]).all()
    fpr, tpr = curve.points()
    assert (tpr >= fpr * (1 - 1e-12)).all()
    fewer = Pairs(strata, np.where(lost, np.nan, absent), present, 7850).curve(level)
    assert not fewer.exceeds(curve)


def test_the_minimum_is_under_each_curve_and_touches_both():
    steep = CertifiedCurve.through(np.array([1e-200]), np.array([0.1]))
    wide = CertifiedCurve.through(np.array([0.2]), np.array([0.9]))
    least = CertifiedCurve.minimum([steep, wide])
    assert not least.exceeds(steep) and not least.exceeds(wide)
    assert least.power([1e-200, 0.2]) == pytest.approx([4.5e-200, 0.28], abs=0, rel=1e-9)


@given(st.floats(0.01, 0.99), st.floats(0.01, 0.99), st.integers(200, 3000), st.floats(1e-6, 0.5))
def test_perfect_pairs_leave_room_for_the_misses_that_chance_could_hide(edge, share, count, level):
    strata = Strata((1, edge, 0), (share, 1 - share))
    pairs = Pairs(strata, strata.draw(0, np.full(count, 0.5)), np.full(count, 30.0), 7850)
    # A stratum that misses this often shows no miss with probability `level`.
    unseen = np.array([1 - edge, edge]) * (1 - level ** (1 / np.bincount(strata.of(0, count))))
    assert 1 - 9 * unseen.sum() < pairs.curve(level).power(1e-100) <= 1 - unseen.max()

"""The intervals of AUC and TPR cover the truth, and are not much wider than they must be."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from fedsemi.stats.intervals import auc_interval, tpr_interval, tpr_intervals
from fedsemi.stats.roc import auc, tpr_at_fpr


def samples(shift, count, repeats=600):
    rng = np.random.default_rng(0)
    return [(np.sort(rng.normal(size=count)), np.sort(rng.normal(shift, size=count))) for _ in range(repeats)]


def covered(intervals, truth):
    return np.mean([low <= truth <= high for low, high in intervals])


@pytest.mark.parametrize(("shift", "count", "most"), [(0, 200, 0.975), (1, 1000, 0.975), (3, 300, 0.995), (5, 100, 1)])
def test_the_auc_is_covered_at_about_the_stated_rate(shift, count, most):
    intervals = [auc_interval(*sides, 0.05) for sides in samples(shift, count)]
    assert 0.925 <= covered(intervals, special.ndtr(shift / 2**0.5)) <= most


@pytest.mark.parametrize(("shift", "count", "missed"), [(4, 200, 0), (4, 200, 0.01), (5, 1000, 0.002), (4, 500, 0.02)])
def test_an_auc_near_one_is_covered_though_a_few_trials_miss_the_canary(shift, count, missed):
    rng = np.random.default_rng(0)
    present = np.sort(rng.normal(size=(600, count)) + shift * (rng.random((600, count)) >= missed))
    intervals = [auc_interval(np.sort(rng.normal(size=count)), side, 0.05) for side in present]
    assert covered(intervals, (1 - missed) * special.ndtr(shift / 2**0.5) + missed / 2) >= 0.93


@pytest.mark.parametrize(("shift", "count"), [(0, 1000), (1, 100), (1, 3000), (4, 1000)])
def test_the_tpr_is_covered_though_its_threshold_is_estimated(shift, count):
    intervals = [tpr_interval(*sides, 0.01, 0.05) for sides in samples(shift, count)]
    assert covered(intervals, special.ndtr(special.ndtri(0.01) + shift)) >= 0.95


def test_the_tprs_interval_is_under_twice_the_estimates_own_spread():
    drawn = samples(1, 10_000, 100)
    widths = [np.ptp(tpr_interval(*sides, 0.01, 0.05)) for sides in drawn]
    assert np.mean(widths) < 2 * 3.92 * np.std([tpr_at_fpr(*sides)["0.01"] for sides in drawn])


@given(st.integers(4, 1500), st.floats(-9, 9), st.sampled_from([1e-6, 1, 100]))
def test_an_interval_holds_its_estimate_whatever_the_ties(count, shift, grain):
    absent, present = (np.round(side / grain) for side in samples(shift, count, 1)[0])
    low, high = auc_interval(absent, present, 0.05)
    assert 0 <= low <= auc(absent, present) <= high <= 1 and low < high
    for fpr, interval in tpr_intervals(absent, present, 0.05).items():
        estimate = tpr_at_fpr(absent, present)[fpr]
        assert interval is estimate is None or interval[0] <= estimate <= interval[1]

import numpy as np
import outside_values as outside
import pytest

from fedsemi.stats.accounting import GaussianReleases
from fedsemi.stats.curves import Gaussian
from fedsemi.stats.one_run import Guesses
from fedsemi.stats.rank import RankTests
from fedsemi.stats.thresholds import clopper_pearson_at


@pytest.mark.parametrize(("tp", "fn", "fp", "tn", "delta", "level", "expected"), outside.CLOPPER_PEARSON)
def test_clopper_pearson(tp, fn, fp, tn, delta, level, expected):
    assert clopper_pearson_at(fp, fp + tn, fn, tp + fn, delta, level) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(("mu", "delta", "expected"), outside.GAUSSIAN_EPSILON)
def test_gaussian_epsilon(mu, delta, expected):
    assert Gaussian(mu).epsilon(delta) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("case", outside.ONE_RUN)
def test_one_run_bound(case):
    assert Guesses(*case[:3]).epsilon(*case[3:5]) == pytest.approx(case[5], abs=5e-6)


@pytest.mark.parametrize("case", outside.ONE_RUN_CURVE)
def test_one_run_gaussian_reading(case):
    assert Guesses(*case[:3]).gaussian_epsilon(*case[3:5]) == pytest.approx(case[5], abs=5e-6)


@pytest.mark.parametrize(
    ("case", "replace"),
    [(case, False) for case in outside.GAUSSIAN + outside.POISSON] + [(case, True) for case in outside.REPLACE],
)
def test_accountant(case, replace):
    assert GaussianReleases(*case[:3], replace).epsilon(case[3]) == pytest.approx(case[4], abs=1e-3)


@pytest.mark.parametrize(("rank", "hits", "expected"), [(2, 14, 0.3133), (2, 1000, 4.836), (128, 190, 0.1106)])
def test_one_rank_test(rank, hits, expected):
    test = RankTests(*np.array([[rank], [1000], [hits], [1000]], float))
    assert test.epsilon(1e-5, 0.05 / 16) == pytest.approx(expected, rel=5e-4)

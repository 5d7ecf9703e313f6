"""The paper's two estimators, which bound both error rates at thresholds."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from fedsemi.stats import Floats

THRESHOLDS = 99


def clopper_pearson(absent: Floats, present: Floats, calibration: Floats, delta: float, level: float) -> float:
    """From sorted scores, at quantiles of pooled calibration scores."""
    shares = np.arange(1, THRESHOLDS + 1) / (THRESHOLDS + 1)
    false_alarms, misses = _errors(absent, present, np.quantile(calibration, shares, method="lower"))
    return clopper_pearson_at(false_alarms, len(absent), misses, len(present), delta, level / THRESHOLDS)


def clopper_pearson_at(
    false_alarms: ArrayLike, absent: int, misses: ArrayLike, present: int, delta: float, level: float
) -> float:
    """From error counts, with `level` spent on each threshold."""
    fpr, fnr = _upper_limit(false_alarms, absent, level / 2), _upper_limit(misses, present, level / 2)
    return _best_ratio(fpr, fnr, delta)


def dkw(absent: Floats, present: Floats, delta: float, level: float) -> float:
    """From sorted scores, at every threshold at once."""
    # A threshold between two absent scores misses more than the lower of them, at the same false alarms.
    false_alarms, misses = _errors(absent, present, absent)
    return dkw_at(false_alarms, len(absent), misses, len(present), delta, level)


def dkw_at(false_alarms: ArrayLike, absent: int, misses: ArrayLike, present: int, delta: float, level: float) -> float:
    fpr, fnr = (
        np.asarray(errors) / size + math.sqrt(math.log(2 / level) / (2 * size))
        for errors, size in ((false_alarms, absent), (misses, present))
    )
    return _best_ratio(fpr, fnr, delta)


def _errors(absent: Floats, present: Floats, thresholds: Floats) -> tuple[ArrayLike, ArrayLike]:
    """Errors of guessing "present" above each threshold."""
    false_alarms = len(absent) - np.searchsorted(absent, thresholds, "right")
    return false_alarms, np.searchsorted(present, thresholds, "right")


def _upper_limit(errors: ArrayLike, trials: int, level: float) -> Floats:
    counts = np.asarray(errors)
    return np.where(counts < trials, special.betainccinv(counts + 1, np.maximum(trials - counts, 1), level), 1.0)


def _best_ratio(fpr: Floats, fnr: Floats, delta: float) -> float:
    ratios = np.maximum((1 - delta - fpr) / fnr, (1 - delta - fnr) / fpr)
    return math.log(max(float(ratios.max()), 1.0))

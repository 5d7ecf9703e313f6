"""Two-sided confidence intervals for the ROC figures of sorted scores from independent trials."""

import math

import numpy as np
from scipy import special

from fedsemi.stats import Floats
from fedsemi.stats.roc import REPORTED_FPRS, auc

Interval = tuple[float, float]


def auc_interval(absent: Floats, present: Floats, level: float) -> Interval:
    """Approximate: the binomial limits for as many comparisons as would have DeLong's variance.

    Sides that never overlap have no variance to go by. They count as one comparison for each trial, which is exact.
    """
    area = auc(absent, present)
    variance = sum(
        (np.searchsorted(other, own, "left") + np.searchsorted(other, own, "right")).var(ddof=1)
        / (4 * len(other) ** 2 * len(own))
        for own, other in ((absent, present), (present, absent))
    )
    comparisons = area * (1 - area) / variance if variance else min(len(absent), len(present))
    return _lower(area * comparisons, comparisons, level / 2), 1 - _lower(
        (1 - area) * comparisons, comparisons, level / 2
    )


def tpr_intervals(absent: Floats, present: Floats, level: float) -> dict[str, Interval | None]:
    """None where `tpr_at_fpr` is."""
    return {
        str(fpr): tpr_interval(absent, present, fpr, level) if fpr * len(absent) >= 1 else None for fpr in REPORTED_FPRS
    }


def tpr_interval(absent: Floats, present: Floats, fpr: float, level: float) -> Interval:
    """With no assumption: two absent scores enclose the threshold, and the counts above them get binomial limits."""
    count, part = len(present), level / 4
    # The k-th largest absent score is above the threshold unless fewer than k are.
    at_most = special.bdtr(np.arange(min(len(absent), _reach(fpr * len(absent))) + 1), len(absent), fpr)
    fewest, most = int(np.searchsorted(at_most, part, "right")), int(np.searchsorted(at_most, 1 - part)) + 1
    surely = count - np.searchsorted(present, absent[-fewest], "right") if fewest else 0
    missed = np.searchsorted(present, absent[-most], "left") if most <= len(absent) else 0
    return _lower(float(surely), count, part), 1 - _lower(float(missed), count, part)


def _reach(mean: float) -> int:
    """A binomial count never gets this far above its mean."""
    return int(mean + 10 * math.sqrt(mean)) + 50


def _lower(hits: float, draws: float, level: float) -> float:
    """Clopper and Pearson's."""
    return float(special.betaincinv(hits, draws - hits + 1, level)) if hits > 0 else 0.0

"""Two-sided confidence intervals for the ROC figures of sorted scores from independent trials."""

import math
from bisect import bisect_left, bisect_right

import numpy as np
from scipy import special

from fedsemi.stats import Floats
from fedsemi.stats.roc import REPORTED_FPRS, auc

Interval = tuple[float, float]


def auc_interval(absent: Floats, present: Floats, level: float) -> Interval:
    """Approximate: the binomial limits for as many comparisons as would have DeLong's variance.

    That variance misses outcomes too rare to have been met, such as a skipped round, so each limit also leaves room
    for as large a share of them as could have gone unseen.
    """
    area = auc(absent, present)
    variance = sum(
        (np.searchsorted(other, own, "left") + np.searchsorted(other, own, "right")).var(ddof=1)
        / (4 * len(other) ** 2 * len(own))
        for own, other in ((absent, present), (present, absent))
    )
    trials = min(len(absent), len(present))
    comparisons = area * (1 - area) / variance if variance else trials

    def lower(share: float) -> float:
        return min(_lower(share * comparisons, comparisons, level / 2), share * _lower(trials, trials, level / 2))

    return lower(area), 1 - lower(1 - area)


def tpr_intervals(absent: Floats, present: Floats, level: float) -> dict[str, Interval | None]:
    """None where `tpr_at_fpr` is."""
    return {
        str(fpr): tpr_interval(absent, present, fpr, level) if fpr * len(absent) >= 1 else None for fpr in REPORTED_FPRS
    }


def tpr_interval(absent: Floats, present: Floats, fpr: float, level: float) -> Interval:
    """With no assumption: two absent scores enclose the threshold, and the counts above them get binomial limits."""
    count, part = len(present), level / 4
    # The k-th largest absent score is above the threshold unless fewer than k are.
    counts, at_most = range(len(absent) + 1), lambda above: special.bdtr(above, len(absent), fpr)
    fewest, most = bisect_right(counts, part, key=at_most), bisect_left(counts, 1 - part, key=at_most) + 1
    surely = count - np.searchsorted(present, absent[-fewest], "right") if fewest else 0
    missed = np.searchsorted(present, absent[-most], "left") if most <= len(absent) else 0
    return _lower(float(surely), count, part), 1 - _lower(float(missed), count, part)


def mean_interval(values: Floats, level: float) -> Interval:
    """Student's, for two or more independent values."""
    half = special.stdtrit(len(values) - 1, 1 - level / 2) * values.std(ddof=1) / math.sqrt(len(values))
    return float(values.mean() - half), float(values.mean() + half)


def _lower(hits: float, draws: float, level: float) -> float:
    """Clopper and Pearson's."""
    return float(special.betaincinv(hits, draws - hits + 1, level)) if hits > 0 else 0.0

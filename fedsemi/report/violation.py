"""Where, and by how much, an attack passes the claimed curve. It describes a refutation and decides none."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from fedsemi.results.result import Result, Row
from fedsemi.stats import Floats
from fedsemi.stats.roc import roc

# An observed rate is read only past this many false positives, and ranked as if it were so many deviations lower.
_FEWEST_FALSE_POSITIVES, _DEVIATIONS = 10, 3
# A curve is Gaussian if its shift, read at these rates, varies by no more than this share.
_PROBED_FPRS, _SAME_SHIFT = (1e-8, 1e-5, 1e-2), 1e-3
_QUANTILE = NormalDist().inv_cdf


@dataclass(frozen=True)
class Violation:
    row: Row
    fpr: float
    tpr: float
    """Certified for an aimed row, and as observed for any other."""
    allowed: float
    noise_share: float | None
    """Where the claimed curve is Gaussian: the share of its noise that would allow this much."""

    @property
    def times(self) -> float:
        return self.tpr / self.allowed


def curve_violation(result: Result) -> Violation | None:
    """The clearest in any row. It is read at the rates at which the claim is stored, so nothing is interpolated."""
    if not (claimed := result.claimed_curve()):
        return None
    fprs, allowed = (side[(claimed[0] > 0) & (claimed[1] < 1)] for side in claimed)
    found, gaussian = [], _is_gaussian(fprs, allowed)
    for row, tprs, doubt in _curves(result, fprs, allowed):
        if (above := np.flatnonzero(tprs > allowed)).size:
            clearness = ((tprs - doubt) / allowed)[above]
            fpr, tpr, limit = (float(side[above[clearness.argmax()]]) for side in (fprs, tprs, allowed))
            share = _shift(fpr, limit) / _shift(fpr, tpr) if gaussian and tpr < 1 else None
            found.append((clearness.max(), Violation(row, fpr, tpr, limit, share)))
    return max(found, key=lambda each: each[0])[1] if found else None


def _curves(result: Result, fprs: Floats, allowed: Floats) -> Iterator[tuple[Row, Floats, Floats | float]]:
    """Each row's true-positive rates, with how much of them may be chance."""
    for row in result.rows:
        if certified := result.certified_curve(row):
            yield row, np.interp(fprs, *certified), 0.0
        elif row.auc is not None:
            absent, present = map(np.sort, result.scores(row))
            readable, tprs = fprs * len(absent) >= _FEWEST_FALSE_POSITIVES, np.zeros_like(fprs)
            tprs[readable] = roc(absent, present, fprs[readable])
            # The threshold's own error counts by the claim's slope, which is at most allowed / fprs.
            variance = tprs * (1 - tprs) / len(present) + allowed**2 * (1 - fprs) / (fprs * len(absent))
            yield row, tprs, _DEVIATIONS * np.sqrt(variance)


def _is_gaussian(fprs: Floats, allowed: Floats) -> bool:
    places = np.searchsorted(fprs, _PROBED_FPRS)
    if places[-1] == len(fprs):
        return False
    shifts = [_shift(fprs[at], allowed[at]) for at in places]
    return max(shifts) - min(shifts) < _SAME_SHIFT * min(shifts)


def _shift(fpr: float, tpr: float) -> float:
    return _QUANTILE(tpr) - _QUANTILE(fpr)

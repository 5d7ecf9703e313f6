"""Where, and by how much, an attack passes the claimed curve. It describes a refutation and decides none."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from fedsemi.results.result import Result, Row
from fedsemi.stats import Floats
from fedsemi.stats.roc import roc

# An observed rate is read only past so many false positives. It must pass the claim by the first number of standard
# errors, and is ranked as if it were lower by the second, so that chance at a low rate does not win.
_FEWEST_FALSE_POSITIVES, _SHOWN_ERRORS, _RANKED_ERRORS = 10, 2, 3
# A curve is Gaussian if its shift, read at these rates, varies by no more than this share.
_PROBED_FPRS, _SAME_SHIFT = (1e-8, 1e-5, 1e-2), 1e-2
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
    """The clearest in any row, within the rates for which the claim is stored."""
    if not (claimed := result.claimed_curve()):
        return None
    found, gaussian = [], _is_gaussian(claimed)
    for row, fprs, tprs, error in _curves(result, claimed):
        allowed = allowed_at(fprs, claimed)
        if (above := np.flatnonzero(tprs - _SHOWN_ERRORS * error > allowed)).size:
            clearness = ((tprs - _RANKED_ERRORS * error) / allowed)[above]
            fpr, tpr, limit = (float(side[above[clearness.argmax()]]) for side in (fprs, tprs, allowed))
            share = _shift(fpr, limit) / _shift(fpr, tpr) if gaussian and tpr < 1 else None
            found.append((clearness.max(), Violation(row, fpr, tpr, limit, share)))
    return max(found, key=lambda each: each[0])[1] if found else None


def allowed_at(fprs: Floats, claimed: tuple[Floats, Floats]) -> Floats:
    """On log axes, the claim is all but straight between its stored points."""
    rates, powers = (np.log(side[claimed[0] > 0]) for side in claimed)
    return np.exp(np.interp(np.log(fprs), rates, powers))


def with_corners(fprs: Floats, certified: tuple[Floats, Floats]) -> Floats:
    """A certified curve comes nearest to a claim at its corners."""
    return np.union1d(fprs, certified[0][certified[0] >= fprs[0]])


def _curves(result: Result, claimed: tuple[Floats, Floats]) -> Iterator[tuple[Row, Floats, Floats, Floats | float]]:
    """Each row's false-positive rates, its true-positive rates, and their standard error where they are observed."""
    stored = claimed[0][(claimed[0] > 0) & (claimed[0] < 1)]
    for row in result.rows:
        if certified := result.certified_curve(row):
            fprs = with_corners(stored, certified)
            yield row, fprs, np.interp(fprs, *certified), 0.0
        elif row.auc is not None:
            absent, present = map(np.sort, result.scores(row))
            fprs = stored[stored * len(absent) >= _FEWEST_FALSE_POSITIVES]
            tprs, allowed = roc(absent, present, fprs), allowed_at(fprs, claimed)
            # The threshold's own error counts by the claim's slope, which is at most allowed / fprs.
            variance = tprs * (1 - tprs) / len(present) + allowed**2 * (1 - fprs) / (fprs * len(absent))
            yield row, fprs, tprs, np.sqrt(variance)


def _is_gaussian(claimed: tuple[Floats, Floats]) -> bool:
    allowed = allowed_at(np.array(_PROBED_FPRS), claimed)
    if allowed.max() >= 1:
        return False
    shifts = list(map(_shift, _PROBED_FPRS, allowed))
    return max(shifts) - min(shifts) < _SAME_SHIFT * min(shifts)


def _shift(fpr: float, tpr: float) -> float:
    return _QUANTILE(tpr) - _QUANTILE(fpr)

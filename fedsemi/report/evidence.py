"""What a run's page shows beyond `result.json`, reduced to a size that does not depend on the number of trials."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedsemi.report.questions import this_canary
from fedsemi.results.result import Result
from fedsemi.stats import Floats
from fedsemi.stats.intervals import tpr_interval
from fedsemi.stats.roc import roc

_ROC_POINTS, _MOST_BINS, _FEWEST_BINS = 120, 60, 10
_BAND_EVERY = 3
# The share of each tail that goes to the outermost bin, so that outliers cannot squash the rest.
_TAIL = 0.001


@dataclass(frozen=True)
class Histogram:
    edges: Floats
    """Of (score − offset) / scale: scores can be too large, or too close together, for an axis."""
    offset: float
    scale: float
    shares: list[Floats]
    """Of the absent and of the present scores."""


@dataclass(frozen=True)
class Evidence:
    """About the insertion that has this canary's strongest row."""

    rocs: dict[str, tuple[Floats, Floats]]
    histogram: Histogram | None
    claimed_curve: tuple[Floats, Floats] | None
    canary: NDArray[np.float32] | None
    band: Floats | None = None
    """For the strongest row's ROC, three rows: false-positive rates, and the ends of the interval at each."""


def read_evidence(result: Result) -> Evidence:
    rocs, histogram, band, question = {}, None, None, this_canary(result)
    if not question:
        return Evidence({}, None, result.claimed_curve(), None)
    best = question.best
    # A row has no AUC where every coin of a one-run game fell the same way.
    for row in (row for row in question.rows if row.round == best.round and row.auc is not None):
        absent, present = map(np.sort, result.scores(row))
        fprs = np.geomspace(1 / max(len(absent), 2), 1, _ROC_POINTS)
        rocs[row.attack] = fprs, roc(absent, present, fprs)
        if row is best:
            histogram = histogram_of(absent, present)
        if row is best and row.auc_interval:
            level = 1 - result.confidence
            band = np.array([(fpr, *tpr_interval(absent, present, fpr, level)) for fpr in fprs[:-1:_BAND_EVERY]]).T
    # Every canary that can be pictured is real rows, or was crafted from them.
    canary = result.canary_images(best.round) if result.show_data else None
    return Evidence(rocs, histogram, result.claimed_curve(), canary, band)


def histogram_of(absent: Floats, present: Floats) -> Histogram:
    """From sorted scores. The outermost bins hold everything beyond them, infinities too."""
    sides = (absent, present)
    finite = [side[np.searchsorted(side, -np.inf, "right") : np.searchsorted(side, np.inf)] for side in sides]
    ends = [
        float(side[at]) for side in finite if len(side) for at in (int(_TAIL * len(side)), -1 - int(_TAIL * len(side)))
    ]
    low, high = min(ends, default=0.0), max(ends, default=0.0)
    offset = low if high - low < 1e-3 * abs(low) else 0.0
    reach = max(abs(low - offset), abs(high - offset))
    scale = 1.0 if reach == 0 or 1e-2 <= reach < 1e4 else 10.0 ** max(math.floor(math.log10(reach)), -307)
    bins = min(max(math.isqrt(len(absent)), _FEWEST_BINS), _MOST_BINS)
    edges = np.linspace((low - offset) / scale, (high - offset) / scale, bins + 1) if reach else np.linspace(-1, 1, 12)
    # Where all finite scores tie, they belong in the middle bin, however large they are.
    inner = edges[1:-1] * scale + offset if reach else np.repeat([low, math.nextafter(low, math.inf)], 5)
    shares = [np.diff(np.searchsorted(side, inner), prepend=0, append=len(side)) / len(side) for side in sides]
    return Histogram(edges, offset, scale, shares)

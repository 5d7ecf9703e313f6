"""From an aimed audit's pairs to a lower bound on the step's ROC curve. docs/claims.md has the proof."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from fedsemi.core.claims import Curve
from fedsemi.stats import Floats
from fedsemi.stats.cosine import null_score
from fedsemi.stats.strata import Strata

Counts = NDArray[np.intp]

# A smaller false-positive rate is rounded up to this, so none underflows. It caps one step's ε near 690.
_LEAST_FPR = 1e-300
# Far above the rounding error of any rate here, and far below any statistical error.
_ROUNDING = 1e-9
# How the level is divided among the three bounds.
_CUTOFF_SHARE, _SHIFT_SHARE, _STRATUM_SHARE = 0.6, 0.3, 0.1
# Cutoffs closer than this many pairs cost more of the level than they add to the curve.
_PAIRS_PER_CUTOFF, _MOST_CUTOFFS = 100, 6
# The shift's bound holds at every cutoff at once, so it is read at many in each stratum.
_SHIFT_CUTOFFS = 12
# With more ranks in a stratum, neighbours would say the same.
_STRATUM_RANKS = 40
# An absent score that was measured in float32 may stray this far from the one drawn.
_STRAY = 1e-3
_LEAST_P_VALUE = 1e-30
_BISECTIONS = 12


@dataclass(frozen=True, eq=False)
class CertifiedCurve:
    """The corners, from (0, 0) to (1, 1), of a concave polygon that the best test's ROC curve is nowhere below."""

    fpr: Floats
    tpr: Floats

    @classmethod
    def through(cls, fpr: Floats, tpr: Floats) -> "CertifiedCurve":
        """The concave hull of tests with at most these FPRs and at least these TPRs: a coin can choose between two."""
        fpr, tpr = np.maximum(fpr, _LEAST_FPR), np.minimum(tpr, 1 - _ROUNDING)
        useful = tpr > fpr
        order = np.lexsort((-tpr[useful], fpr[useful]))
        fpr, tpr = fpr[useful][order], tpr[useful][order]
        rises = np.diff(np.maximum.accumulate(tpr), prepend=0.0) > 0
        corners = [(0.0, 0.0, math.inf)]  # each with the slope that leads to it
        for x, y in zip([*fpr[rises].tolist(), 1.0], [*tpr[rises].tolist(), 1.0], strict=True):
            while (slope := (y - corners[-1][1]) / (x - corners[-1][0])) >= corners[-1][2] and len(corners) > 1:
                corners.pop()
            corners.append((x, y, slope))
        fpr, tpr, _ = np.array(corners).T
        return cls(fpr, tpr)

    @classmethod
    def minimum(cls, curves: Sequence["CertifiedCurve"]) -> "CertifiedCurve":
        """The pointwise minimum, taken at every curve's corners."""
        if len(curves) == 1:
            return curves[0]
        fpr = np.unique(np.concatenate([curve.fpr for curve in curves]))
        return cls.through(fpr, np.min([curve.power(fpr) for curve in curves], axis=0))

    @property
    def log_fpr(self) -> Floats:
        """At each corner after (0, 0)."""
        return np.log(self.fpr[1:])

    @property
    def log_tpr(self) -> Floats:
        return np.log(self.tpr[1:])

    def power(self, fpr: ArrayLike) -> Floats:
        """The true-positive rate that is certified at these false-positive rates."""
        return np.asarray(np.interp(np.asarray(fpr, dtype=np.float64), self.fpr, self.tpr))

    def epsilon(self, delta: float) -> float:
        """The larger of the two directions."""
        fpr, tpr = self.fpr[1:-1], self.tpr[1:-1]
        ratios = np.concatenate([(tpr - delta) / fpr, (1 - fpr - delta) / (1 - tpr)])
        return math.log(ratios.max(initial=1.0))

    def exceeds(self, claim: Curve) -> bool:
        """A claimed curve is concave, so only a corner can pass it."""
        return bool(np.any(self.tpr[1:-1] > claim.power(self.fpr[1:-1]) * (1 + _ROUNDING)))

    def points(self, count: int = 300) -> tuple[Floats, Floats]:
        """FPRs and TPRs for a plot, evenly spaced in log FPR from the first corner to 1."""
        fpr = np.geomspace(self.fpr[1], 1.0, count)
        return fpr, self.power(fpr)


class Pairs:
    """The scores of pairs number 0, 1, …, all of them and in order. `absent` is what `strata.draw` gave.

    A pair with a score that is not finite counts as one in which the canary was missed at every threshold.
    """

    def __init__(self, strata: Strata, absent: ArrayLike, present: ArrayLike, dimensions: int) -> None:
        self.strata, self.dimensions = strata, dimensions
        self.absent, self.present = np.array(absent, dtype=np.float64), np.array(present, dtype=np.float64)
        if self.absent.ndim != 1 or self.absent.shape != self.present.shape:
            raise ValueError(f"Each pair needs two scores; got shapes {self.absent.shape} and {self.present.shape}.")
        self._top = float(null_score(1.0, dimensions))
        self._edges = np.array(strata.edges)
        self._stratum = strata.of(0, len(self))
        self._counts = np.bincount(self._stratum, minlength=len(strata.shares))

        low, high = -special.ndtri(self._edges[self._stratum]), -special.ndtri(self._edges[self._stratum + 1])
        known = np.isfinite(self.absent)
        if (strays := known & ((self.absent < low - _STRAY) | (self.absent > high + _STRAY))).any():
            raise ValueError(f"Pair {strays.argmax()} is outside its stratum. Was a pair dropped or moved?")
        u = np.where(known, self.absent, np.inf)
        s = np.where(known & np.isfinite(self.present), np.minimum(self.present, self._top), -np.inf)
        self._bounds = [*self._by_cutoff(u, s), *self._by_shift(u, s)]
        self._within = [np.sort(s[self._stratum == which]) for which in range(len(self._counts))]

    def __len__(self) -> int:
        return len(self.absent)

    def curve(self, level: float) -> CertifiedCurve:
        """Wrong anywhere with probability at most `level`."""
        points = [self._by_stratum(level * _STRATUM_SHARE)]
        for bound in self._bounds:
            missed = bound.pairs * _upper_limit(bound.ranks, bound.pairs, level * bound.shares)
            points.append((bound.thresholds, self._left(bound.cutoffs, missed)))
        thresholds, tpr = (np.concatenate([side.ravel() for side in sides]) for sides in zip(*points, strict=True))
        return CertifiedCurve.through(special.ndtr(-np.minimum(thresholds, self._top)), tpr)

    def p_value(self, claim: Curve) -> float:
        """The smallest level at which the curve passes the claim, rounded up by at most 2%; 1 if there is none."""
        if not self.curve(1.0).exceeds(claim):
            return 1.0
        low, high = math.log(_LEAST_P_VALUE), 0.0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (low, middle) if self.curve(math.exp(middle)).exceeds(claim) else (middle, high)
        return math.exp(high)

    def noiseless(self) -> "Pairs":
        """Of a step with no noise."""
        absent = self.strata.draw(0, np.full(len(self), 0.5))
        return Pairs(self.strata, absent, np.full(len(self), self._top), self.dimensions)

    def ceiling(self, delta: float, level: float) -> float:
        return self.noiseless().curve(level).epsilon(delta)

    def _cutoffs(self, which: int, count: int) -> Floats:
        """Tail probabilities that cut a stratum evenly, its outer edge first."""
        return np.linspace(self._edges[which], self._edges[which + 1], count, endpoint=False)

    def _by_cutoff(self, u: Floats, s: Floats) -> list["_Misses"]:
        """Among the pairs whose absent tail is within a cutoff, few have a present score below the j-th smallest."""
        each = np.clip(self._counts // _PAIRS_PER_CUTOFF, 1, _MOST_CUTOFFS) * (self._counts > 0)
        order = np.argsort(s)
        u, s, stratum = u[order], s[order], self._stratum[order]
        rows = []
        for which in np.flatnonzero(each).tolist():
            pairs = int(self._counts[which:].sum())
            ranks, shares = _low_ranks(pairs)
            for cutoff in self._cutoffs(which, int(each[which])):
                inside = (stratum > which) | ((stratum == which) & (u >= -special.ndtri(cutoff)))
                # A rank beyond the pairs inside says nothing more than the last that there is.
                scores = np.append(s[inside], -np.inf)
                thresholds = scores[np.minimum(ranks, len(scores) - 1) - 1]
                rows.append(np.broadcast_arrays(cutoff, thresholds, ranks, pairs, shares * _CUTOFF_SHARE / each.sum()))
        return [_Misses(*map(np.concatenate, zip(*rows, strict=True)))] if rows else []

    def _by_shift(self, u: Floats, s: Floats) -> list["_Misses"]:
        """Among all pairs, few have a shift s − u below the j-th smallest."""
        if not len(self):
            return []
        ranks, shares = _low_ranks(len(self))
        cutoffs = np.concatenate([self._cutoffs(which, _SHIFT_CUTOFFS) for which in range(len(self._counts))])[1:, None]
        thresholds = np.sort(s - u)[ranks - 1] - special.ndtri(cutoffs)
        return [_Misses(cutoffs, thresholds, ranks, np.array(len(self)), shares * _SHIFT_SHARE)]

    def _by_stratum(self, level: float) -> tuple[Floats, Floats]:
        """Each stratum's share of present scores at or above each of a few ranks. It serves where shifts vary much."""
        ranks = [_all_ranks(count) for count in self._counts.tolist()]
        level /= max(sum(map(len, ranks)), 1)
        cuts = [scores[j - 1] for scores, j in zip(self._within, ranks, strict=True)]
        thresholds = np.concatenate(cuts)
        tpr = np.zeros_like(thresholds)
        for mass, count, j, cut in zip(-np.diff(self._edges), self._counts, ranks, cuts, strict=True):
            tpr += mass * np.append(1 - _upper_limit(j, count, level), 0.0)[np.searchsorted(cut, thresholds)]
        return thresholds, tpr

    def _left(self, cutoffs: Floats, missed: Floats) -> Floats:
        """The null probability within each cutoff that is left if `missed` pairs' worth goes where it costs most."""
        filled = np.flatnonzero(self._counts)
        worth = -np.diff(self._edges)[filled] / self._counts[filled]
        filled, worth = filled[np.argsort(-worth)], -np.sort(-worth)
        inner, outer = self._edges[filled + 1], self._edges[filled]
        inside = (np.clip(cutoffs[..., None], inner, outer) - inner) / worth
        return np.clip(np.cumsum(inside, axis=-1) - missed[..., None], 0.0, inside) @ worth


@dataclass(frozen=True)
class _Misses:
    """Of so many `pairs`, fewer than `ranks` had an absent tail within the cutoff and missed the threshold."""

    cutoffs: Floats
    thresholds: Floats
    ranks: Counts
    pairs: Counts
    shares: Floats


def _upper_limit(ranks: Counts, pairs: Counts | np.intp, level: Floats | float) -> Floats:
    """For the mean probability of falling below the j-th smallest of independent values.

    Their laws may differ: from j/n up, the binomial is the worst case (Hoeffding 1956).
    """
    return np.fmin(np.maximum(special.betainccinv(ranks, pairs - ranks + 1, level), ranks / pairs), 1.0)


def _low_ranks(pairs: int) -> tuple[Counts, Floats]:
    """1, 2, 4, …, with shares of the level. Where noise is replayed, the low ones decide."""
    powers = np.arange(max(pairs.bit_length() - 1, 1))
    shares = 1 / (1 + powers)
    return 2**powers, shares / shares.sum()


def _all_ranks(pairs: int) -> Counts:
    """From the first to the last, at even steps in their own deviation."""
    angles = np.linspace(0, math.pi / 2, min(pairs, _STRATUM_RANKS))
    return np.unique(1 + np.rint((pairs - 1) * np.sin(angles) ** 2).astype(np.intp))

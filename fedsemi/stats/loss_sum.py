"""The error rates of the test that adds up the privacy losses of independent steps.

The losses are rounded to a grid, and the law of their sum is computed in both worlds. A rounded sum is still a test,
so rounding can only weaken the bound, and it does so in the second order. Rounding each loss down, as an optimistic
accountant does, costs half a cell for every step; and an untilted FFT's noise is larger than a small δ.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft

from fedsemi.stats import Floats
from fedsemi.stats.certified import CertifiedCurve

# The exponents that Chernoff's bounds are tried at.
_TILTS = np.geomspace(1e-6, 1e3, 64)
# At most this much of the tilted law lies outside the grid, and wraps around onto it.
_OUTSIDE = 1e-12
# Bounds the FFT's error in one cell, for each step composed: some tens of units in the last place.
_NOISE = 1e-14
# Bounds the rounding error of a logarithm of a rate, for each step composed.
_LOG_ROUNDING = 1e-10
# A cell of a sixth of one step's deviation costs a thousandth of ε. The limits bound time and memory.
_CELLS_PER_DEVIATION, _LEAST_CELLS, _MOST_CELLS = 6, 2**12, 2**17
# `repeated` is tight from the bulk down to events about this rare.
_DEEPEST = 1e-10
_REPEATED_POINTS = 600


@dataclass(frozen=True)
class _Step:
    """`count` draws from one of two discrete laws, given as logarithms."""

    absent: Floats
    present: Floats
    count: int

    @classmethod
    def of(cls, curve: CertifiedCurve, count: int) -> "_Step":
        return cls(np.log(np.diff(curve.fpr)), np.log(np.diff(curve.tpr)), count)

    @property
    def loss(self) -> Floats:
        return self.present - self.absent


def summed_epsilon(curves: Sequence[tuple[CertifiedCurve, int]], delta: float) -> float:
    """A lower bound on the ε of these curves, each composed so many times: the larger of the two directions."""
    forward = [_Step.of(curve, count) for curve, count in curves if count]
    best = 0.0
    for steps in (forward, [_Step(step.present, step.absent, step.count) for step in forward]):
        tilt, most = _chernoff(steps, delta)
        if steps and most > best:
            log_fpr, log_tpr = _rates(steps, tilt)
            excess = np.exp(log_tpr) - delta
            best = float(np.max(np.log(excess[excess > 0]) - log_fpr[excess > 0], initial=best))
    return best


def repeated(curve: CertifiedCurve, count: int) -> CertifiedCurve:
    """The curve of `count` such steps together."""
    if count == 1:
        return curve
    steps = [_Step.of(curve, count)]
    rates = np.concatenate([_rates(steps, tilt) for tilt in (0.0, _chernoff(steps, _DEEPEST)[0])], axis=1)
    whole = CertifiedCurve.through(*np.exp(np.minimum(rates, 0.0)))
    kept = slice(1, None, 1 + len(whole.fpr) // _REPEATED_POINTS)
    return CertifiedCurve.through(whole.fpr[kept], whole.tpr[kept])


def _log_sum(logs: Floats) -> Floats:
    """Over the last axis. SciPy's logsumexp takes five times as long on arrays this small."""
    top = logs.max(axis=-1, keepdims=True)
    return np.log(np.exp(logs - top).sum(axis=-1)) + top[..., 0]


def _chernoff(steps: Sequence[_Step], delta: float) -> tuple[float, float]:
    """The tilt that centres the sum near the threshold that decides ε, and the upper bound on ε that it gives."""
    cumulant = sum(step.count * _log_sum(step.present + _TILTS[:, None] * step.loss) for step in steps)
    log_delta = math.log(max(delta, np.finfo(float).tiny))
    epsilons = (cumulant - log_delta - np.log1p(_TILTS)) / _TILTS - np.log1p(1 / _TILTS)
    return float(_TILTS[epsilons.argmin()]), float(epsilons.min())


def _range(steps: Sequence[_Step], values: Sequence[Floats], tilt: float) -> tuple[float, float]:
    """Where the sum of these values lies, but for `_OUTSIDE`, under the tilted law of the present world."""
    ends = []
    for sign in (-1, 1):
        cumulant, extreme = np.zeros_like(_TILTS), 0.0
        for step, value in zip(steps, values, strict=True):
            tilted = step.present + tilt * value
            cumulant += step.count * (_log_sum(tilted + sign * _TILTS[:, None] * value) - _log_sum(tilted))
            extreme += step.count * np.max(sign * value)
        ends.append(sign * min(np.min((cumulant - math.log(_OUTSIDE / 2)) / _TILTS), extreme))
    return ends[0], ends[1]


def _cell(steps: Sequence[_Step], tilt: float) -> float:
    """One width for all steps."""
    low, high = _range(steps, [step.loss for step in steps], tilt)
    variances = [np.cov(step.loss, aweights=np.exp(step.present), ddof=0) for step in steps]
    deviation = math.sqrt(np.average(variances, weights=[step.count for step in steps]))
    width = max(high - low, 1e-3)
    return min(max(deviation / _CELLS_PER_DEVIATION, width / _MOST_CELLS), width / _LEAST_CELLS)


def _rates(steps: Sequence[_Step], tilt: float) -> tuple[Floats, Floats]:
    """Logarithms of an upper bound on the FPR and a lower bound on the TPR, for each threshold on the grid."""
    cell = _cell(steps, tilt)
    # Counting from each step's likeliest loss keeps the exponents small, and changes no test.
    places = [np.rint((s.loss - s.loss[np.argmax(s.present + tilt * s.loss)]) / cell).astype(np.int64) for s in steps]
    low, high = _range(steps, [place * cell for place in places], tilt)
    grid = np.arange(math.floor(low / cell), math.ceil(high / cell) + 1)
    size = fft.next_fast_len(len(grid), real=True)
    total = sum(step.count for step in steps)

    def log_tails(laws: Sequence[Floats], exponent: float, side: int) -> Floats:
        spectrum, log_scale = np.ones(size // 2 + 1, dtype=complex), 0.0
        for step, law, place in zip(steps, laws, places, strict=True):
            tilted = law + exponent * cell * place
            log_mass = float(_log_sum(tilted))
            spectrum *= fft.rfft(np.bincount(place % size, np.exp(tilted - log_mass), size)) ** step.count
            log_scale += step.count * log_mass
        masses = fft.irfft(spectrum, size)[grid % size] + side * (_OUTSIDE + _NOISE * total)
        with np.errstate(divide="ignore"):
            logs = np.log(np.maximum(masses, 0.0)) + log_scale - exponent * cell * grid
        return np.logaddexp.accumulate(logs[::-1]) + side * _LOG_ROUNDING * total

    return log_tails([s.absent for s in steps], tilt + 1, 1), log_tails([s.present for s in steps], tilt, -1)

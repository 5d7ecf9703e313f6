"""The exact law of the cosine between a uniformly random direction and any vector that does not depend on it."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from fedsemi.stats import Floats

# In fewer dimensions a cosine that rounds to 1 is no rare event.
LEAST_DIMENSIONS = 10
# Closer to 1 than this, a float64 cosine is mostly rounding error.
_LARGEST_COSINE = 1 - 1e-12
# Student's tail underflows soon after this; by then t² > 900 and the series below is exact to rounding.
_LEAST_DIRECT_TAIL = 1e-200
_SERIES_TERMS = 8
# Each round of `cosine_at` cuts the error at least thirtyfold.
_MOST_ROUNDS = 12


def null_score(cosine: ArrayLike, k: int) -> Floats:
    """The normal quantile of the cosine's tail in k dimensions: N(0, 1) with the canary absent. NaN stays NaN."""
    if k < LEAST_DIMENSIONS:
        raise ValueError(f"A cosine's score needs at least {LEAST_DIMENSIONS} dimensions; got {k}.")
    signed = np.asarray(cosine, dtype=np.float64)
    size = np.minimum(np.abs(signed), _LARGEST_COSINE).ravel()
    return np.copysign(special.ndtri_exp(_log_tail(size, k)).reshape(signed.shape), signed)


def cosine_at(score: ArrayLike, k: int) -> Floats:
    """The inverse of `null_score`. A score that no cosine reaches gives the nearest that one does."""
    top = null_score(1.0, k)
    wanted = np.clip(np.asarray(score, dtype=np.float64), -top, top)
    # √(−(k − 3/2)·log(1 − cos²)) is within 3% of the score, so correcting it by the miss converges fast.
    guess = wanted
    for _ in range(_MOST_ROUNDS):
        cosine = np.copysign(np.sqrt(-np.expm1(-(guess**2) / (k - 1.5))), guess)
        miss = wanted - null_score(cosine, k)
        if not np.any(np.abs(miss) > 1e-12):
            break
        guess = guess + miss
    return cosine


def _log_tail(cosine: Floats, k: int) -> Floats:
    """log P[cos > cosine] for cosines in [0, 1): cos·√((k − 1)/(1 − cos²)) is Student's t."""
    sine2 = (1 - cosine) * (1 + cosine)
    tail = special.stdtr(k - 1, -cosine * np.sqrt((k - 1) / sine2))
    far = tail < _LEAST_DIRECT_TAIL
    log_tail = np.log(np.where(far, 1.0, tail))

    # The tail is sin^2a / (2a·B(a, ½)·cos) · ₂F₁(½, 1; a + 1; −cot²). The series alternates around its value,
    # and stopping on a positive term errs towards a larger tail.
    a, cos = (k - 1) / 2, cosine[far]
    series = np.ones_like(cos)
    for n in reversed(range(_SERIES_TERMS)):
        series = 1 - series * (n + 0.5) / (a + 1 + n) * sine2[far] / cos**2
    log_sine2 = np.where(cos < 0.5, np.log1p(-(cos**2)), np.log(sine2[far]))
    log_tail[far] = a * log_sine2 + np.log(series / cos * special.poch(a, 0.5) / (2 * a * math.sqrt(math.pi)))
    return log_tail

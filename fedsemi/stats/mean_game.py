"""Exact errors of the likelihood-ratio test on a Gaussian mean (arXiv:2602.16596)."""

import math

from scipy import special


def exact_errors(dimension: int, batch: int, mahalanobis: float, threshold: float) -> tuple[float, float]:
    """False-alarm and miss rates of "log LR > threshold". For the final release alone, `batch` is n·T."""
    c = batch / (batch - 1)
    edge = max((batch - 1) * (mahalanobis + dimension * math.log(c) - 2 * threshold), 0.0)
    false_alarms = special.chndtr(edge, dimension, batch * mahalanobis)
    return float(false_alarms), float(1 - special.chndtr(c * edge, dimension, (batch - 1) * mahalanobis))

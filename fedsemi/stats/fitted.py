"""A score fitted on calibration trials: the log ratio of two Gaussians on a few features."""

from collections.abc import Callable

import numpy as np

from fedsemi.stats import Floats
from fedsemi.stats.roc import auc

Score = Callable[[Floats], Floats]
_FOLDS = 5
_RIDGE = 1e-9


def fit_score(absent: Floats, present: Floats) -> Score:
    """From trials × features of each world.

    One feature gets a variance for each world, as in LiRA. More get that, or one covariance for both if that
    does as well on held-out calibration trials: it has far fewer parameters to get wrong.
    """
    if absent.shape[1] == 1:
        return _gaussians(absent, present, pooled=False)
    pooled = _held_out_auc(absent, present, True) >= _held_out_auc(absent, present, False)
    return _gaussians(absent, present, pooled)


def _gaussians(absent: Floats, present: Floats, pooled: bool) -> Score:
    both = np.concatenate([absent, present])
    centre, scale = both.mean(0), np.where(np.ptp(both, axis=0) > 0, both.std(0), 1.0)
    worlds = [(world - centre) / scale for world in (absent, present)]
    covariances = [np.atleast_2d(np.cov(world.T)) + _RIDGE * np.eye(len(centre)) for world in worlds]
    if pooled:
        covariances = [(covariances[0] + covariances[1]) / 2] * 2
    means = [world.mean(0) for world in worlds]
    whiteners = [np.linalg.inv(np.linalg.cholesky(covariance)) for covariance in covariances]

    def score(features: Floats) -> Floats:
        scaled = (features - centre) / scale
        without, with_ = (
            np.log(np.diag(whitener)).sum() - np.square((scaled - mean) @ whitener.T).sum(1) / 2
            for mean, whitener in zip(means, whiteners, strict=True)
        )
        return np.asarray(with_ - without)

    return score


def _held_out_auc(absent: Floats, present: Floats, pooled: bool) -> float:
    folds = np.arange(len(absent)) % _FOLDS
    fits = [_gaussians(absent[folds != fold], present[folds != fold], pooled) for fold in range(_FOLDS)]
    return auc(
        *(
            np.sort(np.concatenate([fit(world[folds == fold]) for fold, fit in enumerate(fits)]))
            for world in (absent, present)
        )
    )

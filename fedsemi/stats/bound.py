"""From two sets of scores to a lower bound on ε."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike

from fedsemi.core.claims import Curve
from fedsemi.core.errors import InputError
from fedsemi.core.settings import Estimator
from fedsemi.stats import Floats, thresholds
from fedsemi.stats.rank import RankTests
from fedsemi.stats.roc import auc, tpr_at_fpr

LEAST_SCORES = 4


@dataclass(frozen=True)
class Bound:
    """A lower bound on ε, with what is needed to read it."""

    epsilon: float
    """Holds at the stated confidence, with no assumption on the mechanism."""
    epsilon_gaussian: float
    """A lower bound only if the mechanism's trade-off curve is Gaussian."""
    epsilon_ceiling: float
    """What a perfect attack could certify with this many scores."""
    auc: float
    tpr_at_fpr: dict[str, float | None]
    delta: float
    confidence: float
    estimator: str
    absent: int
    present: int


class TrialScores:
    """Scores of independent trials in the two worlds. A higher score means "present"."""

    def __init__(
        self,
        absent: Floats,
        present: Floats,
        estimator: Estimator = "rank",
        calibration: Floats | None = None,
        seed: int = 0,
    ) -> None:
        self.absent, self.present = np.sort(absent), np.sort(present)
        self.estimator = estimator
        self._calibration = calibration
        self._seed = seed

    @property
    def trials(self) -> int:
        return len(self.present)

    def noiseless(self) -> "TrialScores":
        return TrialScores(np.zeros_like(self.absent), np.ones_like(self.present))

    def epsilon(self, delta: float, level: float) -> float:
        if self.estimator == "rank":
            return self._tests.epsilon(delta, level)
        if self.estimator == "dkw":
            return thresholds.dkw(self.absent, self.present, delta, level)
        assert self._calibration is not None
        return thresholds.clopper_pearson(self.absent, self.present, self._calibration, delta, level)

    def gaussian_epsilon(self, delta: float, level: float) -> float:
        return self._tests.gaussian_epsilon(delta, level)

    def ceiling(self, delta: float, level: float) -> float:
        return _ceiling(self.estimator, len(self.absent), len(self.present), delta, level)

    def p_value(self, curve: Curve) -> float:
        """Always by `rank`, whichever estimator gives the bound."""
        return self._tests.p_value(curve)

    @cached_property
    def _tests(self) -> RankTests:
        return RankTests.of(self.absent, self.present, np.random.default_rng(self._seed))


def epsilon_lower_bound(
    absent: ArrayLike,
    present: ArrayLike,
    *,
    delta: float,
    confidence: float = 0.95,
    estimator: Estimator = "rank",
    seed: int = 0,
) -> Bound:
    """Bound ε from the scores of independent trials without and with the canary.

    A higher score means "present". `clopper-pearson` sets a random fifth of each side aside to choose its
    thresholds. `seed` decides that split, and how ties are broken.
    """
    if estimator not in get_args(Estimator):
        raise InputError(f"estimator should be one of {', '.join(get_args(Estimator))}; got {estimator!r}.")
    if not 0 <= delta < 1:
        raise InputError(f"delta should be at least 0 and below 1; got {delta}.")
    if not 0.5 <= confidence < 1:
        raise InputError(f"confidence should be at least 0.5 and below 1, like 0.95; got {confidence}.")
    sides = [_checked("absent", absent), _checked("present", present)]
    calibration = None
    if estimator == "clopper-pearson":
        rng = np.random.default_rng([seed, 1])
        cuts = [np.split(rng.permutation(side), [max(len(side) // 5, 1)]) for side in sides]
        calibration = np.concatenate([aside for aside, _ in cuts])
        sides = [_checked("counted", counted) for _, counted in cuts]
    scores = TrialScores(sides[0], sides[1], estimator, calibration, seed)
    level = 1 - confidence
    return Bound(
        epsilon=scores.epsilon(delta, level),
        epsilon_gaussian=scores.gaussian_epsilon(delta, level),
        epsilon_ceiling=scores.ceiling(delta, level),
        auc=auc(scores.absent, scores.present),
        tpr_at_fpr=tpr_at_fpr(scores.absent, scores.present),
        delta=delta,
        confidence=confidence,
        estimator=estimator,
        absent=len(scores.absent),
        present=len(scores.present),
    )


def _checked(side: str, values: ArrayLike) -> Floats:
    try:
        scores = np.atleast_1d(np.asarray(values, dtype=np.float64).squeeze())
    except (TypeError, ValueError) as error:
        raise InputError(f"The {side} scores should be numbers: {error}") from None
    if scores.ndim != 1:
        raise InputError(f"The {side} scores should be one score per trial; got the shape {scores.shape}.")
    if len(scores) < LEAST_SCORES:
        raise InputError(f"A bound needs at least {LEAST_SCORES} {side} scores; got {len(scores)}.")
    if (missing := np.isnan(scores)).any():
        raise InputError(
            f"{missing.sum()} of the {side} scores are NaN, the first at index {missing.argmax()}. "
            "Dropping them could bias the bound, so give each a value; ±inf is fine."
        )
    return scores


@lru_cache(maxsize=64)
def _ceiling(estimator: Estimator, absent: int, present: int, delta: float, level: float) -> float:
    if estimator == "rank":
        return RankTests.perfect(absent, present).epsilon(delta, level)
    if estimator == "dkw":
        return thresholds.dkw_at(0, absent, 0, present, delta, level)
    return thresholds.clopper_pearson_at(0, absent, 0, present, delta, level / thresholds.THRESHOLDS)

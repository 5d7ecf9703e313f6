"""From saved trials to rows, the headline and the verdict."""

from dataclasses import dataclass

import numpy as np

from fedsemi.audit.observer import HIT_SUFFIX
from fedsemi.core.errors import AuditError
from fedsemi.simulator.evaluation import DIVERGED_FACTOR, Quality
from fedsemi.results.result import Row
from fedsemi.runner.blocks import SIDES, Arrays
from fedsemi.scenario.schema import Scenario
from fedsemi.core.seeds import numpy_rng
from fedsemi.stats import Floats
from fedsemi.stats.accounting import Guarantee
from fedsemi.stats.bound import TrialScores
from fedsemi.stats.curves import Gaussian
from fedsemi.stats.fitted import fit_score
from fedsemi.stats.one_run import CanaryScores
from fedsemi.stats.roc import auc, tpr_at_fpr


@dataclass(frozen=True)
class Reading:
    row: Row
    corrected_epsilon: float
    corrected_gaussian: float
    p_value: float | None
    """Corrected for every row and look."""


@dataclass(frozen=True)
class Analyst:
    scenario: Scenario
    guarantee: Guarantee | None
    rows: int
    """All that are planned, whether or not the audit stops early."""
    look_share: float

    def trial_scores(
        self, name: str, round_: int | None, counted: Arrays, calibration: Arrays
    ) -> tuple[TrialScores, Arrays]:
        """An attack's scores, for the statistics and, in the order of their trials, for storing."""
        sides, aside = (
            [trials[f"{name}.{side}"].astype(np.float64) for side in SIDES if trials]
            for trials in (counted, calibration)
        )
        if sides[0].ndim > 1:
            score = fit_score(*aside)
            sides, aside = [score(side) for side in sides], [score(side) for side in aside]
        pooled: Floats | None = np.concatenate(aside) if aside else None
        scores = TrialScores(sides[0], sides[1], self.scenario.audit.estimator, pooled, self.tie_seed(name, round_))
        return scores, {f"{name}.{side}": values for side, values in zip(SIDES, sides, strict=True)}

    def tie_seed(self, name: str, round_: int | None) -> int:
        return int(numpy_rng(self.scenario.seed, "ties", name, str(round_)).integers(2**62))

    def p_value(self, scores: TrialScores | CanaryScores) -> float | None:
        if self.guarantee is None:
            return None
        return min(scores.p_value(self.guarantee.curve) * self.rows / self.look_share, 1.0)

    def read(
        self,
        scores: TrialScores | CanaryScores,
        name: str,
        round_: int | None,
        accuracy: float | None,
        distance: float | None,
        counted: Arrays,
    ) -> Reading:
        delta, level = self.scenario.privacy.delta, (1 - self.scenario.audit.confidence) * self.look_share
        both = len(scores.absent) and len(scores.present)
        hits = counted.get(f"{name}{HIT_SUFFIX}.present")
        row = Row(
            round=round_,
            attack=name,
            trials=scores.trials,
            epsilon_lower=scores.epsilon(delta, level),
            epsilon_gaussian=scores.gaussian_epsilon(delta, level),
            epsilon_ceiling=scores.ceiling(delta, level),
            auc=auc(scores.absent, scores.present) if both else None,
            tpr_at_fpr=tpr_at_fpr(scores.absent, scores.present) if both else {},
            accuracy=accuracy,
            epsilon_predicted=None if distance is None else predicted_epsilon(distance, delta),
            tau_hit_rate=None if hits is None else float(np.count_nonzero(hits) / len(hits)),
        )
        if self.rows == 1:
            return Reading(row, row.epsilon_lower, row.epsilon_gaussian, self.p_value(scores))
        strict = level / self.rows
        return Reading(row, scores.epsilon(delta, strict), scores.gaussian_epsilon(delta, strict), self.p_value(scores))


def predicted_epsilon(distance: float, delta: float) -> float:
    return Gaussian(max(distance, 0.0) ** 0.5).epsilon(delta)


def refuse_if_blind(stored: Arrays, where: str) -> None:
    """Equal scores in every trial of every attack would read as a bound of 0, though nothing was measured."""
    attacks = {name.rpartition(".")[0] for name in stored}
    if all(np.ptp(np.concatenate([stored[f"{name}.{side}"] for side in SIDES])) == 0 for name in attacks):
        raise AuditError(
            f"Every trial of {where} gave the same score, with and without the canary, so nothing was measured. "
            "Either training diverged or stalled and the canary's update is zero, or the model's steps are lost "
            "in rounding. Check the learning rates, or try another canary.kind."
        )


def refuse_if_blown_up(first: Quality, last: Quality, noised: bool) -> None:
    """For a bound of 0. Heavy noise alone makes the loss large, and then 0 is a true finding."""
    if last.has_diverged_from(first, 1e4 if noised else DIVERGED_FACTOR):
        raise AuditError(
            f"Training diverged: the test loss rose from {first.loss:.3g} to {last.loss:.3g}, and the attack found "
            "nothing in such models, so there is no bound to report. Lower the learning rates."
        )

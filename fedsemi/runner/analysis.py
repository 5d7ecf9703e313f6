"""From evidence to rows, the headline and the verdict. Every correction for looking more than once is made here."""

from dataclasses import dataclass, replace
from typing import Any

from fedsemi.core.claims import Curve
from fedsemi.core.errors import AuditError
from fedsemi.core.method import Evidence
from fedsemi.core.records import Claim
from fedsemi.core.subject import DIVERGED_FACTOR, NOISY_DIVERGED_FACTOR, Quality
from fedsemi.results.result import Row
from fedsemi.stats.looks import verdict_of


@dataclass(frozen=True)
class Reading:
    row: Row
    corrected_epsilon: float
    corrected_gaussian: float | None
    p_value: float | None
    """Corrected for every row and look, and for a test of the whole run beside them."""


@dataclass(frozen=True)
class Analyst:
    curve: Curve | None
    claim: Claim
    confidence: float
    rows: int
    """All that are planned, whether or not the audit stops early."""
    tests_run: bool
    """Whether the whole run's ε is tested beside the rows. The two then share the verdict's error rate."""
    look_share: float
    """Of every error rate, for this look at the run folder."""

    def is_row(self, evidence: Evidence) -> bool:
        return not evidence.bounds_run or self.claim.covers == "run"

    def level(self, evidence: Evidence) -> float:
        """Of its own bound."""
        return (1 - self.confidence) * self.look_share / evidence.looks

    def p_value(self, evidence: Evidence) -> float | None:
        if self.curve is None:
            return None
        tests = (1 + self.tests_run) * (self.rows if self.is_row(evidence) else 1)
        return min(evidence.statistics.p_value(self.curve) * tests * evidence.looks / self.look_share, 1.0)

    def could_refute(self, evidence: Evidence) -> bool:
        """A system with no noise."""
        return verdict_of(self.p_value(replace(evidence, statistics=evidence.statistics.noiseless()))) == "refuted"

    def read(self, evidence: Evidence, quality: Quality | None) -> Reading:
        statistics, delta, level = evidence.statistics, self.claim.delta, self.level(evidence)
        figures: dict[str, Any] = {"accuracy": quality.accuracy, "perplexity": quality.perplexity} if quality else {}
        row = Row(
            round=evidence.round,
            attack=evidence.attack,
            observer=evidence.observer,
            trials=statistics.trials,
            epsilon_lower=statistics.epsilon(delta, level),
            epsilon_gaussian=statistics.gaussian_epsilon(delta, level),
            epsilon_ceiling=statistics.ceiling(delta, level),
            **(figures | evidence.figures),
        )
        if self.rows == 1 or not self.is_row(evidence):
            return Reading(row, row.epsilon_lower, row.epsilon_gaussian, self.p_value(evidence))
        strict = level / self.rows
        return Reading(
            row, statistics.epsilon(delta, strict), statistics.gaussian_epsilon(delta, strict), self.p_value(evidence)
        )


def refuse_if_blown_up(first: Quality, last: Quality, noised: bool) -> None:
    """For a bound of 0."""
    if last.has_diverged_from(first, NOISY_DIVERGED_FACTOR if noised else DIVERGED_FACTOR):
        raise AuditError(
            f"Training diverged: the test loss rose from {first.loss:.3g} to {last.loss:.3g}, and the attack found "
            "nothing in such models, so there is no bound to report. Lower the learning rates, or the noise: "
            "privacy.clip_norm scales it too."
        )

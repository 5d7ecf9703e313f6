"""How the canary takes part in a step. Each way turns the curve of a certain participation into the step's own."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import optimize, special

from fedsemi.stats.certified import CertifiedCurve
from fedsemi.stats.loss_sum import repeated


class Participation(Protocol):
    @property
    def rates(self) -> int:
        """How many measured rates it rests on."""

    def apply(self, curve: CertifiedCurve, level: float) -> CertifiedCurve:
        """The step's curve, with each rate at its lower limit at this level."""


@dataclass(frozen=True)
class Certain:
    """In every step, by a schedule that is fixed and public."""

    rates = 0

    def apply(self, curve: CertifiedCurve, level: float) -> CertifiedCurve:
        return curve


@dataclass(frozen=True)
class _Measured:
    hits: int
    draws: int
    rates = 1

    def __post_init__(self) -> None:
        if not 0 <= self.hits <= self.draws:
            raise ValueError(f"A rate cannot be {self.hits} hits in {self.draws} draws.")

    def lower_rate(self, level: float) -> float:
        """Chernoff's limit. Unlike Clopper and Pearson's, it also holds for negatively associated draws."""
        if not self.hits:
            return 0.0
        seen = self.hits / self.draws

        def surplus(log_ratio: float) -> float:
            rate = seen * math.exp(log_ratio)
            return self.draws * (-seen * log_ratio + special.rel_entr(1 - seen, 1 - rate)) + math.log(level)

        return seen * math.exp(optimize.brentq(surplus, math.log(level) / self.hits - 2, 0.0))


class Hidden(_Measured):
    """Drawn afresh for each step, unseen by the observer. The rate was measured as `hits` in `draws`."""

    def apply(self, curve: CertifiedCurve, level: float) -> CertifiedCurve:
        return CertifiedCurve.through(curve.fpr, curve.fpr + self.lower_rate(level) * (curve.tpr - curve.fpr))


class Seen(_Measured):
    """Drawn afresh for each step, in the observer's sight. Composing it mixes over the law of the count."""

    def apply(self, curve: CertifiedCurve, level: float) -> CertifiedCurve:
        rate = self.lower_rate(level)
        # In a step without the canary, the test says "absent" always, or "present" always.
        fpr, tpr = (np.concatenate([rate * side, rate * side + (1 - rate)]) for side in (curve.fpr, curve.tpr))
        return CertifiedCurve.through(fpr, tpr)


@dataclass(frozen=True)
class HiddenPlace:
    """Once, at a hidden place among so many, as in an epoch of shuffled batches. Together they count as one step."""

    places: int
    rates = 0

    def __post_init__(self) -> None:
        if self.places < 1:
            raise ValueError(f"A participation needs at least one place; got {self.places}.")

    def apply(self, curve: CertifiedCurve, level: float) -> CertifiedCurve:
        # The test says "present" if it would at any one place.
        quiet, missed = np.log1p(-curve.fpr[:-1]), np.log1p(-curve.tpr[:-1])
        return CertifiedCurve.through(-np.expm1(self.places * quiet), -np.expm1(missed + (self.places - 1) * quiet))


@dataclass(frozen=True)
class Nested:
    """A round of DP-SGD, which counts as one step: the `client` takes part in it, the `record` in each of `steps`."""

    client: Participation
    steps: int
    record: Participation

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise ValueError(f"A round needs at least one step; got {self.steps}.")

    @property
    def rates(self) -> int:
        return self.client.rates + self.record.rates

    def apply(self, curve: CertifiedCurve, level: float) -> CertifiedCurve:
        return self.client.apply(repeated(self.record.apply(curve, level), self.steps), level)

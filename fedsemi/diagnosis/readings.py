"""An absent client sends a null update, or no reply. Independent trials refute only what is violated under both."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from fedsemi.diagnosis.horizon import Rescaling, rescaling
from fedsemi.diagnosis.noise import unit
from fedsemi.diagnosis.probes import Canary, Measured, Probes, RejectedError

# Signals that differ by less are taken for the same.
_ALIKE = 1.03
# So far past the claim, a probe's error cannot hide that a reading violates it.
_CLEARLY_PAST = 1.5


@dataclass(frozen=True)
class Reading:
    """Two neighbouring inputs, and how far apart they set the releases."""

    measured: Measured
    rescaling: Rescaling
    gain: float

    @property
    def mu(self) -> float:
        return math.hypot(self.measured.mu * self.gain, self.rescaling.mu)

    @property
    def rounds(self) -> int:
        """That trials need in order to see the size of steps, if that is worth seeing."""
        return self.rescaling.rounds if self.mu > _ALIKE * self.measured.mu * self.gain else 1


@dataclass(frozen=True)
class Readings:
    null: Reading
    silent: Reading | None = None
    """None where a missing reply ends the round, or the claim is for a client that is replaced."""

    @classmethod
    def of(cls, probes: Probes, best: Measured, gain: float) -> "Readings":
        if np.isinf(best.mu):
            return cls(Reading(best, Rescaling(), gain))
        null = Reading(best, rescaling(probes, best.canary, best.direction), gain)
        if not probes.setting.replaces and probes.paired:
            with suppress(RejectedError):
                silent = replace(best.canary.absent, silent=True)
                if probes.noise.absent or probes.step(silent, probes.streams[:1]).any():
                    return cls(null, max(_without_reply(probes, null), key=lambda reading: reading.mu))
        return cls(null)

    def for_trials(self, allowed: float) -> Reading:
        if self.silent and self.silent.mu < min(self.null.mu / _ALIKE, _CLEARLY_PAST * allowed):
            return self.silent
        return self.null


def _without_reply(probes: Probes, null: Reading) -> Iterator[Reading]:
    """A client that sends the canary is a neighbour of none, and so is one that sends a null update."""
    best = null.measured
    silent = replace(best.canary.absent, silent=True)
    for present in (best.canary.present, best.canary.absent):
        canary = Canary(present, silent, best.canary.shape)
        shift = probes.shifts(canary, 2).mean(0)
        # Noise that changes with the replies stays in the shift, but has no part along the update.
        along = unit(best.canary.difference) if np.linalg.norm(shift) > 2 * best.size else best.direction
        mu = best.mu * abs(shift @ along) / (abs(best.shift @ along) or 1.0)
        measured = replace(best, canary=canary, mu=float(mu))
        yield Reading(measured, rescaling(probes, canary, best.direction), null.gain)

"""Whether an app's training may be reused in trials. A bank would freeze any noise that its train function adds."""

from dataclasses import dataclass, replace

import numpy as np

from fedsemi.flower.bank import Teller
from fedsemi.flower.horizon import CERTAIN
from fedsemi.flower.noise import unit
from fedsemi.flower.probes import Measured, Probes
from fedsemi.flower.records import Vector
from fedsemi.flower.replay import Cast

# So small an excess needs hundreds of thousands of trials to show.
WITHIN_CLAIM = 1.03
_PAIRS = 16
_DRAWS = 40
_MOST_BATCHES = 25
_LEFT_OVER = 0.25


@dataclass(frozen=True)
class Live:
    measured: Measured
    deviation: float


def without_bank(probes: Probes, teller: Teller, best: Measured, gain: float, allowed: float) -> Live | None:
    """The canary for trials in which every client trains, or None where the bank cannot cause a refutation.

    That is so if the noise of the mods and the strategy is enough for the claim, or if replays without the bank
    show a clear violation of the same size. `gain` is what later rounds add to the signal.
    """
    shift, outside = float(best.shift @ best.direction), probes.noise.along(best.direction)
    enough = np.isfinite(best.mu) and shift * gain <= (WITHIN_CLAIM if probes.paired else 0.6) * allowed * outside
    if probes.replay.bank.repeats or enough:
        return None
    canary = best.canary.with_both(live=True)
    without, with_ = (
        np.stack([probes.step(cast, stream) for stream in probes.streams[:_PAIRS]])
        for cast in (canary.absent, canary.present)
    )
    if np.isinf(best.mu):
        return Live(replace(best, canary=canary), 0.0) if np.isfinite(with_).all(1).any() else None
    banked = np.stack([probes.step(best.canary.absent, stream) for stream in probes.streams[:_PAIRS]])
    direction = best.direction
    spread = np.hypot(shift / best.mu, ((without - banked) @ direction).std(ddof=1))
    mu = float((with_ - without).mean(0) @ direction / spread)
    if mu >= CERTAIN or (mu >= 0.95 * best.mu and mu * gain >= 1.2 * allowed):
        return None

    direction = unit(_mean_update(probes, teller, canary.present) - _mean_update(probes, teller, canary.absent))
    shifts = (with_ - without) @ direction
    # The lower end of what so few pairs can tell, since a finding rests on it.
    least = max(abs(shifts.mean()) - 2.5 * shifts.std(ddof=1) / len(shifts) ** 0.5, 0.0)
    deviation = max(float(without.var(0, ddof=1).mean() ** 0.5), probes.rounding)
    return Live(Measured(canary, direction * least, direction, least / deviation), deviation)


def _mean_update(probes: Probes, teller: Teller, cast: Cast) -> Vector:
    """Averaged until the train function's own noise is a small part of it."""
    total = np.zeros(probes.layout.size)
    if cast.trainer is None:
        return total
    for batch in range(1, _MOST_BATCHES + 1):
        entries = teller.ask(teller.kind, [cast.trainer] * _DRAWS, f"mean {batch}")
        updates = np.stack([entry.update(probes.layout, probes.replay.bank.sends_weights) for entry in entries])
        total += updates.mean(0)
        if batch * updates.var(0).sum() / _DRAWS < _LEFT_OVER * (total @ total):
            break
    return total / batch

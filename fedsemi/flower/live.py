"""Whether an app's training may be reused in trials. A bank would freeze any noise that its train function adds."""

from dataclasses import dataclass, replace

import numpy as np

from fedsemi.flower.bank import Teller
from fedsemi.flower.horizon import CERTAIN
from fedsemi.flower.noise import unit
from fedsemi.flower.probes import Measured, Probes

# So small an excess needs hundreds of thousands of trials to show.
_WITHIN_CLAIM = 1.03
_PAIRS = 16
_DRAWS = 200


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
    enough = np.isfinite(best.mu) and shift * gain <= (_WITHIN_CLAIM if probes.paired else 0.6) * allowed * outside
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

    def mean_update(partition: int | None) -> np.ndarray:
        entries = [] if partition is None else teller.ask(teller.kind, [partition] * _DRAWS, "mean")
        updates = (teller.update(entry, probes.replay.bank.sends_weights) for entry in entries)
        return sum(updates, np.zeros(probes.layout.size))

    direction = unit(mean_update(canary.present.trainer) - mean_update(canary.absent.trainer))
    shifts = (with_ - without) @ direction
    # The lower end of what so few pairs can tell, since a finding rests on it.
    least = max(abs(shifts.mean()) - 2.5 * shifts.std(ddof=1) / len(shifts) ** 0.5, 0.0)
    deviation = max(float(without.var(0, ddof=1).mean() ** 0.5), probes.rounding)
    return Live(Measured(canary, direction * least, direction, least / deviation), deviation)

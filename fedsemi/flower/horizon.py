"""Whether the rounds after the canary's tell more about it than its own."""

from dataclasses import dataclass

import numpy as np

from fedsemi.flower.probes import QUIET, Measured, Probes

# Past this many standard deviations, no trial is ever misjudged.
CERTAIN = 10.0
_SAMPLES = 6000
_ENOUGH = 0.93
_SCALE_SHIFT = 0.7


@dataclass(frozen=True)
class Horizon:
    rounds: int
    gain: float = 1.0
    """The signal in that many steps, over that in the first that has any."""
    carried: bool = False
    """Whether the canary itself moves later steps."""
    rescales: bool = False
    """Whether it changes the size of later steps."""


def look_ahead(probes: Probes, best: Measured) -> Horizon:
    """The fewest rounds that hold nearly all of the signal."""
    first, reach = probes.lag, probes.reach
    if reach == first + 1 or best.mu > CERTAIN:
        return Horizon(first + 1)
    canary, direction, pairs = best.canary, best.direction, probes.streams[: 2 if probes.paired else 24]
    without, with_ = (
        np.nan_to_num([probes.play(cast, stream, reach).steps for stream in pairs], posinf=0, neginf=0)
        for cast in (canary.absent, canary.present)
    )
    shifts = (with_ - without).mean(0) @ direction
    if not probes.paired:
        # What cannot be told from the noise that is left counts as nothing.
        error = ((with_ - without) @ direction).std(0, ddof=1) / len(pairs) ** 0.5
        shifts[1:] *= np.abs(shifts[1:]) > 3.5 * error[1:]
    carried = bool(np.abs(shifts[first + 1 :]).max() > 0.05 * abs(shifts[first]))
    if probes.noise.absent:
        return Horizon(reach if carried else first + 1, carried=carried)

    # Every coordinate is a sample of how the noise of one round goes with that of another.
    weights = np.abs(direction) > 0.1 * np.abs(direction).max()
    replays = int(np.clip(_SAMPLES // weights.sum(), 4, 24))
    quiet = np.stack([probes.play(QUIET, stream, reach).steps for stream in probes.streams[:replays]])
    quiet = np.nan_to_num(quiet, posinf=0, neginf=0)
    samples = (quiet - quiet.mean(0))[:, first:, weights].transpose(1, 0, 2).reshape(reach - first, -1)
    covariance = samples @ samples.T
    covariance += 1e-6 * covariance.diagonal().max() * np.eye(len(covariance))
    signals = np.sqrt(np.cumsum(np.linalg.solve(np.linalg.cholesky(covariance), shifts[first:]) ** 2))
    rounds = int(np.argmax(signals >= _ENOUGH * signals[-1])) + 1
    gain = float(signals[rounds - 1] / signals[0]) if signals[0] else 1.0

    # A clip norm that adapts to the canary shows in the size of the next round's noise, and in no direction.
    change = np.abs((np.square(with_).sum(2) - np.square(without).sum(2)).mean(0))[first:]
    rescaled = (change > _SCALE_SHIFT * np.square(quiet).sum(2).std(0, ddof=1)[first:]) & probes.paired & (not carried)
    rescales = bool(rescaled[1:3].any())
    return Horizon(first + max(rounds, min(3, reach - first) * rescales), gain, carried, rescales)

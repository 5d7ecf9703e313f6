"""Whether the rounds around the canary's tell more about it than its own."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fedsemi.diagnosis.probes import Canary, Measured, Probes, RejectedError
from fedsemi.diagnosis.replayed import Sending, Vector

# Past this many standard deviations, no trial is ever misjudged.
CERTAIN = 10.0
_SAMPLES = 2500
_ENOUGH = 0.93
_ALONG = 0.3
# A smaller change of a step's size, in its standard deviations, adds nothing to the signal.
_LEAST_RESCALING = 0.15
_SIZE_REPLAYS = 32


@dataclass(frozen=True)
class Horizon:
    weights: tuple[float, ...] = (1.0,)
    """The sum of steps that shows the canary best, from its own round on."""
    previous: float = 0.0
    """The weight of the step before."""
    gain: float = 1.0
    """The signal in that sum, over that in the first step that has any."""
    carried: bool = False
    """Whether the canary itself moves later steps."""
    correlation: float = 0.0
    """The highest between the noise of the canary's step and that of another."""


@dataclass(frozen=True)
class Rescaling:
    """What the size of steps shows, which no direction does."""

    mu: float = 0.0
    rounds: int = 1


def look_ahead(probes: Probes, best: Measured) -> Horizon:
    """The fewest rounds that hold nearly all of the signal."""
    alone = Horizon((0.0,) * probes.lag + (1.0,))
    with suppress(RejectedError):
        return _horizon(probes, best, alone) if best.mu <= CERTAIN else alone
    return alone


def _horizon(probes: Probes, best: Measured, alone: Horizon) -> Horizon:
    first, reach, canary, direction = probes.lag, probes.replayed.reach, best.canary, best.direction
    pairs = probes.streams[: 1 if probes.paired else None]
    differences = _finite(probes, canary.present, pairs) - _finite(probes, canary.absent, pairs)
    shifts = differences.mean(0) @ direction
    if probes.paired:
        # Noise of another size has a part along any direction.
        shifts[first + 1 :] *= (np.abs(shifts) > _ALONG * np.linalg.norm(differences[0], axis=1))[first + 1 :]
    else:
        # What cannot be told from the noise that is left counts as nothing.
        error = (differences @ direction).std(0, ddof=1) / len(pairs) ** 0.5
        shifts[1:] *= np.abs(shifts[1:]) > 3.5 * error[1:]
    carried = bool(np.abs(shifts[first + 1 :]).max(initial=0) > 0.05 * abs(shifts[first]))
    if probes.noise.absent or not shifts[first]:
        return Horizon(alone.weights, carried=carried)

    # Every coordinate is a sample of how the noise of one round goes with that of another.
    moved = np.abs(direction) > 0.1 * np.abs(direction).max()
    streams = probes.streams[: int(np.clip(_SAMPLES // moved.sum(), 2 if probes.dear else 4, 24))]
    before = [np.broadcast_to(one.previous, len(moved)) for one in probes.played(probes.quiet, streams, reach)]
    quiet = np.concatenate([np.array(before)[:, None], _finite(probes, probes.quiet, streams)[:, first:]], 1)
    samples = (quiet - quiet.mean(0))[:, :, moved].transpose(1, 0, 2).reshape(reach - first + 1, -1)
    covariance, signal = samples @ samples.T, np.concatenate([[0.0], shifts[first:]])
    covariance += 1e-6 * covariance.diagonal().max() * np.eye(len(covariance))
    signals = np.sqrt(np.cumsum(np.linalg.solve(np.linalg.cholesky(covariance), signal) ** 2))
    end = max(int(np.argmax(signals >= _ENOUGH * signals[-1])), 1) + 1
    gain = float(signals[end - 1] * covariance[1, 1] ** 0.5 / abs(signal[1]))
    if gain < 1 / _ENOUGH:
        return Horizon(alone.weights, carried=carried)
    weights = np.linalg.solve(covariance[:end, :end], signal[:end])
    weights /= np.abs(weights).max()
    correlations = np.delete(covariance[1] / np.sqrt(covariance.diagonal() * covariance[1, 1]), 1)
    return Horizon(
        (0.0,) * first + tuple(weights[1:].tolist()),
        float(weights[0]),
        gain,
        carried,
        float(np.abs(correlations).max()),
    )


def rescaling(probes: Probes, canary: Canary, direction: Vector) -> Rescaling:
    """A clip norm that adapts to the canary, or a divisor that counts replies, changes the size of the noise."""
    if not probes.paired or probes.noise.absent:
        return Rescaling()

    def sizes(sending: Sending, streams: list[int]) -> Vector:
        steps = _finite(probes, sending, streams)
        squares = np.square(steps).sum(2) - np.square(steps @ direction)
        return np.asarray(np.log(np.maximum(squares, probes.rounding**2)))

    with suppress(RejectedError):
        pair = probes.streams[:1]
        change = (sizes(canary.present, pair) - sizes(canary.absent, pair))[0]
        if np.abs(change).max() > _LEAST_RESCALING * (2 / probes.layout.size) ** 0.5:
            streams = probes.streams[: _SIZE_REPLAYS // 4 if probes.dear else _SIZE_REPLAYS]
            change = (sizes(canary.present, streams[:4]) - sizes(canary.absent, streams[:4])).mean(0)
            start, usual = int(np.argmax(np.abs(change) > np.abs(change).max() / 2)), sizes(probes.quiet, streams)
            spread = np.maximum(usual[:, start:].cumsum(1).std(0, ddof=1), 1e-9)
            signals = np.abs(change[start:].cumsum()) / spread
            return Rescaling(float(signals.max()), start + int(np.argmax(signals >= _ENOUGH * signals.max())) + 1)
    return Rescaling()


def _finite(probes: Probes, sending: Sending, streams: list[int]) -> Vector:
    return np.nan_to_num(probes.steps(sending, streams, probes.replayed.reach), posinf=0, neginf=0)

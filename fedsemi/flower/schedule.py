"""Finding the round in which a program protects least, since its noise or clipping may follow a schedule."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fedsemi.errors import AuditError
from fedsemi.flower.probes import QUIET, Canary, Probes
from fedsemi.flower.trunk import Start
from fedsemi.scenario.own_code import LOOK_AHEAD

_MOST_SCANNED = 64
_CHECKPOINT_BYTES = 2**29
# Enough draws to know a standard deviation to 1%.
_DRAWS = 5000
_MOST_REPLAYS = 16
_CLEARLY_MORE = 1.05


def usual_round(rounds: int) -> int:
    """Early enough to leave the rounds in which what the server carries over would show."""
    return max(min(10, rounds - LOOK_AHEAD), 1)


def scanned_rounds(rounds: int, checkpoint_bytes: int) -> set[int]:
    """The usual round, the first, the last, and as many between as memory allows."""
    count = int(np.clip(_CHECKPOINT_BYTES // checkpoint_bytes, 2, _MOST_SCANNED))
    return {usual_round(rounds), *np.linspace(1, rounds, count).round().astype(int).tolist()}


def weaker_round(
    probes: Probes, canary: Canary, starts: list[Start], last: int, advance: Callable[[], None]
) -> int | None:
    """The round in which this canary stands out most, if it does so clearly more than in the probes' own."""
    signals = {}
    for start in starts:
        # A round in which the program rejects these replies releases nothing.
        with suppress(AuditError):
            if start.round + probes.lag <= last:
                signals[start.round] = _signal(probes, canary, start)
        advance()
    best = max(signals, key=signals.__getitem__, default=None)
    return best if best and signals[best] > _CLEARLY_MORE * signals.get(probes.replay.start.round, np.inf) else None


def _signal(probes: Probes, canary: Canary, start: Start) -> float:
    """The canary's shift over the noise, in the tensor that has the least. The bank is that of the probes' round."""
    there = probes.at(start)
    replays = int(np.clip(_DRAWS // probes.layout.size + 2, 3, _MOST_REPLAYS))
    streams = probes.streams[:replays]
    quiet = replace(QUIET, live=canary.present.live)
    variances = np.stack([there.step(quiet, stream) for stream in streams]).var(0, ddof=1)
    # A tensor's own variance counts only where chance cannot have made it so low.
    tensors = [variances[place] for place in probes.layout.places.values() if place.stop > place.start]
    limits = [part.mean() * np.exp(6 / (len(part) * (len(streams) - 1)) ** 0.5) for part in tensors]
    deviation = max(float(min(variances.mean(), *limits)) ** 0.5, probes.rounding)
    if not probes.paired:
        # The shift cannot be told from the noise, which is then compared alone.
        return 1 / deviation
    shifts = [there.step(canary.present, stream) - there.step(canary.absent, stream) for stream in streams[:2]]
    return float(np.nan_to_num(np.linalg.norm(np.mean(shifts, 0)) / deviation, nan=np.inf))

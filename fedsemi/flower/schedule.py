"""A quick scan for rounds in which a program may protect less, since its noise or clipping may follow a schedule."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fedsemi.core.errors import AuditError
from fedsemi.flower.noise import Noise, unit
from fedsemi.flower.probes import QUIET, Canary, Probes
from fedsemi.flower.records import Vector
from fedsemi.flower.replay import Cast
from fedsemi.flower.trunk import Start
from fedsemi.scenario.own_code import LOOK_AHEAD

_MOST_SCANNED = 64
_CHECKPOINT_BYTES = 2**29
_REPLAYS, _PAIRS = 10, 2
_CLEARLY_MORE = 1.05


def usual_round(rounds: int) -> int:
    """Early enough to leave the rounds in which what the server carries over would show."""
    return max(min(10, rounds - LOOK_AHEAD), 1)


def scanned_rounds(rounds: int, checkpoint_bytes: int) -> set[int]:
    """The usual round, the first, the last, and as many between as memory allows."""
    count = int(np.clip(_CHECKPOINT_BYTES // checkpoint_bytes, 2, _MOST_SCANNED))
    return {usual_round(rounds), *np.linspace(1, rounds, count).round().astype(int).tolist()}


def suspect_rounds(
    probes: Probes, canary: Canary, starts: list[Start], last: int, advance: Callable[[], None]
) -> list[int]:
    """For each symptom, the round that shows it most, if clearly more than the probes' own round does."""
    found = {}
    for start in starts:
        # A round in which the program rejects these replies releases nothing.
        with suppress(AuditError):
            found[start.round] = _symptoms(probes, canary, start, min(probes.lag + 2, last - start.round + 1))
        advance()
    own = found.get(probes.replay.start.round, {})
    worst = {name: max(found, key=lambda round_: found[round_][name]) for name in own}
    return sorted({round_ for name, round_ in worst.items() if found[round_][name] > _CLEARLY_MORE * own[name]})


def _symptoms(probes: Probes, canary: Canary, start: Start, rounds: int) -> dict[str, float]:
    """Of this round and the next, with the bank and the canary of the probes' own round."""
    there = Probes(replace(probes.replay, start=start), probes.seed, rounds)

    def steps(cast: Cast, count: int) -> Vector:
        return np.stack([there.play(cast, stream, rounds).steps for stream in probes.streams[:count]])

    quiet = np.nan_to_num(steps(replace(QUIET, live=canary.present.live), _REPLAYS), posinf=0, neginf=0)
    noises = [Noise.of(quiet[:, step], probes.layout, probes.rounding) for step in range(rounds)]
    # The server may hold a round's updates back, and release nothing.
    noise = next((one for one in noises if not one.absent), noises[0])
    pairs = _PAIRS if probes.paired else _REPLAYS
    shifts = (steps(canary.present, pairs) - steps(canary.absent, pairs)).mean(0)
    shifts[np.abs(shifts) <= probes.rounding] = 0
    if probes.paired:
        signals = np.linalg.norm(shifts / np.sqrt([one.variance for one in noises]), axis=1)
    else:
        signals = np.abs(shifts @ unit(canary.difference)) / [one.typical for one in noises]
    signals = np.nan_to_num(signals, nan=np.inf)
    return {
        "signal": float(np.linalg.norm(signals)),
        # Where the noise does not cancel, the signal above is coarse.
        "little noise": 0.0 if probes.paired or noise.absent else 1 / noise.typical,
        "shared draws": float(len(noise.twins()[0]) > 0),
        "odd noise": float(noise.odd),
    }

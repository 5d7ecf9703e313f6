"""A quick scan for rounds in which a subject may protect less, since its noise or clipping may follow a schedule."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from fedsemi.diagnosis.noise import Noise, unit
from fedsemi.diagnosis.probes import Canary, Probes, RejectedError
from fedsemi.diagnosis.replayed import ReplayedRound

# How many rounds after the canary's `horizon = "auto"` may look at.
LOOK_AHEAD = 10
_MOST_SCANNED, _LEAST_SCANNED = 64, 2
_REPLAYS = 6
_SCAN_SECONDS = 2.0
# Every round is probed on the same streams, so noise of one size gives one signal.
_CLEARLY_MORE = 1.015


def scanned_rounds(rounds: int, seconds: float) -> list[int]:
    """The first, the last, and as many between as the cost of a replay allows."""
    count = int(np.clip(_SCAN_SECONDS / (2 * (_REPLAYS + 1) * seconds), _LEAST_SCANNED, _MOST_SCANNED))
    return sorted(set(np.linspace(1, rounds, count).round().astype(int).tolist()))


def suspect_rounds(
    probes: Probes, canary: Canary, rounds: Sequence[int], replayed: Callable[[int], ReplayedRound]
) -> list[int]:
    """For each symptom, the round that shows it most, if clearly more than the probes' own round does."""
    found = {}
    for round_ in sorted({probes.replayed.round, *rounds}):
        # A round in which the code rejects these replies releases nothing.
        with suppress(RejectedError):
            found[round_] = _symptoms(probes, canary, Probes(replayed(round_), probes.setting))
    own = found.get(probes.replayed.round, {})
    worst = {name: max(found, key=lambda round_: found[round_][name]) for name in own}
    return sorted({round_ for name, round_ in worst.items() if found[round_][name] > _CLEARLY_MORE * own[name]})


def _symptoms(probes: Probes, canary: Canary, there: Probes) -> dict[str, float]:
    """Of this round and the next, with the canary of the probes' own round."""
    rounds = min(probes.lag + 2 - probes.dear, there.replayed.reach)
    streams = probes.streams[: 4 if probes.dear else _REPLAYS]
    quiet = np.nan_to_num(there.steps(probes.quiet, streams, rounds), posinf=0, neginf=0)
    noises = [Noise.of(quiet[:, step], probes.layout, probes.rounding) for step in range(rounds)]
    # The server may hold a round's updates back, and release nothing.
    noise = next((one for one in noises if not one.absent), noises[0])
    pairs = streams[: 1 if probes.paired else None]
    shifts = (there.steps(canary.present, pairs, rounds) - there.steps(canary.absent, pairs, rounds)).mean(0)
    shifts[np.abs(shifts) <= probes.rounding] = 0
    if probes.paired:
        signals = np.linalg.norm(shifts / np.sqrt([one.variance for one in noises]), axis=1)
    else:
        signals = np.abs(shifts @ unit(canary.difference)) / [one.typical for one in noises]
    return {
        "signal": float(np.linalg.norm(np.nan_to_num(signals, nan=np.inf))),
        # Where the noise does not cancel, the signal above is coarse.
        "little noise": 0.0 if probes.paired or noise.absent else 1 / noise.typical,
        "shared draws": float(len(noise.twins()[0]) > 0.01 * probes.layout.size),
        "odd noise": float(noise.odd),
    }

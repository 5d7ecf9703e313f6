"""Trying a plug-in mechanism on one made-up round, before anything trains.

Noise that replays share would count as many draws, or look like none, and could refute a sound mechanism.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fedsemi.core.errors import InputError
from fedsemi.core.mechanism import Mechanism, Release
from fedsemi.core.rng import Rng
from fedsemi.core.updates import Updates

_CPU = torch.device("cpu")
# Even a fair coin for each trial falls alike throughout two such batches less than once in 10^4 times.
_TRIALS = 8


def try_round(mechanism: Mechanism, size: int) -> None:
    update = Rng(_CPU, 0, "update").normal(1, size)
    first, second = (_outcome(mechanism, update, Rng(_CPU, seed), 0) for seed in (0, 1))
    for one, other in zip(first, second, strict=False):
        if _same_in_all(one) and _same_in_all(other) and not torch.equal(one, other):
            raise _refused(
                mechanism,
                "draws the same noise for every trial of a batch. Draw a row for each, as "
                "rng.normal(*sums.vector.shape) does.",
            )

    def null_round(of: Mechanism, seed: int) -> Tensor:
        return _outcome(of, torch.zeros_like(update), Rng(_CPU, seed), seed)[0]

    noise = null_round(mechanism, 0)
    if not noise.any() or not torch.equal(noise, null_round(mechanism, 0)):
        return
    if torch.equal(noise, null_round(mechanism, 1)) or not torch.equal(noise, null_round(replace(mechanism), 0)):
        raise _refused(
            mechanism,
            "has noise that every replay would share: it comes from a fixed seed, which protects nothing, or was "
            "drawn once and kept in the object or its module. Draw from `rng`, and keep what is drawn ahead in the "
            "memory.",
        )


def _outcome(mechanism: Mechanism, update: Tensor, rng: Rng, memory_seed: int) -> list[Tensor]:
    """The mean update and the memory after equal trials."""
    size = update.shape[1]
    memory = mechanism.initial_memory(torch.zeros_like(update), Rng(_CPU, memory_seed, "memory"))
    # What attacks will ask, so that a failure there shows now.
    mechanism.most_exposed("round"), mechanism.windows(1), mechanism.noise_variance(1, memory)
    seats = torch.zeros(_TRIALS, mechanism.sampler.size, dtype=torch.long, device=_CPU)
    updates = Updates.of(update, seats, seats == 0, seats + int(mechanism.client_rows[0]))
    release = mechanism.release(mechanism.contribute([updates], size, memory, [rng]), 1, memory, rng)
    if not isinstance(release, Release):
        raise InputError(f"privacy.mechanism: {type(mechanism).__name__}.release should return a Release.")
    if (shape := list(release.mean.shape)) != [_TRIALS, size]:
        name = type(mechanism).__name__
        raise InputError(f"privacy.mechanism: {name}.release gave a mean of shape {shape}, not {[_TRIALS, size]}.")
    for name, value in (*memory.items(), *release.memory.items()):
        if not isinstance(value, Tensor) or value.shape[:1] not in ((1,), (_TRIALS,)):
            raise _refused(
                mechanism,
                f"keeps {name!r} in its memory, which should be a tensor with one row, or one for each trial.",
            )
    return [release.mean, *release.memory.values()]


def _same_in_all(values: Tensor) -> bool:
    return bool((values == values[:1]).all())


def _refused(mechanism: Mechanism, reason: str) -> InputError:
    return InputError(f"privacy.mechanism: {type(mechanism).__name__} {reason}")

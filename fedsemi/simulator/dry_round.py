"""Trying a plug-in mechanism on one made-up round, before anything trains."""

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
    """Noise that a batch of trials shares would count as that many draws, and could refute a sound mechanism."""
    first, second = (_outcome(mechanism, size, Rng(_CPU, seed)) for seed in (0, 1))
    for one, other in zip(first, second, strict=False):
        if _same_in_all(one) and _same_in_all(other) and not torch.equal(one, other):
            raise InputError(
                f"privacy.mechanism: {type(mechanism).__name__} draws the same noise for every trial of a batch. "
                "Draw a row for each, as rng.normal(*sums.vector.shape) does."
            )


def _outcome(mechanism: Mechanism, size: int, rng: Rng) -> list[Tensor]:
    """The mean update and the memory after equal trials."""
    table, name = Rng(_CPU, 0, "update").normal(1, size), type(mechanism).__name__
    memory = mechanism.initial_memory(torch.zeros_like(table), Rng(_CPU, 0, "memory"))
    # What attacks will ask, so that a failure there shows now.
    mechanism.most_exposed("round"), mechanism.windows(1), mechanism.noise_variance(1, memory)
    seats = torch.zeros(_TRIALS, mechanism.sampler.size, dtype=torch.long, device=_CPU)
    updates = Updates.of(table, seats, seats == 0, seats + int(mechanism.client_rows[0]))
    release = mechanism.release(mechanism.contribute([updates], size, memory, [rng]), 1, memory, rng)
    if not isinstance(release, Release):
        raise InputError(f"privacy.mechanism: {name}.release should return a Release.")
    if (shape := list(release.mean.shape)) != [_TRIALS, size]:
        raise InputError(f"privacy.mechanism: {name}.release gave a mean of shape {shape}, not {[_TRIALS, size]}.")
    return [release.mean, *release.memory.values()]


def _same_in_all(values: Tensor) -> bool:
    return values.dim() == 0 or bool((values == values[:1]).all())

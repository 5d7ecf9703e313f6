"""The global random generators, of which each party would have its own in deployment."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fedsemi.core.rng import Rng
from fedsemi.core.seeds import stream

# A seed, and what its stream is for.
Name = tuple[Any, ...]
States = dict[str, Any]

_ENTROPY = random.Random()
_GENERATORS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "python": (random.getstate, random.setstate),
    "numpy": (np.random.get_state, np.random.set_state),
    "torch": (torch.get_rng_state, torch.set_rng_state),
    "cuda": (
        lambda: torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        torch.cuda.set_rng_state_all,
    ),
    "entropy": (_ENTROPY.getstate, _ENTROPY.setstate),
}


def capture() -> States:
    return {kind: read() for kind, (read, _) in _GENERATORS.items()}


def restore(states: States) -> None:
    for kind, state in states.items():
        _GENERATORS[kind][1](state)


def alike(first: States, second: States) -> frozenset[str]:
    """The generators that are in the same state in both."""

    def same(one: Any, other: Any) -> bool:
        if isinstance(one, tuple | list):
            return len(one) == len(other) and all(map(same, one, other))
        return bool(np.array_equal(one, other))

    return frozenset(kind for kind in first if first[kind] != [] and same(first[kind], second[kind]))


def reseed(name: Name) -> None:
    """With 128 bits or more each: among 10^5 streams with 32-bit seeds, two would share all their noise."""
    words = stream(*name).generate_state(12)
    random.seed(words[:4].tobytes())
    np.random.seed(words[4:8])
    _ENTROPY.seed(words[8:].tobytes())
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        seed_torch(generator, name)


def seed_torch(generator: torch.Generator, name: Name) -> torch.Generator:
    return generator.set_state(Rng(generator.device, *name, str(generator.device)).generator.get_state())


@contextmanager
def own_streams() -> Iterator[None]:
    """Leaves the caller's generators as they were.

    Inside, `secrets` and unseeded NumPy generators follow `reseed` too, on this thread alone, so that a replay
    can be repeated.
    """
    states, system_entropy, thread = capture(), vars(random)["_urandom"], threading.get_ident()

    def entropy(size: int) -> bytes:
        return _ENTROPY.randbytes(size) if threading.get_ident() == thread else system_entropy(size)

    vars(random)["_urandom"] = entropy
    try:
        yield
    finally:
        vars(random)["_urandom"] = system_entropy
        restore(states)

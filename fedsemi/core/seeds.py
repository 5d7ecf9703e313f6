"""Random streams named by (seed, purpose, ...), so that no result depends on the order of work."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def key_of(*name: str | int) -> bytes:
    return hashlib.sha256("/".join(map(str, name)).encode()).digest()


def stream(seed: int, *name: str | int) -> np.random.SeedSequence:
    return np.random.SeedSequence(np.frombuffer(key_of(seed, *name), "<u4"))


def numpy_rng(seed: int, *name: str | int) -> np.random.Generator:
    return np.random.default_rng(stream(seed, *name))


@contextmanager
def seeded_globals(seed: int, purpose: str) -> Iterator[None]:
    """Users' code draws from the global generators. It repeats inside this block, and leaves them unmoved."""
    import torch  # Not at the top: most users of this module need no torch.

    number = int(stream(seed, purpose).generate_state(1)[0])
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    with torch.random.fork_rng(gpus, device_type="cuda"):
        random.seed(number)
        np.random.seed(number)
        torch.default_generator.manual_seed(number)
        if gpus:
            torch.cuda.manual_seed_all(number)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)

"""Random streams named by (seed, purpose, ...), so that no result depends on the order of work."""

import hashlib

import numpy as np


def stream(seed: int, *name: str | int) -> np.random.SeedSequence:
    digest = hashlib.sha256("/".join(map(str, (seed, *name))).encode()).digest()
    return np.random.SeedSequence(np.frombuffer(digest, "<u4"))


def numpy_rng(seed: int, *name: str | int) -> np.random.Generator:
    return np.random.default_rng(stream(seed, *name))

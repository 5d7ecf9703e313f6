"""Every source of randomness in the app's process, and how each follows a stream's name."""

import gc
import os
import random
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, compress, filterfalse
from types import FrameType
from typing import Any

import numpy as np

from fedsemi.apps.protocol import Name
from fedsemi.core.seeds import key_of

States = dict[str, Any]

# Where the Mersenne Twister's words lie in the state of torch's generator, counted in 64-bit fields.
_TWISTER = slice(3, 3 + 624)
_PYTHON, _NUMPY = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]
_ENTROPY = random.Random()


def follow_seeds() -> None:
    """From here on the system's entropy follows `reseed` too, and with it every generator that is made unseeded."""
    seed = random.Random.seed

    def seeded(generator: random.Random, a: Any = None, version: int = 2) -> None:
        seed(generator, _ENTROPY.randbytes(32) if a is None else a, version)

    os.urandom = vars(random)["_urandom"] = _ENTROPY.randbytes
    os.getrandom = lambda size, flags=0: _ENTROPY.randbytes(size)
    random.Random.seed = seeded  # type: ignore[method-assign,assignment]
    random.seed = _PYTHON.seed


def _globals() -> dict[str, Any]:
    generators = {"python": _PYTHON, "numpy": _NUMPY, "entropy": _ENTROPY}
    if torch := sys.modules.get("torch"):
        generators["torch"] = torch.default_generator
    return generators


def capture() -> States:
    """Of the global generators, of which each party has its own in deployment."""
    return {kind: _state(generator) for kind, generator in _globals().items()}


def restore(states: States) -> None:
    for kind, generator in _globals().items():
        if kind in states:
            (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(states[kind])


def alike(first: States, second: States) -> frozenset[str]:
    """The generators that are in the same state in both."""
    return frozenset(kind for kind in first if _key(first[kind]) == _key(second.get(kind)))


def reseed(name: Name) -> None:
    for kind, generator in _globals().items():
        _seed(generator, key_of(*name, kind))


def reseed_torch(name: Name) -> None:
    """As `reseed` does, for code that is known to draw from nothing else."""
    _seed(sys.modules["torch"].default_generator, key_of(*name, "torch"))


def fork() -> int:
    """Python reseeds its global generator in a child, from entropy that no seed reaches."""
    state = _PYTHON.getstate()
    pid = os.fork()
    _PYTHON.setstate(state)
    return pid


class Held:
    """The generators that objects and running functions hold, found among all that is not frozen."""

    def __init__(self, known: "Held | None" = None) -> None:
        found = {id(one): one for one in (*(known.generators if known else ()), *_generators())}
        self.generators: list[Any] = list(found.values())
        # Two that are in step stay in step: a secret that parties share, or one key that serves every layer.
        states = [_key(_state(generator)) for generator in self.generators]
        first: dict[bytes, int] = {}
        self._groups = [first.setdefault(state, len(first)) for state in states]

    def reseed(self, name: Name) -> None:
        for generator, group in zip(self.generators, self._groups, strict=True):
            _seed(generator, key_of(*name, "held", group))

    def shared(self) -> dict[int, Any]:
        """For `deepcopy`, so that a copy draws from these."""
        return {id(one): one for one in (*self.generators, *_globals().values())}


def _generators() -> Iterator[Any]:
    torch = sys.modules.get("torch")
    kinds = (np.random.BitGenerator, np.random.RandomState, random.Random, *([torch.Generator] if torch else []))
    objects, found = gc.get_objects(), list[Any]()
    # The collector does not list a torch generator, nor a tuple of nothing else.
    pending = [*objects, *gc.get_referents(*objects), *_locals(sys._getframe())]
    # Every fresh start of the app comes through here, so no line of Python runs for each object.
    while pending:
        types = list(map(type, pending))
        wanted = {kind for kind in set(types) if issubclass(kind, kinds) and not issubclass(kind, random.SystemRandom)}
        found += compress(pending, map(wanted.__contains__, types))
        tuples = compress(pending, map({tuple}.__contains__, types))
        pending = list(chain.from_iterable(filterfalse(gc.is_tracked, tuples)))
    # A RandomState seeds its own bit generator.
    legacy = [one for one in (_NUMPY, *found) if isinstance(one, np.random.RandomState)]
    covered = set(map(id, (*_globals().values(), *(one._bit_generator for one in legacy))))
    return (one for one in found if id(one) not in covered)


def _locals(frame: FrameType | None) -> Iterable[Any]:
    while frame := frame and frame.f_back:
        yield from list(frame.f_locals.values())


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.state if isinstance(generator, np.random.BitGenerator) else generator.get_state()


def _key(state: Any) -> bytes:
    if isinstance(state, dict):
        return b"".join(map(_key, state.values()))
    return np.asarray(state).tobytes() if hasattr(state, "shape") else repr(state).encode()


def _seed(generator: Any, key: bytes) -> None:
    """With 256 bits: among 10^5 streams with 32-bit seeds, two would share all their noise."""
    if isinstance(generator, random.Random):
        generator.seed(int.from_bytes(key))
    elif isinstance(generator, np.random.RandomState):
        if isinstance(generator._bit_generator, np.random.MT19937):
            generator.seed(np.frombuffer(key, "<u4"))
        else:
            _seed(generator._bit_generator, key)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(int.from_bytes(key)).state
    else:
        state = _seeded_torch_state().copy()
        state.view(np.uint64)[_TWISTER] = np.random.PCG64(int.from_bytes(key)).random_raw(624) >> np.uint64(32)
        generator.set_state(sys.modules["torch"].from_numpy(state))


@cache
def _seeded_torch_state() -> Any:
    return sys.modules["torch"].Generator().manual_seed(0).get_state().numpy()

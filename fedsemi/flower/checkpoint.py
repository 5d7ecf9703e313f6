"""A copy of a user's running program, from which any number of replays start with fresh randomness.

It is held in memory and sent to Ray's actors, and never written to disk.
"""

import importlib
import io
import pickle
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch
from flwr.serverapp import Grid

from fedsemi.core.errors import InputError
from fedsemi.core.seeds import stream
from fedsemi.flower.slots import Slot, cell_contents, is_importable, slots_of
from fedsemi.flower.streams import Name, seed_torch

# A global that is larger than this, and than this many models, is taken for a data set and left in place.
_STATE_BYTES = 2**22
_STATE_MODELS = 64
_GLOBAL_GENERATORS = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator)
_GENERATORS = (np.random.BitGenerator, np.random.RandomState, np.random.SeedSequence, random.Random, torch.Generator)
_FUNCTION_STATE = ("__defaults__", "__kwdefaults__", "__dict__", "__qualname__")


@dataclass(frozen=True)
class Checkpoint:
    pickled: bytes
    modules: Sequence[str]
    caches: frozenset[Slot] = frozenset()
    """Globals that come to hold a data set. Setting one back to None would only make each replay load it again."""

    @classmethod
    def of(cls, root: object, modules: Sequence[str], model_bytes: int) -> "Checkpoint":
        buffer = io.BytesIO()
        slots, _ = sort_slots(modules, model_bytes)
        try:
            _Pickler(buffer, modules).dump((root, slots))
            _Unpickler(buffer.getvalue(), None, (0,)).load()
        except Exception as error:  # An object's own hooks may raise anything.
            raise InputError(
                f"Your strategy or one of your mods cannot be copied, so its rounds cannot be replayed: {error}. "
                "Keep locks, open files and connections in a module's globals, or leave them out in __getstate__."
            ) from error
        return cls(buffer.getvalue(), modules)

    def restored(self, grid: Grid, name: Name) -> Any:
        """A new copy of the root, with the modules' state set back. Every generator in it is seeded from `name`."""
        for module in self.modules:
            if module not in sys.modules:
                importlib.import_module(module)
        root, slots = _Unpickler(self.pickled, grid, name).load()
        for slot, value in slots:
            if value is not None or slot not in self.caches:
                slot.assign(value)
        return root


def sort_slots(modules: Sequence[str], model_bytes: int) -> tuple[list[tuple[Slot, Any]], frozenset[Slot]]:
    """The modules' state that can be copied for each replay, and the slots whose contents cannot."""
    copied, left = [], set()
    for module in modules:
        for slot, value in slots_of(sys.modules[module]):
            buffer = _Bounded(_STATE_BYTES + _STATE_MODELS * model_bytes)
            try:
                _Pickler(buffer, modules).dump(value)
                _Unpickler(buffer.getvalue(), None, (0,)).load()
            except Exception:
                left.add(slot)
            else:
                copied.append((slot, value))
    return copied, frozenset(left)


class _Bounded(io.BytesIO):
    def __init__(self, limit: int) -> None:
        self._limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise OverflowError
        return super().write(data)


class _Pickler(cloudpickle.Pickler):
    """Leaves generators and the Grid out, and keeps a closure tied to its module and to those that share its cells."""

    def __init__(self, file: io.BytesIO, modules: Sequence[str]) -> None:
        super().__init__(file)
        self._modules = modules
        self._generators: dict[int, tuple[int, object]] = {}

    def persistent_id(self, item: object) -> tuple[Any, ...] | None:
        if Grid in type(item).__mro__:
            return ("grid",)
        if not isinstance(item, _GENERATORS):
            return None
        if item in _GLOBAL_GENERATORS:
            return "global", _GLOBAL_GENERATORS.index(item)
        place, _ = self._generators.setdefault(id(item), (len(self._generators), item))
        return "own", place, type(item), getattr(item, "device", None)

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, CellType):
            return _empty_cell, (), cell_contents(item) or None, None, None, _fill_cell
        if isinstance(item, FunctionType) and not is_importable(item):
            module = item.__globals__.get("__name__")
            if module in self._modules:
                state = {name: getattr(item, name) for name in _FUNCTION_STATE}
                return _function, (item.__code__, module, item.__closure__), state, None, None, _set_attributes
        return super().reducer_override(item)


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, grid: Grid | None, name: Name) -> None:
        super().__init__(io.BytesIO(pickled))
        self._grid, self._name = grid, name
        self._generators: dict[int, object] = {}

    def persistent_load(self, key: tuple[Any, ...]) -> object:
        if key[0] == "grid":
            return self._grid
        if key[0] == "global":
            return _GLOBAL_GENERATORS[key[1]]
        _, place, kind, device = key
        if place not in self._generators:
            self._generators[place] = _generator(kind, device, (*self._name, "own generator", place))
        return self._generators[place]


def _generator(kind: Any, device: torch.device | None, name: Name) -> object:
    if issubclass(kind, torch.Generator):
        return seed_torch(torch.Generator(device), name)
    seeds = stream(*name)
    if issubclass(kind, np.random.SeedSequence):
        return seeds
    if issubclass(kind, np.random.BitGenerator):
        return kind(seeds)
    words = seeds.generate_state(8)
    return kind(words.tobytes() if issubclass(kind, random.Random) else words)


def _empty_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: list[Any]) -> None:
    (cell.cell_contents,) = contents


def _function(code: CodeType, module: str, closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(code, vars(importlib.import_module(module)), closure=closure)


def _set_attributes(function: FunctionType, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(function, name, value)

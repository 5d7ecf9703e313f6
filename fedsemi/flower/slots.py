"""The places outside any object where a user's code can keep state: globals, class attributes, closures, defaults."""

import importlib
from collections.abc import Iterator
from enum import EnumType
from functools import reduce
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

Steps = tuple[str | int, ...]


class Slot(NamedTuple):
    module: str
    path: Steps
    """Attribute names, and places in a closure."""

    def assign(self, value: Any) -> None:
        holder = reduce(_step, self.path[:-1], importlib.import_module(self.module))
        setattr(holder, str(self.path[-1]), value)


def slots_of(module: ModuleType) -> Iterator[tuple[Slot, Any]]:
    seen: set[int] = set()

    def within(holder: Any, path: Steps) -> Iterator[tuple[Slot, Any]]:
        for name, value in _members(holder):
            value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
            if isinstance(value, FunctionType | type) and (is_importable(value) or isinstance(holder, type)):
                if value.__module__ == module.__name__ and id(value) not in seen and type(value) is not EnumType:
                    seen.add(id(value))
                    yield from within(value, (*path, *name))
            elif isinstance(value, FunctionType) or not (
                isinstance(value, ModuleType | ServerApp | ClientApp) or hasattr(type(value), "__get__")
            ):
                yield Slot(module.__name__, (*path, *name)), value

    return within(module, ())


def is_importable(item: FunctionType | type) -> bool:
    try:
        return reduce(getattr, item.__qualname__.split("."), importlib.import_module(item.__module__)) is item
    except (AttributeError, ImportError):
        return False


def _members(holder: Any) -> Iterator[tuple[Steps, Any]]:
    for name, value in list(vars(holder).items()):
        if not name.startswith("__") or (isinstance(holder, type) and isinstance(value, FunctionType)):
            yield (name,), value
    if isinstance(holder, FunctionType):
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(holder, name):
                yield (name,), getattr(holder, name)
        for place, cell in enumerate(holder.__closure__ or ()):
            for contents in cell_contents(cell):
                yield ("__closure__", place, "cell_contents"), contents


def cell_contents(cell: Any) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # Its variable was never assigned.
        return []


def _step(holder: Any, step: str | int) -> Any:
    found = holder[step] if isinstance(step, int) else getattr(holder, step)
    return getattr(found, "__func__", found)

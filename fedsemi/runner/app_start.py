"""From a scenario to the root process of its Flower code. It needs no torch, so both load side by side."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter

from fedsemi.apps.process import Root
from fedsemi.apps.protocol import Code
from fedsemi.apps.scratch import Contents
from fedsemi.core.errors import InputError
from fedsemi.scenario.own_code import read_app
from fedsemi.scenario.schema import Scenario

# The latest root process of this command, with what it was started for. The cells of a sweep share it.
_STARTED: ContextVar[dict[object, tuple[Root, Code]]] = ContextVar("started")


@contextmanager
def app_processes(first: Scenario) -> Iterator[None]:
    """Around a whole command. None is left when it ends."""
    token = _STARTED.set({})
    try:
        if first.flower.in_use:
            root_for(first)
        yield
    finally:
        _end_all()
        _STARTED.reset(token)


def root_for(scenario: Scenario) -> tuple[Root, Code]:
    flower, started = scenario.flower, _STARTED.get()
    key = (scenario.base, flower.app, flower.strategy, flower.client, *flower.mods, flower.unconfined)
    if key not in started:
        _end_all()
        code = _code_of(scenario)
        started[key] = Root(code), code
    return started[key]


def _end_all() -> None:
    started = _STARTED.get()
    while started:
        started.popitem()[1][0].close()


def _code_of(scenario: Scenario) -> Code:
    flower, confined = scenario.flower, not scenario.flower.unconfined
    if flower.strategy is None:
        app = read_app(scenario)
        return Code(Contents.of(app.folder), "flower.app", app.server, app.client, confined=confined)
    in_script = [
        spec for spec in (flower.strategy, flower.client, *flower.mods) if (spec or "").startswith("__main__:")
    ]
    pickled = {spec: _pickled(spec) for spec in in_script if spec}
    contents = Contents.of(scenario.base_folder)
    return Code(contents, "flower.strategy", flower.strategy, flower.client, tuple(flower.mods), pickled, confined)


def _pickled(spec: str) -> bytes:
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(attrgetter(spec.partition(":")[2])(sys.modules["__main__"])))
    except Exception as error:  # An object's own hooks may raise anything.
        raise InputError(f"{spec} cannot be sent to another process: {error}. Move it into a module.") from error

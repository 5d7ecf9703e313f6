"""Loading a user's strategy or app, and running it as far as its call of `Strategy.start`."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.config import flatten_dict
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Strategy

from fedsemi.core.errors import InputError
from fedsemi.core.usercode import load_object, source_fingerprint, user_modules, users_code
from fedsemi.flower import streams
from fedsemi.flower.checkpoint import Checkpoint
from fedsemi.flower.clients import TRAIN, ClientSide, kind_of, trains
from fedsemi.flower.deployment import Deployment, Population, Program
from fedsemi.scenario.own_code import read_app
from fedsemi.scenario.schema import Scenario
from fedsemi.simulator.flower.grid import SERVER_NODE

_START = inspect.signature(Strategy.start)
_NO_STRATEGY = (
    "Replays call a Strategy's configure_train and aggregate_train, so a loop of your own, in main or in an "
    "overridden start, cannot be audited. Move its logic into those methods, and call Strategy.start."
)


@dataclass(frozen=True)
class Launch:
    """A program just before its first round."""

    program: Program
    rounds: int
    population: Population
    states: dict[int, RecordDict]
    packages: Sequence[str]

    @property
    def modules(self) -> list[str]:
        """The user's modules that are loaded by now."""
        developed = (
            name
            for name, module in list(sys.modules.items())
            if name.partition(".")[0] in self.packages and "-packages" not in str(getattr(module, "__file__", ""))
        )
        return sorted({module.__name__ for module in user_modules()}.union(developed))

    def checkpoint(self) -> Checkpoint:
        return Checkpoint.of(self.program, self.modules, self.program.arrays.count_bytes())


class _Started(BaseException):
    """Ends the user's main function, whatever it catches: the rest of it would save or publish a model."""


class _BeforeStart(Deployment):
    def deliver(self, messages: list[Message]) -> list[Message]:
        if any(trains(kind_of(message)) for message in messages):
            raise InputError(f"Your code trains without having called Strategy.start. {_NO_STRATEGY}")
        return super().deliver(messages)


def launch(scenario: Scenario, arrays: ArrayRecord | None, name: streams.Name) -> Launch:
    """`arrays` is the initial model for `flower.strategy`; an app brings its own."""
    # An earlier run in this process has left its state in the modules.
    for module in user_modules():
        del sys.modules[module.__name__]
    streams.reseed(name)
    base, specs = _code(scenario)
    loaded = [load_object(spec, base, key) for key, spec in specs]
    run_config = {}
    if scenario.flower.app:
        run_config = flatten_dict(read_app(scenario).config) | flatten_dict(scenario.flower.run_config)
    population = Population(scenario.data.clients, scenario.training.dropout, run_config)
    grid = _BeforeStart(population, name, {})
    if arrays is None:
        given = _start_arguments("your ServerApp", _app_main(grid, *loaded))
    else:
        given = _start_arguments("your strategy", _strategy_main(grid, scenario, arrays, *loaded))
    configs = (given[key] or ConfigRecord() for key in ("train_config", "evaluate_config"))
    program = Program(given["self"], given["initial_arrays"], next(configs), next(configs), grid.clients)
    if not isinstance(program.arrays, ArrayRecord) or not program.arrays or given["num_rounds"] < 1:
        raise InputError("flower.app: Strategy.start needs an initial model as an ArrayRecord, and at least 1 round.")
    packages = {spec.partition(":")[0].partition(".")[0] for _, spec in specs} - {"__main__", "fedsemi"}
    return Launch(program, given["num_rounds"], population, grid.client_states(), sorted(packages))


def code_fingerprint(scenario: Scenario) -> str:
    base, specs = _code(scenario)
    parts = [source_fingerprint(spec, base) for _, spec in specs]
    if scenario.flower.app:
        parts.append(repr(read_app(scenario).config))
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def _code(scenario: Scenario) -> tuple[Path, list[tuple[str, str]]]:
    """The folder to import from, and what to import, each with the key that names it."""
    flower = scenario.flower
    if flower.strategy:
        return scenario.base_folder, [("flower.strategy", flower.strategy), *(("flower.mods", m) for m in flower.mods)]
    app = read_app(scenario)
    return app.folder, [("flower.app", app.server), ("flower.app", app.client)]


def _app_main(grid: Deployment, server: Any, client: Any) -> Callable[[], object]:
    if not isinstance(server, ServerApp) or not isinstance(client, ClientApp):
        raise InputError(
            f"flower.app: its components should be a ServerApp and a ClientApp, and are a {type(server).__name__} "
            f"and a {type(client).__name__}."
        )
    if server._main is None:
        raise InputError(
            "flower.app: its ServerApp has no main function, so it uses Flower's legacy API, which cannot be "
            "audited. Move to the Message API, with @app.main() and Strategy.start."
        )
    grid.clients = ClientSide.of(client)
    context = Context(grid.run.run_id, SERVER_NODE, {}, RecordDict(), dict(grid.population.run_config))
    return lambda: server(grid, context)


def _strategy_main(
    grid: Deployment, scenario: Scenario, arrays: ArrayRecord, factory: Any, *mods: Any
) -> Callable[[], object]:
    key = f"flower.strategy ({scenario.flower.strategy})"
    if not _takes(factory, 0):
        raise InputError(f"{key} should be a function that takes no arguments and returns a Strategy.")
    for spec, mod in zip(scenario.flower.mods, mods, strict=True):
        if isinstance(mod, type) or not _takes(mod, 3):
            raise InputError(
                f"flower.mods: {spec} is not a mod. Name a function, or an instance, that takes "
                "(message, context, call_next)."
            )
    with users_code(key):
        strategy = factory()
    if isinstance(strategy, LegacyStrategy):
        raise InputError(
            f"{key} returned a strategy of Flower's legacy API, flwr.server.strategy, which cannot be audited. "
            "Use its counterpart in flwr.serverapp.strategy."
        )
    if not isinstance(strategy, Strategy):
        raise InputError(f"{key} returned a {type(strategy).__name__}, not a flwr.serverapp.strategy.Strategy.")
    grid.clients = ClientSide({TRAIN: mods})
    return lambda: strategy.start(grid=grid, initial_arrays=arrays.copy(), num_rounds=scenario.training.rounds)


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def _start_arguments(what: str, main: Callable[[], object]) -> dict[str, Any]:
    def start(*args: Any, **keywords: Any) -> None:
        bound = _START.bind(*args, **keywords)
        bound.apply_defaults()
        raise _Started(bound.arguments)

    try:
        with patch.object(Strategy, "start", start), users_code(f"{what}, before round 1"):
            main()
    except _Started as started:
        return dict(started.args[0])
    raise InputError(f"Your code starts no Strategy. {_NO_STRATEGY}")

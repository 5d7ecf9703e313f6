"""Importing the app, and making a ServerApp and a ClientApp of whatever the scenario names."""

import importlib
import inspect
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, Context, RecordDict
from flwr.clientapp import ClientApp
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Strategy

from fedsemi.apps.inside.own_clients import OwnClients
from fedsemi.apps.inside.session import RUN_ID, SERVER_NODE, Session
from fedsemi.apps.protocol import Code
from fedsemi.apps.reads import is_installed
from fedsemi.core.errors import InputError
from fedsemi.core.usercode import import_object, imports_in

_DEFAULT_ROUNDS = 3


def import_libraries(code: Code) -> list[Path]:
    """Those that the app's modules name, so that no start of the app has to import them. Gives those modules."""
    contents, seen, modules = code.contents, set(), []
    pending = [spec.partition(":")[0] for spec in code.specs if spec not in code.pickled]
    while pending:
        if not (name := pending.pop()) or name in seen:
            continue
        seen.add(name)
        pending.append(name.rpartition(".")[0])
        stem = contents.folder.joinpath(*name.split("."))
        for path, package in ((stem / "__init__.py", name), (Path(f"{stem}.py"), name.rpartition(".")[0])):
            if path in contents.files:
                pending += imports_in(contents.files[path], package)
                modules.append(path)
    import_installed(sorted(seen), code)
    return modules


def import_installed(names: list[str], code: Code) -> None:
    """The app's own modules are left to each start, even where they are installed too."""
    own = {path.relative_to(code.contents.folder).parts[0].removesuffix(".py") for path in code.contents.files}
    own |= {spec.partition(":")[0].partition(".")[0] for spec in code.specs}
    for name in names:
        top = None if name in sys.modules else PathFinder.find_spec(name.partition(".")[0])
        if top and is_installed(str(top.origin)) and name.partition(".")[0] not in own:
            # The app's own import reports a failure.
            with suppress(Exception, SystemExit):
                importlib.import_module(name)
    if torch := sys.modules.get("torch"):
        # A pool of threads does not survive a fork.
        torch.set_num_threads = lambda threads: None  # type: ignore[attr-defined]


def _own_modules(before: set[str]) -> Iterator[str]:
    for name in sorted(sys.modules.keys() - before):
        module = sys.modules[name]
        places = [vars(module).get("__file__"), *(vars(module).get("__path__") or ())]
        if any(isinstance(place, str) and Path(place).is_absolute() and not is_installed(place) for place in places):
            yield name


class App:
    def __init__(self, code: Code, session: Session, own_clients: OwnClients) -> None:
        self._code, self._session, self._own_clients = code, session, own_clients
        self._before = set(sys.modules)
        self._legacy = False

    def forget(self) -> None:
        """So that the next import runs the app's modules again, as another process would."""
        for name in list(_own_modules(self._before)):
            del sys.modules[name]

    def server(self) -> Callable[[], object]:
        code, session = self._code, self._session
        made = self._object(code.server, code.key)
        context = Context(RUN_ID, SERVER_NODE, {}, RecordDict(), dict(session.federation.run_config))
        if code.key == "flower.app" or isinstance(made, ServerApp):
            return lambda: _expected(made, ServerApp, code.key)(session, context)
        key = f"flower.strategy ({code.server})"
        if not _takes(made, 0):
            raise InputError(f"{key} should be a function that takes no arguments and returns a strategy.")
        strategy, rounds = made(), session.federation.rounds or _DEFAULT_ROUNDS
        if isinstance(strategy, LegacyStrategy):
            self._legacy, components = True, ServerAppComponents(strategy=strategy, config=ServerConfig(rounds))
            return lambda: ServerApp(server_fn=lambda context: components)(session, context)
        strategy, arrays = strategy if isinstance(strategy, tuple) else (strategy, self._own_clients.initial)
        if not isinstance(strategy, Strategy):
            raise InputError(f"{key} returned a {type(strategy).__name__}, not a strategy of either of Flower's APIs.")
        if not isinstance(arrays, ArrayRecord):
            raise InputError(
                f"{key}: with flower.client, a strategy of the Message API has no model to start from. Return the "
                "strategy and the initial ArrayRecord as a pair."
            )
        return lambda: strategy.start(grid=session, initial_arrays=arrays, num_rounds=rounds)

    def client(self) -> ClientApp:
        """After `server`, whose API fedsemi's own clients speak."""
        code, mods = self._code, [self._mod(spec) for spec in self._code.mods]
        if code.client is None:
            return self._own_clients.app(mods, self._legacy)
        key = "flower.app" if code.key == "flower.app" else "flower.client"
        made = self._object(code.client, key)
        if key == "flower.app" or (isinstance(made, ClientApp) and not mods):
            return _expected(made, ClientApp, key)
        if isinstance(made, ClientApp) or not _takes(made, 1):
            raise InputError(
                f"flower.client ({code.client}) should be a client_fn, which takes a context, or a ClientApp. A "
                "ClientApp brings its own mods, and takes no flower.mods."
            )
        return ClientApp(client_fn=made, mods=mods)

    def _mod(self, spec: str) -> Any:
        mod = self._object(spec, "flower.mods")
        if isinstance(mod, type) or not _takes(mod, 3):
            raise InputError(
                f"flower.mods: {spec} is not a mod. Name a function, or an instance, that takes "
                "(message, context, call_next)."
            )
        return mod

    def _object(self, spec: str, key: str) -> Any:
        return pickle.loads(self._code.pickled[spec]) if spec in self._code.pickled else import_object(spec, key)


def _expected(made: Any, kind: type, key: str) -> Any:
    if not isinstance(made, kind):
        raise InputError(f"{key}: where a {kind.__name__} should be, there is a {type(made).__name__}.")
    return made


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True

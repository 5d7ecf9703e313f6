"""Flower's three loops, made to tell the session of their rounds and to run on one thread."""

import concurrent.futures
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import replace
from itertools import count
from typing import Any

from flwr.app import ConfigRecord
from flwr.clientapp import client_app
from flwr.common.secure_aggregation.crypto import shamir
from flwr.server import History, Server, SimpleClientManager, server
from flwr.server.compat import app_utils
from flwr.server.workflow import DefaultWorkflow
from flwr.server.workflow.constant import MAIN_PARAMS_RECORD
from flwr.serverapp.strategy import Strategy, strategy_utils

from fedsemi.apps.inside.records import arrays_of, copied, decoded
from fedsemi.apps.inside.session import Rehearsal, Session
from fedsemi.apps.protocol import Model


def attach(session: Session) -> None:
    """Before the app is imported, since a ClientApp composes its mods as it is made."""

    def innermost(message: Any, context: Any, function: Any) -> Any:
        return session.role.reply(message, context, function)

    def make_ffn(original: Any, function: Any, mods: Any) -> Any:
        composed = original(function, [*mods, innermost])
        composed.bare = function
        return composed

    def wait_for(original: Any, manager: Any, num_clients: int, timeout: int = 0) -> bool:
        return manager.num_available() >= num_clients or session.role.waits(num_clients)

    def fit_clients(original: Any, client_instructions: Any, *arguments: Any, **options: Any) -> Any:
        # The legacy Server sends its messages one by one.
        session.role.cohort_drawn(session.staying([proxy.node_id for proxy, _ in client_instructions]))
        return original(client_instructions, *arguments, **options)

    def wanted(seconds: float) -> None:
        session.role.waits(inspect.stack(0)[1].frame.f_locals.get("min_available_nodes"))

    stopped = threading.Event()
    stopped.set()
    around(client_app, "make_ffn", make_ffn)
    around(SimpleClientManager, "wait_for", wait_for)
    around(server, "fit_clients", fit_clients)
    # Without its thread, the client manager still looks for nodes whenever it is asked.
    around(app_utils, "_update_client_manager", lambda update, grid, one, _, done: update(grid, one, stopped, done))
    vars(strategy_utils)["sleep"] = wanted
    vars(concurrent.futures)["ThreadPoolExecutor"] = vars(shamir)["ThreadPoolExecutor"] = _InlineExecutor
    _follow_strategies(session)
    _follow_servers(session)
    _follow_workflows(session)


def bare_function(app: Any, kind: str) -> Any:
    """Without its mods."""
    return (app._call or app._registered_funcs[kind if "." in kind else f"{kind}.default"]).bare


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original first."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: wrapper(original, *arguments, **options))


@contextmanager
def _looping(session: Session, strategy: Any, rounds: int) -> Iterator[int]:
    """Yields the number of rounds to run."""
    session.strategy, session.in_loop = strategy, session.heeds_loops
    session.planned = rounds
    try:
        # An app may start several, and the scenario's number is for all together.
        yield rounds if session.round or not session.federation.rounds else session.federation.rounds
    finally:
        session.in_loop = False


def _begin(session: Session, model: Model, rehearsal: Rehearsal) -> None:
    if session.in_loop:
        session.begin(model, rehearsal)


def _release(session: Session, model: Model | None) -> None:
    if session.in_loop:
        session.release(model)


def _report(session: Session, phase: str, metrics: Mapping[str, Any] | None) -> None:
    for name, value in (metrics or {}).items():
        session.role.metric(f"{name!r} of {phase}", value)


class _Followed:
    """Stands in for a strategy in `Strategy.start`."""

    def __init__(self, session: Session, strategy: Strategy, evaluate_config: Any) -> None:
        self._session, self._strategy, self._evaluate_config = session, strategy, evaluate_config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._strategy, name)

    def configure_train(self, round_: int, arrays: Any, config: Any, grid: Any) -> Any:
        def rehearsal(shared: dict[int, Any]) -> None:
            shared |= {id(arrays): copied(arrays), id(config): copied(config)}
            twin = _Followed(self._session, deepcopy(self._strategy, shared), copied(self._evaluate_config))
            twin._play(round_, shared[id(arrays)], shared[id(config)], grid)

        _begin(self._session, arrays_of(arrays), rehearsal)
        return self._strategy.configure_train(round_, arrays, config, grid)

    def aggregate_train(self, round_: int, replies: Any) -> Any:
        arrays, metrics = self._strategy.aggregate_train(round_, replies)
        _report(self._session, "training", metrics)
        _release(self._session, None if arrays is None else arrays_of(arrays))
        return arrays, metrics

    def aggregate_evaluate(self, round_: int, replies: Any) -> Any:
        metrics = self._strategy.aggregate_evaluate(round_, replies)
        _report(self._session, "evaluation", metrics)
        return metrics

    def _play(self, first: int, arrays: Any, config: Any, grid: Any) -> None:
        """The loop of `Strategy.start`, which itself can only begin at round 1. The replay ends it."""
        messages = self._strategy.configure_train(first, arrays, config, grid)
        for round_ in count(first):
            arrays = self.aggregate_train(round_, grid.send_and_receive(messages))[0] or arrays
            messages = self._strategy.configure_evaluate(round_, arrays, self._evaluate_config, grid)
            self.aggregate_evaluate(round_, grid.send_and_receive(messages))
            messages = self.configure_train(round_ + 1, arrays, config, grid)


def _follow_strategies(session: Session) -> None:
    signature = inspect.signature(Strategy.start)

    def start(original: Any, *arguments: Any, **options: Any) -> Any:
        bound = signature.bind(*arguments, **options)
        bound.apply_defaults()
        given = bound.arguments
        if given["evaluate_config"] is None:
            given["evaluate_config"] = ConfigRecord()
        with _looping(session, given["self"], given["num_rounds"]) as rounds:
            followed = _Followed(session, given["self"], given["evaluate_config"])
            return original(**given | {"self": followed, "num_rounds": rounds})

    around(Strategy, "start", start)


def _follow_servers(session: Session) -> None:
    def model_of(parameters: Any) -> Model:
        return {str(at): decoded(data) for at, data in enumerate(parameters.tensors) if data.startswith(b"\x93NUMPY")}

    def fit(original: Any, own: Server, num_rounds: int, timeout: float | None) -> Any:
        with _looping(session, own.strategy, num_rounds) as rounds:
            return original(own, rounds, timeout)

    def fit_round(original: Any, own: Server, server_round: int, timeout: float | None) -> Any:
        def aggregated(which: Server) -> Any:
            outcome = original(which, server_round, timeout)
            _release(session, model_of(outcome[0]) if outcome and outcome[0] else None)
            return outcome

        def rehearsal(shared: dict[int, Any]) -> None:
            twin = deepcopy(own, shared | {id(own.client_manager()): own.client_manager()})
            outcome = aggregated(twin)
            for round_ in count(server_round):
                twin.parameters = (outcome and outcome[0]) or twin.parameters
                twin.evaluate_round(round_, timeout)
                outcome = twin.fit_round(round_ + 1, timeout)

        _begin(session, model_of(own.parameters), rehearsal)
        return aggregated(own)

    def history(name: str, phase: str, metrics: Callable[[Any], Any] = dict) -> None:
        def add(original: Any, own: History, *arguments: Any, **options: Any) -> None:
            _report(session, phase, metrics([*arguments, *options.values()][-1]))
            original(own, *arguments, **options)

        around(History, name, add)

    around(Server, "fit", fit)
    around(Server, "fit_round", fit_round)
    history("add_metrics_distributed_fit", "training")
    history("add_metrics_distributed", "evaluation")
    history("add_loss_distributed", "evaluation", lambda loss: {"loss": loss})


def _follow_workflows(session: Session) -> None:
    def call(original: Any, workflow: DefaultWorkflow, grid: Any, context: Any) -> None:
        def aggregated(fit: Any, context: Any) -> None:
            fit(grid, context)
            _release(session, arrays_of(context.state[MAIN_PARAMS_RECORD]))

        def followed(grid: Any, context: Any) -> None:
            def rehearsal(shared: dict[int, Any]) -> None:
                shared |= {id(context.client_manager): context.client_manager, id(context.state): copied(context.state)}
                aggregated(*deepcopy((workflow.fit_workflow, context), shared))

            _begin(session, arrays_of(context.state[MAIN_PARAMS_RECORD]), rehearsal)
            aggregated(workflow.fit_workflow, context)

        twin = copy(workflow)
        twin.fit_workflow = followed
        with _looping(session, context.strategy, context.config.num_rounds) as rounds:
            context.config = replace(context.config, num_rounds=rounds)
            original(twin, grid, context)

    around(DefaultWorkflow, "__call__", call)


class _Done(concurrent.futures.Future[Any]):
    """A set of these keeps the order of their calls, so that sums do."""

    def __init__(self, place: int) -> None:
        super().__init__()
        self._place = place

    def __hash__(self) -> int:
        return self._place


class _InlineExecutor(concurrent.futures.Executor):
    """A fork keeps only the thread that calls it."""

    def __init__(
        self, max_workers: Any = None, thread_name_prefix: str = "", initializer: Any = None, initargs: Any = ()
    ) -> None:
        self._places, self._max_workers = count(), max_workers or 1
        if initializer:
            initializer(*initargs)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> _Done:
        future = _Done(next(self._places))
        try:
            future.set_result(function(*arguments, **options))
        except Exception as error:
            future.set_exception(error)
        return future

"""A user's strategy and clients in one process, kept as far apart as they would be on machines of their own."""

import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict, UserConfig
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode
from flwr.serverapp.strategy import Strategy

from fedsemi.core.errors import InputError
from fedsemi.core.seeds import numpy_rng
from fedsemi.core.usercode import users_code
from fedsemi.flower import streams
from fedsemi.flower.clients import ClientSide, kind_of, trains
from fedsemi.flower.records import copied, copied_message
from fedsemi.simulator.flower.grid import InProcessGrid, quiet_flower

# Flower's strategies sleep for a second between looks at too few nodes.
_POLL_S = 0.9
_MOST_POLLS = 3


@dataclass(frozen=True)
class Population:
    nodes: int
    dropout: float = 0.0
    run_config: UserConfig = field(default_factory=dict)


@dataclass
class Program:
    """What `Strategy.start` holds between rounds, and the clients' code."""

    strategy: Strategy
    arrays: ArrayRecord
    train_config: ConfigRecord
    evaluate_config: ConfigRecord
    clients: ClientSide


@dataclass(frozen=True)
class Outcome:
    aggregated: bool
    replies: int
    errors: list[str]
    metrics: dict[str, MetricRecord | None]
    """What the server released, by phase."""


class Deployment(InProcessGrid):
    """The global generators belong to the server. Each call of a client gets streams of its own."""

    clients: ClientSide
    stream: streams.Name
    """Of the client that is running."""

    def __init__(self, population: Population, name: streams.Name, states: Mapping[int, RecordDict]) -> None:
        """`states` are the clients' `context.state` by partition, and are not changed."""
        super().__init__(self.answer, population.nodes)
        self.population, self.name, self._states = population, name, states
        self.round = 0
        self.functions: dict[str, ClientAppCallable] = {}
        self._calls = self._polls = 0
        self._polled_at = time.monotonic()
        self._server_streams: streams.States | None = None

    def play(self, program: Program, round_: int, evaluate: bool = True) -> Outcome:
        """One turn of the loop in `Strategy.start`, which itself can only begin at round 1."""
        self.round, self.clients, self._calls, strategy = round_, program.clients, 0, program.strategy
        with users_code(f"round {round_}"):
            messages = strategy.configure_train(round_, program.arrays, program.train_config, self)
            replies = list(self.send_and_receive(messages))
            count, errors = len(replies), [reply.error.reason or "" for reply in replies if reply.has_error()]
            arrays, trained = strategy.aggregate_train(round_, replies)
            metrics = {"training": trained}
            if arrays is not None:
                program.arrays = arrays
            if evaluate:
                messages = strategy.configure_evaluate(round_, program.arrays, program.evaluate_config, self)
                metrics["evaluation"] = strategy.aggregate_evaluate(round_, self.send_and_receive(messages))
        return Outcome(arrays is not None, count - len(errors), errors, metrics)

    def get_node_ids(self) -> Iterable[int]:
        before, self._polled_at = self._polled_at, time.monotonic()
        self._polls = self._polls + 1 if self._polled_at - before > _POLL_S else 0
        if self._polls >= _MOST_POLLS:
            raise InputError(
                f"data.clients: your code waits for more nodes than the {len(self.node_ids)} that there are. "
                "Raise data.clients, or lower the strategy's minimum of nodes."
            )
        return list(self.node_ids)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        sent, self._polls = list(messages), 0
        if self.population.dropout and sent and trains(kind_of(sent[0])):
            draws = numpy_rng(*self.name, "dropout", self.round, self._calls).random(len(sent))
            sent = [message for message, draw in zip(sent, draws, strict=True) if draw >= self.population.dropout]
        try:
            return self.deliver(sent)
        finally:
            if self._server_streams:
                streams.restore(self._server_streams)
                self._server_streams = None

    def deliver(self, messages: list[Message]) -> list[Message]:
        return [self.answer(message, self.context(message.metadata.dst_node_id)) for message in messages]

    def answer(self, message: Message, context: Context, bare: ClientAppCallable | None = None) -> Message:
        """A client's reply. `bare` takes the place of its own function, inside its mods."""
        kind = kind_of(message)
        if not (bare := bare or self.function_for(kind)):
            error = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, f"the clients have no function for {kind} messages")
            return Message(error, reply_to=message)
        self._server_streams = self._server_streams or streams.capture()
        self._calls += 1
        self.stream = (*self.name, "client", self.round, self._calls)
        streams.reseed(self.stream)
        with users_code(f"the client of partition {context.node_config['partition-id']}, in round {self.round}"):
            return copied_message(self.clients(copied_message(message), context, bare))

    def function_for(self, kind: str) -> ClientAppCallable | None:
        return self.clients.functions.get(kind) or self.functions.get(kind)

    def new_context(self, node: int) -> Context:
        context = super().new_context(node)
        context.run_config = dict(self.population.run_config)
        if state := self._states.get(self.node_ids.index(node)):
            context.state = copied(state)
        return context

    def client_states(self) -> dict[int, RecordDict]:
        changed = {self.node_ids.index(node): context.state for node, context in self.contexts.items()}
        return {partition: copied(state) for partition, state in {**self._states, **changed}.items() if state}


@contextmanager
def running_users_code(shown: bool) -> Iterator[None]:
    """Standard output is kept for the result, so what the code prints goes to stderr, or in replays nowhere."""
    with (
        Path(os.devnull).open("w", encoding="utf-8") as nowhere,
        redirect_stdout(sys.stderr if shown else nowhere),
        streams.own_streams(),
        quiet_flower(),
        torch.enable_grad(),
    ):
        yield

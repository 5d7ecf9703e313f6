"""The simulator as a Flower Strategy and ClientApp. They only carry messages to and from its `Federation`."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MessageType, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import Tensor

from fedsemi.core.errors import AuditError
from fedsemi.core.mechanism import Sums
from fedsemi.simulator.flower.grid import InProcessGrid, quiet_flower
from fedsemi.simulator.system import State
from fedsemi.simulator.training import Federation


class FederationStrategy(Strategy):
    """Continues from `state`, and hands each new state to `on_round`. `nodes` lists node ids by partition."""

    def __init__(
        self, federation: Federation, state: State, nodes: Sequence[int], on_round: Callable[[State], None]
    ) -> None:
        self.federation, self.state, self.nodes, self.on_round = federation, state, nodes, on_round
        self._cohort: list[int] = []
        self._sent = RecordDict()

    def train(self, grid: Grid) -> None:
        rounds = self.federation.system.mechanism.training.rounds - self.state.round
        self.start(grid, to_record(self.state.parameters), num_rounds=rounds)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        round_ = self.state.round + 1
        config = ConfigRecord({"round": round_, **self.federation.config(self.state)})
        content = self._sent = RecordDict({"arrays": arrays, "config": config})
        self._cohort = self.federation.cohort(round_)
        return [Message(content, self.nodes[client], MessageType.TRAIN) for client in self._cohort]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        self.state = self.federation.finish_round(self.state, self._in_order(replies))
        self._sent.clear()
        self.on_round(self.state)
        return to_record(self.state.parameters), None

    def _in_order(self, replies: Iterable[Message]) -> Iterator[Sums]:
        """Of the clients, so that the sum does not depend on who replies first. Only an early reply is held."""
        held, awaited, device = {}, deque(self._cohort), self.state.parameters.device
        for reply in replies:
            if reply.has_error():
                raise AuditError(f"A client failed in round {self.state.round + 1}: {reply.error.reason}")
            metrics: Any = reply.content["metrics"]
            vector = from_record(reply.content.array_records["arrays"], device)
            # A RecordDict that was read refers to itself, so its arrays would wait for the garbage collector.
            del reply.content["arrays"]
            held[metrics["client"]] = Sums(vector, vector.new_tensor([metrics["tally"]]))
            del reply, vector
            while awaited and awaited[0] in held:
                yield held.pop(awaited.popleft())
        yield from (held[client] for client in sorted(held))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Clients' metrics would be released without noise, so none are asked for."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return None

    def summary(self) -> None:
        pass


def train_as_client(federation: Federation, message: Message, context: Context) -> Message:
    client = int(context.node_config["partition-id"])
    config: dict[str, Any] = dict(message.content.config_records["config"])
    parameters = from_record(message.content.array_records["arrays"], federation.system.device)
    sums = federation.message(client, config.pop("round"), parameters, config)
    metrics = MetricRecord({"client": client, "tally": float(sums.tally)})
    return Message(RecordDict({"arrays": to_record(sums.vector), "metrics": metrics}), reply_to=message)


def train_through_flower(federation: Federation, state: State, on_round: Callable[[State], None]) -> None:
    app = ClientApp()
    app.train()(lambda message, context: train_as_client(federation, message, context))
    grid = InProcessGrid(app, len(federation.clients), federation.threads)
    with quiet_flower():
        FederationStrategy(federation, state, grid.node_ids, on_round).train(grid)


def to_record(vector: Tensor) -> ArrayRecord:
    return ArrayRecord({"parameters": Array(vector.cpu().numpy())})


def from_record(record: ArrayRecord, device: torch.device) -> Tensor:
    return torch.as_tensor(record["parameters"].numpy(), device=device)

"""The built-in system as a Flower Strategy and ClientApp. They only carry messages to the engine's functions."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MessageType, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import Tensor

from fedsemi.errors import AuditError
from fedsemi.simulator.loop_trainer import LoopTrainer
from fedsemi.simulator.mechanisms.base import Sums
from fedsemi.simulator.system import State, System
from fedsemi.core.updates import Updates
from fedsemi.simulator.flower.grid import InProcessGrid, quiet_flower

# Of a mechanism's memory, all that clients may see.
_PUBLIC_MEMORY = ("clip_norm",)


class SystemStrategy(Strategy):
    """Continues from `state`, and hands each new state to `on_round`. `nodes` lists node ids by partition."""

    def __init__(self, system: System, state: State, nodes: Sequence[int], on_round: Callable[[State], None]) -> None:
        self.system, self.state, self.nodes, self.on_round = system, state, nodes, on_round

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        round_ = self.state.round + 1
        cohort = self.system.sampler.draw(round_, 1, self.system.rng("trunk cohort", round_))
        public = {name: float(self.state.mechanism[name]) for name in _PUBLIC_MEMORY if name in self.state.mechanism}
        content = RecordDict({"arrays": arrays, "config": ConfigRecord({"round": round_, **public})})
        return [
            Message(content, self.nodes[client], MessageType.TRAIN)
            for client in cohort.clients[cohort.replied].tolist()
        ]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        contents = []
        for reply in replies:
            if reply.has_error():
                raise AuditError(f"A client failed in round {self.state.round + 1}: {reply.error.reason}")
            contents.append(reply.content)
        vector, tally = torch.zeros_like(self.state.parameters), self.state.parameters.new_zeros(1)
        # In the clients' order, so that the sum does not depend on who replies first.
        for content in sorted(contents, key=lambda content: float(content["metrics"]["client"])):  # type: ignore[arg-type]
            vector += from_record(content.array_records["arrays"], self.system.device)
            tally += content["metrics"]["tally"]  # type: ignore[arg-type]
        rng = self.system.rng("trunk server", self.state.round + 1)
        self.state = self.system.finish_round(self.state, Sums(vector, tally), rng)
        self.on_round(self.state)
        return to_record(self.state.parameters), None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Clients' metrics would be released without noise, so none are asked for."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return None

    def summary(self) -> None:
        pass


def train_as_client(system: System, message: Message, context: Context) -> Message:
    client, config = int(context.node_config["partition-id"]), message.content.config_records["config"]
    rng = system.rng("trunk client", str(config["round"]), client)
    parameters = from_record(message.content.array_records["arrays"], system.device)
    memory = {name: parameters.new_tensor([[config[name]]]) for name in _PUBLIC_MEMORY if name in config}
    # Opacus is the reference for DP-SGD, so the trunk's clients use it whatever the model.
    local = replace(system.local, trainer=LoopTrainer(system.model)) if system.local.privacy else system.local
    seat = torch.tensor([[client]], device=system.device)
    table = local.updates(parameters, system.clients, seat[0], rng)
    updates = Updates.packed(table, torch.ones_like(seat, dtype=torch.bool), system.clients.sizes[seat])
    sums = system.mechanism.contribute([updates], system.model.size, memory, rng)
    metrics = MetricRecord({"client": client, "tally": float(sums.tally)})
    return Message(RecordDict({"arrays": to_record(sums.vector), "metrics": metrics}), reply_to=message)


def client_app(system: System) -> ClientApp:
    app = ClientApp()
    app.train()(lambda message, context: train_as_client(system, message, context))
    return app


def train_trunk(system: System, state: State, last: int, on_round: Callable[[State], None]) -> None:
    grid = InProcessGrid(client_app(system), len(system.clients))
    with quiet_flower():
        strategy = SystemStrategy(system, state, grid.node_ids, on_round)
        strategy.start(grid, to_record(state.parameters), num_rounds=last - state.round)


def to_record(vector: Tensor) -> ArrayRecord:
    return ArrayRecord({"parameters": Array(vector.cpu().numpy())})


def from_record(record: ArrayRecord, device: torch.device) -> Tensor:
    return torch.as_tensor(record["parameters"].numpy(), device=device)

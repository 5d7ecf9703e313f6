"""The clients of an audited strategy: a ClientApp taken apart at its mods, and fedsemi's own train function."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from flwr.app import ArrayRecord, Context, Message, MessageType, MetricRecord, RecordDict
from flwr.client.mod.utils import make_ffn
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable, Mod
from torch import Tensor

from fedsemi.core.errors import AuditError, InputError
from fedsemi.core.rng import Rng
from fedsemi.core.shards import Shards
from fedsemi.flower.records import WEIGHT_KEY, Layout
from fedsemi.models.model import Model
from fedsemi.simulator.evaluation import evaluate
from fedsemi.simulator.system import System

TRAIN = f"{MessageType.TRAIN}.default"
_WRAPPER = make_ffn(ClientApp(), [lambda message, context, call_next: message]).__code__
_BARE_LIFESPAN = ClientApp()._lifespan


def kind_of(message: Message) -> str:
    """The name under which a ClientApp registers this message's function."""
    kind = message.metadata.message_type
    return kind if "." in kind else f"{kind}.default"


def trains(kind: str) -> bool:
    return kind.partition(".")[0] == MessageType.TRAIN


def record_of(model: Model, parameters: Tensor) -> ArrayRecord:
    return ArrayRecord(model.named(parameters[0]))


@dataclass(frozen=True)
class ClientSide:
    """By kind of message, the mods and the bare function within them."""

    mods: dict[str, Sequence[Mod]]
    functions: dict[str, ClientAppCallable] = field(default_factory=dict)
    lifespan: Callable[[Context], AbstractContextManager[None]] | None = None

    @classmethod
    def of(cls, app: ClientApp) -> "ClientSide":
        if app._call is not None:
            raise InputError(
                "flower.app: its ClientApp is built on client_fn, Flower's legacy API, which cannot be audited. "
                "Move to the Message API, with @app.train()."
            )
        if type(app).__call__ is not ClientApp.__call__:
            raise InputError("flower.app: its ClientApp overrides __call__, which replays would skip. Use a mod.")
        mods: dict[str, list[Mod]] = {}
        functions = {}
        for kind, function in app._registered_funcs.items():
            # Flower composes the mods into the function as it is decorated.
            while getattr(function, "__code__", None) is _WRAPPER:
                wrapped = inspect.getclosurevars(function).nonlocals
                mods.setdefault(kind, []).append(wrapped["_mod"])
                function = wrapped["_ffn"]
            functions[kind] = function
        return cls(dict(mods), functions, None if app._lifespan is _BARE_LIFESPAN else app._lifespan)

    def surrounds(self, kind: str) -> bool:
        """Whether any of the user's code runs around the bare function."""
        return bool(self.mods.get(kind) or self.lifespan)

    def __call__(self, message: Message, context: Context, bare: ClientAppCallable) -> Message:
        with (self.lifespan or _BARE_LIFESPAN)(context):
            return make_ffn(bare, list(self.mods.get(kind_of(message), ())))(message, context)


@dataclass(frozen=True)
class OwnClients:
    """fedsemi's clients. They answer as those of Flower's quickstart do, with weights and metrics."""

    system: System
    shards: Shards

    @property
    def functions(self) -> dict[str, ClientAppCallable]:
        return {TRAIN: self.train, f"{MessageType.EVALUATE}.default": self.evaluate}

    def parameters_of(self, record: ArrayRecord) -> Tensor:
        tensors = record.to_torch_state_dict()
        return self.system.model.flat(tensors).to(self.system.device, torch.float32)[None]

    def train(self, message: Message, context: Context) -> Message:
        system, (client, parameters) = self.system, self._received(message, context)
        rng = Rng(system.device, int(torch.randint(2**62, ())), "own client")
        update = system.local.updates(parameters, self.shards, torch.tensor([client], device=system.device), rng)
        metrics = self._metrics(client, parameters, "train_loss")
        content = RecordDict({"arrays": record_of(system.model, parameters + update), "metrics": metrics})
        return Message(content, reply_to=message)

    def evaluate(self, message: Message, context: Context) -> Message:
        metrics = self._metrics(*self._received(message, context), "eval_loss")
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    def _received(self, message: Message, context: Context) -> tuple[int, Tensor]:
        layout = Layout({name: tuple(shape) for name, shape in self.system.model.shapes.items()})
        record = layout.model_in(message.content)
        if len(layout.shared(record)) < len(layout.shapes):
            raise AuditError(
                f"Your strategy sent a client no record with the model's arrays, {layout.shapes}. "
                "To audit it with clients of your own, use flower.app."
            )
        return int(context.node_config["partition-id"]), self.parameters_of(record)

    def _metrics(self, client: int, parameters: Tensor, loss_key: str) -> MetricRecord:
        shards = self.shards
        rows = shards.rows[shards.offsets[client] : shards.offsets[client + 1]].cpu().numpy()
        with torch.no_grad():
            loss = evaluate(self.system, parameters, shards, rows, f"of client {client}").loss
        return MetricRecord({loss_key: loss, WEIGHT_KEY: len(rows)})

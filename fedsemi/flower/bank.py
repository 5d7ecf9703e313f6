"""What the clients' bare functions reply in one round of the trunk. Their mods run afresh in every replay."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from fedsemi.core.errors import AuditError
from fedsemi.flower import streams
from fedsemi.flower.clients import trains
from fedsemi.flower.deployment import Deployment
from fedsemi.flower.records import Layout, Vector, copied, copied_message, same_arrays, weight_in
from fedsemi.flower.trunk import Start
from fedsemi.simulator.honest import STORED_VALUES

_MOST_TRAINED = 256
_MOST_EVALUATED = 16
_REPEATED = 3


@dataclass(frozen=True)
class Entry:
    reply: Message
    received: ArrayRecord
    state: RecordDict
    """The records that the function wrote to `context.state`."""
    generators: streams.States
    """The global generators as the function left them, if it seeds them: its mods draw from them next."""
    weight: float = 0.0
    """As the server sees it, after the mods."""

    def model(self, layout: Layout) -> ArrayRecord:
        return layout.model_in(self.reply.content) if self.reply.has_content() else ArrayRecord()

    def update(self, layout: Layout, sends_weights: bool) -> Vector:
        model = self.model(layout)
        origin = {name: array for name, array in self.received.items() if sends_weights and name in model}
        return layout.flat(model) - layout.flat(origin)


@dataclass(frozen=True)
class Bank:
    entries: dict[str, list[Entry]]
    """By kind of message and partition. In a large population, the first partitions stand in for the rest."""
    kind: str
    """Of the messages that ask for training."""
    updates: Vector
    sends_weights: bool
    """Whether a reply holds the trained weights, or else only their change."""
    repeats: bool
    """Whether the train function gives the same reply whatever the randomness."""
    seeded: frozenset[str]

    def entry(self, kind: str, partition: int) -> Entry:
        return self.entries[kind][partition % len(self.entries[kind])]

    def update(self, partition: int) -> Vector:
        return np.asarray(self.updates[partition % len(self.updates)])

    def as_weights(self, layout: Layout) -> "Bank":
        updates = [entry.update(layout, True).astype(np.float32) for entry in self.entries[self.kind]]
        return replace(self, updates=np.stack(updates), sends_weights=True)


@dataclass(frozen=True)
class Teller:
    """Asks clients for their replies to the trunk's messages."""

    start: Start
    sent: dict[str, Message]
    functions: dict[str, ClientAppCallable]
    seed: int

    @property
    def kind(self) -> str:
        return next(filter(trains, self.sent))

    def bank(self) -> Bank:
        nodes, layout = self.start.population.nodes, self.start.layout
        trained = range(min(nodes, _MOST_TRAINED, max(STORED_VALUES // layout.size // 2, _MOST_EVALUATED)))
        entries = {
            kind: self.ask(kind, trained if trains(kind) else trained[:_MOST_EVALUATED], "bank") for kind in self.sent
        }
        pairs = list(zip(entries[self.kind], self.ask(self.kind, trained[:_REPEATED], "again"), strict=False))
        seeded = frozenset.intersection(*(streams.alike(one.generators, other.generators) for one, other in pairs))
        repeats = all(same_arrays(one.model(layout), other.model(layout)) for one, other in pairs)
        sends_weights = self._sends_weights(entries[self.kind])
        updates = np.stack([entry.update(layout, sends_weights).astype(np.float32) for entry in entries[self.kind]])
        kept = {
            kind: [replace(entry, generators={name: entry.generators[name] for name in seeded}) for entry in asked]
            for kind, asked in entries.items()
        }
        return Bank(kept, self.kind, updates, sends_weights, repeats, seeded)

    def ask(self, kind: str, partitions: Iterable[int], purpose: str) -> list[Entry]:
        start, grid = self.start, self._grid(kind, purpose)
        function, sent = grid.function_for(kind), self.sent[kind]
        entries: list[Entry] = []

        def record(message: Message, context: Context) -> Message:
            assert function is not None
            received, before = start.layout.model_in(copied(message.content)), copied(context.state)
            if entries and same_arrays(received, entries[0].received):
                received = entries[0].received
            reply = function(message, context)
            written = RecordDict({key: item for key, item in context.state.items() if before.get(key) != item})
            entries.append(Entry(copied_message(reply), received, copied(written), streams.capture()))
            return reply

        for partition in partitions:
            node = grid.node_ids[partition]
            message, before = Message(sent.content, node, sent.metadata.message_type), len(entries)
            reply = grid.answer(message, grid.new_context(node), record)
            # A mod may answer without calling the function, or call it more than once.
            entry = entries[-1] if entries[before:] else Entry(reply, ArrayRecord(), RecordDict(), streams.capture())
            entries[before:] = [replace(entry, weight=weight_in(reply.content) if reply.has_content() else 0.0)]
        if trains(kind) and not any(entry.model(start.layout) for entry in entries):
            raise AuditError(
                f"In round {start.round} no train function replied with arrays of the model's names and shapes, "
                f"{start.layout.shapes}, so a client's update cannot be told. Encode or compress replies in a mod."
            )
        return entries

    def sends(self, partition: int, purpose: str, sends_weights: bool) -> Vector:
        """A client's update as it leaves its mods."""
        grid, sent, layout = self._grid(self.kind, purpose), self.sent[self.kind], self.start.layout
        node = grid.node_ids[partition]
        reply = grid.answer(Message(sent.content, node, sent.metadata.message_type), grid.new_context(node))
        return Entry(reply, layout.model_in(sent.content), RecordDict(), {}).update(layout, sends_weights)

    def _grid(self, kind: str, purpose: str) -> Deployment:
        start, name = self.start, (self.seed, purpose, self.start.round, kind)
        grid = Deployment(start.population, name, start.states)
        grid.round, grid.functions = start.round, self.functions
        grid.clients = start.checkpoint.restored(grid, name).clients
        return grid

    def _sends_weights(self, entries: Sequence[Entry]) -> bool:
        """Trained weights lie nearer to the received ones than to zero. From a model of zeros, no reply can tell."""
        layout = self.start.layout
        as_weights, as_changes = (
            sum(float(np.square(entry.update(layout, weights)).sum()) for entry in entries) for weights in (True, False)
        )
        return bool(self.functions) or as_weights <= as_changes

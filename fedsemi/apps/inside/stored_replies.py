"""What the clients' bare functions replied in the app's one real run. Their mods run afresh in every replay."""

from dataclasses import dataclass, field, replace

from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from fedsemi.apps.inside import streams
from fedsemi.apps.inside.records import arrays_of, copied, copied_message, record_in, same_model, shapes_of
from fedsemi.apps.protocol import Model

# Past this, a reply keeps its metrics and borrows another's arrays.
_MOST_BYTES = 2**26
_MOST_ENTRIES = 4096


@dataclass(frozen=True)
class Entry:
    reply: Message
    received: ArrayRecord
    state: RecordDict
    """The records that the function wrote to `context.state`."""
    generators: streams.States
    """The global generators as the function left them, if it seeds them: its mods draw from them next."""

    @classmethod
    def recorded(cls, message: Message, context: Context, function: ClientAppCallable) -> tuple["Entry", Message]:
        received, before = copied(record_in(message.content)), copied(context.state)
        reply = function(message, context)
        written = RecordDict({key: item for key, item in context.state.items() if before.get(key) != item})
        return cls(copied_message(reply), received, copied(written), streams.capture()), reply

    @property
    def trained(self) -> Model:
        content = self.reply.content if self.reply.has_content() else RecordDict()
        return arrays_of(record_in(content, shapes_of(arrays_of(self.received))))

    @property
    def is_idle(self) -> bool:
        """Whether it holds what was received, zeros, or no model."""
        trained = self.trained
        return same_model(trained, arrays_of(self.received)) or not any(values.any() for values in trained.values())

    def update(self, sends_weights: bool) -> Model:
        """Of the floating-point tensors."""
        received = arrays_of(self.received)
        return {
            name: values - received[name] if sends_weights else values
            for name, values in self.trained.items()
            if values.dtype.kind == "f" and name in received and received[name].shape == values.shape
        }

    def recalled(self, message: Message, context: Context) -> Message:
        if self.state:
            context.state.update(copied(self.state))
        streams.restore(self.generators)
        return Message(copied(self.reply.content) if self.reply.has_content() else self.reply.error, reply_to=message)


@dataclass
class StoredReplies:
    entries: dict[str, dict[int, dict[int, Entry]]] = field(default_factory=dict)
    """By kind of message, partition and round."""
    _bytes: int = 0
    _count: int = 0
    _last: dict[str, Entry] = field(default_factory=dict)

    def add(self, kind: str, partition: int, round_: int, entry: Entry) -> None:
        if self._count >= _MOST_ENTRIES and kind in self.entries:
            return
        last, state = self._last.get(kind), sum(record.count_bytes() for record in entry.state.array_records.values())
        if last and last.received == entry.received:
            entry = replace(entry, received=last.received)
        if self._bytes > _MOST_BYTES and last and last.reply.has_content() and entry.reply.has_content():
            entry.reply.content.update(last.reply.content.array_records)
            entry = replace(entry, received=last.received, state=last.state)
        elif entry.reply.has_content():
            records = [*entry.reply.content.array_records.values(), entry.received]
            self._bytes += state + sum(
                record.count_bytes() for record in records if not last or record is not last.received
            )
            self._last[kind] = entry
        self._count += 1
        self.entries.setdefault(kind, {}).setdefault(partition, {})[round_] = entry

    def entry(self, kind: str, partition: int, round_: int) -> Entry | None:
        """That of the nearest round. For a partition that has none, another stands in."""
        if not (partitions := self.entries.get(kind)):
            return None
        rounds = partitions.get(partition) or list(partitions.values())[partition % len(partitions)]
        return rounds.get(round_) or rounds[min(rounds, key=lambda other: abs(other - round_))]

    def keep_generators(self, seeded: frozenset[str]) -> None:
        self._last.clear()
        for partitions in self.entries.values():
            for rounds in partitions.values():
                for round_, entry in rounds.items():
                    kept = {name: state for name, state in entry.generators.items() if name in seeded}
                    rounds[round_] = replace(entry, generators=kept)

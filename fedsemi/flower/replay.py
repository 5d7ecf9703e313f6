"""Replaying rounds of a user's program, with the auditing client in one seat of the cohort."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from fedsemi.flower import streams
from fedsemi.flower.bank import Bank, Entry
from fedsemi.flower.clients import kind_of, trains
from fedsemi.flower.deployment import Deployment, Outcome
from fedsemi.flower.records import Vector, copied, copied_message, same_arrays, weight_key
from fedsemi.flower.trunk import Start

# Steps whose squares do not underflow in a norm.
_LEAST_STEP, _LEAST_HALF_STEP = 1e-15, 2**-11


@dataclass(frozen=True, eq=False)
class Cast:
    """Who sends what in one world. Both worlds of a trial differ in `update`, `trainer` and `swapped` alone."""

    host: int = 0
    """The partition whose state and metrics, and so whose weight, the auditing client has."""
    update: Vector | None = None
    """None is the null update."""
    swapped: tuple[str, ...] = ()
    """Two arrays that change places in the auditing client's reply."""
    others: Literal["trained", "null", "split", "copies"] = "trained"
    """`split`: every second one sends `lure`, the rest nothing. `copies`: all reply as the auditing client does."""
    lure: Vector | None = None
    other_metrics: bool = False
    live: bool = False
    """Every train function runs in every trial. The auditing client's then replaces `update`."""
    trainer: int | None = None
    """The partition that a live auditing client trains on. None is the null update."""


@dataclass(frozen=True)
class Played:
    models: list[Vector]
    """From the one before the first round."""
    outcomes: list[Outcome]
    seated: bool

    @property
    def steps(self) -> Vector:
        with np.errstate(invalid="ignore"):
            return np.diff(self.models, axis=0)


@dataclass(frozen=True)
class Replay:
    start: Start
    bank: Bank
    weight: int | None = None
    """What the auditing client reports in place of its host's `num-examples`."""
    nudged: bool = False
    """Whether a null update moves one coordinate by one ulp: Flower's clipping divides by the update's norm."""
    evaluates: bool = False
    """Whether evaluation runs between the rounds."""
    node: int | None = None
    """The auditing client's, if it has a seat only when the strategy samples that node."""

    def run(self, cast: Cast, rounds: int, name: streams.Name, evaluate: bool = False) -> Played:
        start = self.start
        grid = _Replaying(self, cast, name)
        program = start.checkpoint.restored(grid, name)
        streams.reseed(name)
        models, outcomes = [grid.decoded(program.arrays)], []
        for later in range(rounds):
            between = self.evaluates and later < rounds - 1
            outcomes.append(grid.play(program, start.round + later, evaluate or between))
            models.append(start.layout.released(program.arrays, grid.round))
        return Played(models, outcomes, grid.seat is not None)


@dataclass
class _Decoded:
    """The latest model that a client received. A cohort's members nearly always receive the same."""

    record: ArrayRecord = field(default_factory=ArrayRecord)
    vector: Vector | None = None


class _Replaying(Deployment):
    def __init__(self, replay: Replay, cast: Cast, name: streams.Name) -> None:
        super().__init__(replay.start.population, name, replay.start.states)
        self._replay, self._cast, self._bank, self._layout = replay, cast, replay.bank, replay.start.layout
        self._decoded = _Decoded()
        self.seat: int | None = None

    def deliver(self, messages: list[Message]) -> list[Message]:
        cast, audited = self._cast, self.round == self._replay.start.round
        if audited and self.seat is None:
            self.seat = self._seat_among([m.metadata.dst_node_id for m in messages if trains(kind_of(m))])
        replies, others = [], 0
        bare: ClientAppCallable
        for message in messages:
            kind, node = kind_of(message), message.metadata.dst_node_id
            if not self._bank.entries.get(kind):
                replies.append(self.answer(message, self.context(node)))
                continue
            if audited and (cast.others == "copies" or (node == self.seat and trains(kind))):
                # A context of its own: the node that lent the seat must not carry the canary into later rounds.
                context, bare = self.new_context(self.node_ids[cast.host]), self._auditor
            else:
                others += 1
                context, bare = self.context(node), self._honest(audited and others % 2 == 1)
            runs_code = cast.live or self.clients.surrounds(kind)
            replies.append(self.answer(message, context, bare) if runs_code else bare(message, context))
        return replies

    def _seat_among(self, nodes: list[int]) -> int | None:
        if self._replay.node is not None:
            return self._replay.node if self._replay.node in nodes else None
        own = self.node_ids[self._cast.host]
        return own if own in nodes else next(iter(nodes), None)

    def _honest(self, lured: bool) -> ClientAppCallable:
        def reply(message: Message, context: Context) -> Message:
            cast, kind, partition = self._cast, kind_of(message), int(context.node_config["partition-id"])
            if cast.live and trains(kind):
                return self._train(message, context)
            entry = self._bank.entry(kind, partition)
            answer = self._recall(entry, message, context)
            if kind != self._bank.kind or answer.has_error():
                return answer
            if cast.others != "trained":
                self._write(answer, message, cast.lure if lured else None)
            elif not same_arrays(self._layout.model_in(message.content), entry.received):
                self._write(answer, message, self._bank.update(partition))
            return answer

        return reply

    def _auditor(self, message: Message, context: Context) -> Message:
        cast, kind = self._cast, kind_of(message)
        reply = self._recall(self._bank.entry(kind, cast.host), message, context)
        if reply.has_error():
            return reply
        if trains(kind):
            self._write(reply, message, self._live_update(message) if cast.live else cast.update)
        if cast.swapped:
            record, partner = (
                self._layout.model_in(reply.content),
                dict(zip(cast.swapped, cast.swapped[::-1], strict=True)),
            )
            for name in [partner.get(name, name) for name in record]:
                record[name] = record.pop(name)
        if self._replay.weight or cast.other_metrics:
            self._report(reply.content)
        return reply

    def _report(self, content: RecordDict) -> None:
        key = weight_key(content)
        for metrics in content.metric_records.values():
            for name, value in metrics.items():
                if name == key:
                    metrics[name] = self._replay.weight or value
                elif self._cast.other_metrics:
                    metrics[name] = (2 * np.asarray(value) + 1).tolist()

    def _live_update(self, message: Message) -> Vector | None:
        """A null update keeps whatever noise the train function adds: two runs differ by that alone."""

        def trained(partition: int) -> Vector:
            reply = self._train(copied_message(message), self.new_context(self.node_ids[partition]))
            return self._layout.flat(self._layout.model_in(reply.content))

        if self._cast.trainer is not None:
            return trained(self._cast.trainer) - self._origin(message)
        noise = (trained(self._cast.host) - trained(self._cast.host)) / 2**0.5
        return noise if noise.any() else None

    def _train(self, message: Message, context: Context) -> Message:
        """On a stream of its own, so that the mods draw what they would around a banked reply."""
        function, around = self.function_for(kind_of(message)), streams.capture()
        assert function is not None
        self.stream = (*self.stream, "train")
        streams.reseed(self.stream)
        reply = function(message, context)
        streams.restore({kind: state for kind, state in around.items() if kind not in self._bank.seeded})
        return reply

    def _recall(self, entry: Entry, message: Message, context: Context) -> Message:
        if entry.state:
            context.state.update(copied(entry.state))
        if self.clients.surrounds(kind_of(message)):
            streams.restore(entry.generators)
        if entry.reply.has_error():
            return Message(entry.reply.error, reply_to=message)
        return Message(copied(entry.reply.content), reply_to=message)

    def _origin(self, message: Message) -> Vector:
        """What a reply holds if the update is null."""
        return self.decoded(self._layout.model_in(message.content) if self._bank.sends_weights else ArrayRecord())

    def decoded(self, record: ArrayRecord) -> Vector:
        if self._decoded.vector is None or not same_arrays(record, self._decoded.record):
            self._decoded = _Decoded(copied(record), self._layout.flat(record))
        assert self._decoded.vector is not None
        return self._decoded.vector

    def _write(self, reply: Message, message: Message, update: Vector | None) -> None:
        record, origin = self._layout.model_in(reply.content), self._origin(message)
        values = origin if update is None else origin + update
        if self._replay.nudged:
            shared = self._layout.shared(record)
            name = max(shared, key=lambda name: ("float" in record[name].dtype, record[name].shape))
            dtype, place = record[name].dtype, self._layout.places[name].start
            least = _LEAST_HALF_STEP if dtype == "float16" else _LEAST_STEP
            if update is None or np.abs(update).max() < least:
                values = values.copy()
                values[place] = origin[place] + max(float(np.spacing(np.abs(origin[place]).astype(dtype))), least)
        self._layout.write(record, values)

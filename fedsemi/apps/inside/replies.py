"""What a client's bare train function answers in a replay."""

from dataclasses import dataclass

import numpy as np
from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable

from fedsemi.apps.inside.gradient import Gradients
from fedsemi.apps.inside.records import arrays_of, moved, nudged, record_in, same_model, weight_in, write
from fedsemi.apps.inside.session import Session
from fedsemi.apps.inside.stored_replies import StoredReplies
from fedsemi.apps.protocol import Model, Survey, Way
from fedsemi.diagnosis.replayed import Sending, Vector

# Of the longest honest update: what a null gradient becomes for code that divides by its norm.
_LEAST_GRADIENT = 1e-4


@dataclass(frozen=True)
class Client:
    """One call of a client's function, inside its mods."""

    session: Session
    survey: Survey
    stored: StoredReplies
    way: Way
    message: Message
    context: Context
    function: ClientAppCallable

    @property
    def partition(self) -> int:
        return int(self.context.node_config["partition-id"])

    def recalled(self, partition: int) -> Message:
        entry = self.stored.entry(self.message.metadata.message_type, partition, self.session.round)
        return entry.recalled(self.message, self.context) if entry else self.function(self.message, self.context)

    def trained(self, partition: int) -> Message:
        """With this partition's own update."""
        if self.way.live:
            self.context.node_config["partition-id"] = partition
            return self.function(self.message, self.context)
        entry = self.stored.entry(self.message.metadata.message_type, partition, self.session.round)
        reply, received = self.recalled(self.partition), self._received()
        if entry and reply.has_content():
            model = entry.trained
            if self.way.sends_weights and not same_model(received, arrays_of(entry.received)):
                model = {name: received[name] + update for name, update in entry.update(True).items()}
            write(record_in(reply.content, self.survey.layout.shapes), model)
        return reply

    def honest(self, update: Vector | None) -> Message:
        """With a contrived update. A null one is always nudged: no code needs a round in which all send nothing."""
        return self.with_update(update, True) if self.way.live else self._replaced(self.partition, update, True)

    def auditing(self, sending: Sending) -> Message:
        reply = (
            self.with_update(sending.update, sending.nudged, sending.host)
            if sending.trainer is None
            else self.trained(sending.trainer)
        )
        if reply.has_error():
            return reply
        if sending.swapped:
            record = record_in(reply.content, self.survey.layout.shapes)
            partner = dict(zip(sending.swapped, sending.swapped[::-1], strict=True))
            for name in [partner.get(name, name) for name in record]:
                record[name] = record.pop(name)
        if self.way.weight and (found := weight_in(reply.content)):
            found[0][found[1]] = self.way.weight
        return reply

    def with_update(self, update: Vector | None, nudge: bool, host: int | None = None) -> Message:
        if self.way.entry == "reply":
            return self._replaced(self.partition if host is None else host, update, nudge)
        layout, function, received = self.survey.layout, self.survey.function, self._received()
        if self.way.entry == "added":
            reply = self.function(self.message, self.context)
        else:
            gradient = np.zeros(layout.size) if update is None else update / -function.gain
            gradient[0] += _LEAST_GRADIENT * function.longest / function.gain * (update is None and nudge)
            zeros = {name: np.zeros_like(received[name]) for name in layout.shapes if name in received}
            with Gradients(received, moved(layout, zeros, gradient)).replaced(function.may_cut and update is None):
                reply = self.function(self.message, self.context)
        if reply.has_content():
            model = arrays_of(record := record_in(reply.content, layout.shapes))
            if self.way.entry == "added" and update is not None:
                write(record, moved(layout, model, update))
            elif update is None and nudge:
                write(record, nudged(layout, model))
        return reply

    def _replaced(self, partition: int, update: Vector | None, nudge: bool) -> Message:
        layout, origin, reply = self.survey.layout, self._received(), self.recalled(partition)
        if reply.has_content():
            if not self.way.sends_weights:
                origin = {name: np.zeros_like(values) for name, values in origin.items()}
            if update is not None:
                origin = moved(layout, origin, update)
            write(
                record_in(reply.content, layout.shapes), nudged(layout, origin) if update is None and nudge else origin
            )
        return reply

    def _received(self) -> Model:
        return arrays_of(record_in(self.message.content, self.survey.layout.shapes))

"""Whether the app's train function bounds its update or adds noise, found by calling it after the run."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from flwr.app import Message, RecordDict

from fedsemi.apps.inside import streams
from fedsemi.apps.inside.gradient import Gradients
from fedsemi.apps.inside.launch import Leaving, Process
from fedsemi.apps.inside.loops import bare_function
from fedsemi.apps.inside.records import arrays_of, copied, copied_message, record_in
from fedsemi.apps.inside.session import Session
from fedsemi.apps.inside.stored_replies import Entry
from fedsemi.apps.protocol import Model, TrainFunction

# Gradients, as multiples of one that gives about the longest honest update.
_SMALL, _LARGE = 1e-2, 1e4
# An update that no gradient causes, and that lies this much along the model, is weight decay.
_DECAY_COSINE = 0.3
_AVERAGED_RUNS = 128
_EQUAL = 1e-5


@dataclass(frozen=True)
class Call:
    """What a bare train function was given."""

    message: Message
    state: RecordDict
    round: int


class Examination(Leaving):
    def __init__(self, process: Process, session: Session, calls: list[Call]) -> None:
        """`calls` are of the first round and the last."""
        super().__init__(process, session)
        self._calls, self._streams = calls, count()
        self._sends_weights = True

    def entry(self, call: Call, partition: int, stream: int | None = None) -> Entry:
        context = self.session.context(call.message.metadata.dst_node_id, partition)
        context.state = copied(call.state)
        name = (*self.session.name, "examination", next(self._streams) if stream is None else f"pair {stream}")
        streams.reseed(name)
        if stream is not None:
            self._held.reseed(name)
        try:
            with self.session.client._lifespan(context):  # type: ignore[attr-defined]
                function = bare_function(self.session.client, call.message.metadata.message_type)
                return Entry.recorded(copied_message(call.message), context, function)[0]
        except (Exception, SystemExit) as error:
            if stream is not None:
                raise
            self.failed(error, f"the client of partition {partition}, in round {call.round}")

    def budget(self, partition: int, rounds: int) -> int | None:
        """The turns after which the function sends nothing, by what it keeps in `context.state`. After `of`."""
        call = self._calls[0]
        for turn in range(rounds):
            try:
                entry = self.entry(call, partition, turn)
            except Exception:
                return turn
            if entry.is_idle:
                return turn or None
            call = replace(call, state=RecordDict({**call.state, **entry.state}))
        return None

    def of(self, lengths: dict[int, float], sends_weights: bool) -> tuple[TrainFunction, frozenset[str]]:
        """With the global generators that the function seeds. `lengths` are those of the partitions' updates."""
        self._sends_weights, self._held = sends_weights, streams.Held(self.process.held)
        # Noise is most of an update's length, so a client that alone adds it is the longest.
        host, call = max(lengths, key=lengths.__getitem__), self._calls[-1]
        # Training that does not survive other gradients cannot be entered.
        with suppress(Exception):
            null, gradients = self._with_gradient(call, host, {})
            if gradients.entered and self._is_entered(call, host, null):
                return self._with_torch(host, lengths[host], null, gradients)
        first = [self.entry(one, host) for one in self._calls]
        self._import_anew()
        second = [self.entry(one, host) for one in self._calls]
        variance = max(self._variance(*pair) for pair in zip(first, second, strict=True))
        longest, size = lengths[host], sum(values.size for values in first[-1].update(sends_weights).values())
        if variance * size > longest**2 / 4:
            longest = self._mean_length(call, host, variance, size)
        # Updates of different data are equally long only where they are clipped.
        clipped = sum(math.isclose(length, longest, rel_tol=_EQUAL) for length in lengths.values()) > 1
        function = TrainFunction(bound=longest if clipped else math.inf, longest=longest, variance=variance)
        return function, streams.alike(first[-1].generators, second[-1].generators)

    def _with_torch(
        self, host: int, longest: float, null: Entry, gradients: Gradients
    ) -> tuple[TrainFunction, frozenset[str]]:
        call, entered = self._calls[-1], frozenset(gradients.entered)
        gain = self._response(call, host, null, _SMALL * longest) / (_SMALL * longest)
        large, larger = (self._response(call, host, null, size * longest / gain) for size in (_LARGE**0.5, _LARGE))
        bound = math.inf if not larger <= _LARGE**0.25 * large else max(large, larger)
        may_cut = False
        with suppress(Exception):
            cut = self._with_gradient(call, host, {}, cut=True)[0]
            may_cut = norm(_less(cut.trained, null.trained, entered)) <= 1e-6 * longest
        nulls = [self._with_gradient(one, host, {}, cut=may_cut)[0] for one in self._calls[:-1]] + [null]
        variance = max(self._noise(one, entered) for one in nulls)
        other = self._with_gradient(call, host, {}, stream=1, cut=may_cut)[0]
        variance = max(variance, self._variance(null, other, entered))
        if variance:
            longest = max(norm(_less(self.entry(call, host, 0).trained, null.trained, entered)), 1e-12)
            if longest**2 > variance * sum(null.trained[name].size for name in entered):
                # The noise did not cancel, so it would be taken for the update.
                longest = min(longest, bound)
        function = TrainFunction(entered, gain, bound, longest, variance, gradients.steps, may_cut)
        return function, streams.alike(null.generators, other.generators)

    def _is_entered(self, call: Call, host: int, null: Entry) -> bool:
        """Opacus, for one, makes its own gradients and drops these."""
        return 0 < self._response(call, host, null, 1e-2) < math.inf

    def _with_gradient(
        self, call: Call, host: int, gradient: Model, stream: int = 0, cut: bool = False
    ) -> tuple[Entry, Gradients]:
        gradients = Gradients(arrays_of(record_in(call.message.content)), gradient)
        try:
            with gradients.replaced(cut):
                return self.entry(call, host, stream), gradients
        except Exception:
            if gradient or cut:
                raise
        # It divides by the norm of a null update.
        gradients = Gradients(gradients.received, _random(gradients.received, 1e-6))
        with gradients.replaced():
            return self.entry(call, host, stream), gradients

    def _response(self, call: Call, host: int, null: Entry, length: float) -> float:
        """How far a gradient of this length moves the reply. A function that rejects it bounds nothing by that."""
        try:
            entry, gradients = self._with_gradient(call, host, _random(arrays_of(null.received), length))
        except Exception:
            return math.inf
        return norm(_less(entry.trained, null.trained, gradients.entered))

    def _noise(self, null: Entry, entered: frozenset[str]) -> float:
        """The variance of what no gradient causes. Noise from a fixed seed or a secret is the same in two runs."""
        update = {name: values for name, values in null.update(self._sends_weights).items() if name in entered}
        model = {name: values for name, values in arrays_of(null.received).items() if name in update}
        along = sum(float(np.vdot(update[name], model[name])) for name in update)
        if norm(update) <= 1e-4 * norm(model) or abs(along) > _DECAY_COSINE * norm(update) * norm(model):
            return 0.0
        return norm(update) ** 2 / sum(values.size for values in update.values())

    def _variance(self, one: Entry, other: Entry, names: frozenset[str] | None = None) -> float:
        difference = _less(one.trained, other.trained, names or one.update(True).keys())
        return norm(difference) ** 2 / 2 / max(sum(values.size for values in difference.values()), 1)

    def _mean_length(self, call: Call, host: int, variance: float, size: int) -> float:
        """A lower limit on the length of the update under its noise."""
        total: Model = {}
        for _ in range(_AVERAGED_RUNS):
            update = self.entry(call, host).update(self._sends_weights)
            total = {
                name: total.get(name, 0) + values.astype(float) / _AVERAGED_RUNS for name, values in update.items()
            }
        left = variance / _AVERAGED_RUNS
        return math.sqrt(max(norm(total) ** 2 - left * (size + 4 * math.sqrt(4 * size)), 1e-24))

    def _import_anew(self) -> None:
        """Noise may come from a secret that a module drew as it was imported."""
        self.process.app.forget()
        streams.reseed((*self.session.name, "imported anew"))
        self.session.client = self.process.app.client()


def norm(model: Model) -> float:
    return math.hypot(*(float(np.linalg.norm(values.reshape(-1).astype(float))) for values in model.values()))


def _less(first: Model, second: Model, names: Collection[str]) -> Model:
    return {name: first[name].astype(float) - second[name] for name in first if name in names and name in second}


def _random(like: Model, length: float) -> Model:
    rng = np.random.default_rng(0)
    drawn = {name: rng.standard_normal(v.shape, "f4") for name, v in like.items() if v.dtype.kind == "f"}
    scale = length / norm(drawn)
    return {name: np.asarray(values * scale) for name, values in drawn.items()}

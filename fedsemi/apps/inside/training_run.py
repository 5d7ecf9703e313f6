"""The app's one real run, and the short one before it that reads its claim."""

import math
import pickle
import sys
import time
from collections.abc import Sequence
from itertools import islice
from typing import NoReturn

import numpy as np
from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable

from fedsemi.apps.dpsgd.protocol import FirstTraining
from fedsemi.apps.inside.claims import implied_nodes, watch_claims
from fedsemi.apps.inside.launch import Leaving, Process
from fedsemi.apps.inside.records import copied, copied_message, flat, same_model, shapes_of, weight_in
from fedsemi.apps.inside.session import Rehearsal, Session, trains
from fedsemi.apps.inside.stored_replies import Entry, StoredReplies
from fedsemi.apps.inside.train_function import Call, Examination, norm
from fedsemi.apps.inside.turns import Turns
from fedsemi.apps.protocol import Failure, Inspection, Model, Released, Survey, TrainFunction
from fedsemi.diagnosis.replayed import Layout

# An audit in so many dimensions is within 1% of one in any number, and holds little memory.
_MOST_COORDINATES = 2**15
_MANY_PARAMETERS = 100_000
_LEAST_UNSEEN, _MOST_PARTITIONS = 16, 256


class Inspector(Leaving):
    """Where a loop of Flower's says how long it runs, no client trains. Otherwise one does, for all."""

    def __init__(self, process: Process, session: Session, records: bool) -> None:
        """With `records`, one also does where the app imports Opacus."""
        super().__init__(process, session)
        self._claims, self._stored, self._releases = watch_claims(), StoredReplies(), 0
        self._staged, self._records, self._cohort = False, records, 1
        self._with_opacus: FirstTraining | None = None

    def cohort_drawn(self, partitions: Sequence[int]) -> None:
        self._cohort = max(self._cohort, len(partitions))

    def answered(self, reply: Message) -> None:
        self._staged |= trains(reply.metadata.message_type) and not self.session.trained

    def reply(self, message: Message, context: Context, function: ClientAppCallable) -> Message:
        session, kind = self.session, message.metadata.message_type
        if self._records and trains(kind) and session.round and "opacus" in sys.modules:
            from fedsemi.apps.inside.dpsgd.inspection import FirstCall

            self._records, first = False, FirstCall()
            self._stored.add(kind, 0, 0, Entry.recorded(copied_message(message), context, function)[0])
            self._with_opacus = first.found(self._cohort)
        if trains(kind) and session.round and (session.federation.rounds or (session.planned or 0) > 1):
            self._report(session.federation.rounds or session.planned or 0)
        if session.round and (entry := self._stored.entry(kind, 0, 0)):
            return entry.recalled(message, context)
        entry, reply = Entry.recorded(message, context, function)
        self._stored.add(kind, 0, 0, entry)
        return reply

    def released(self) -> None:
        self._releases += 1

    def ended(self) -> NoReturn:
        self._report(self._releases)

    def _report(self, rounds: int) -> NoReturn:
        session = self.session
        if not rounds:
            self.process.leave(Failure(_nothing_released(session), bad_input=True))
        # A wrapper's claim is on the sum, which is what the models show. It is used before any mod.
        claim = next(iter(self._claims), None)
        parameters = sum(values.size for values in session.model.values())
        strategy = type(session.strategy).__name__ if session.strategy else "a loop of its own"
        nodes = implied_nodes(session.strategy, session.federation.nodes)
        dear = not session.looped or self._staged or parameters > _MANY_PARAMETERS
        opacus = "opacus" in sys.modules, self._with_opacus
        reads = self.process.guard.record()
        self.process.leave(Inspection(rounds, parameters, strategy, claim, nodes, dear, reads, *opacus))


class Trainer(Leaving):
    examines = True
    """Whether the train function is called again after the run, to see what it does with an update."""

    def __init__(self, process: Process, session: Session) -> None:
        super().__init__(process, session)
        self._stored, self._calls = StoredReplies(), list[Call]()
        self._first: Model = {}
        self._turns, self._keeps_state, self._has_updated = Turns(), False, False
        self._claims, self._evaluates_another = watch_claims(), False
        self._clients_libraries: set[str] = set()
        self._rounds = self._messages = self._trainings = self._answered = 0
        self._largest, self._moved = 1e-6, False
        self._error: str | None = None

    def round_begins(self, rehearsal: Rehearsal | None) -> None:
        self._error, self._answered = None, 0
        if self.session.round == 1:
            self._first = self.session.model
            self.process.line.send(Released(0, self._first))

    def other_model_sent(self, model: Model) -> None:
        self._evaluates_another |= self.session.round > 0

    def playing(self, partition: int, kind: str) -> int | None:
        self._messages += trains(kind)
        return partition

    def reply(self, message: Message, context: Context, function: ClientAppCallable) -> Message:
        session, kind = self.session, message.metadata.message_type
        call = Call(copied_message(message), copied(context.state), session.round)
        loaded = len(sys.modules)
        entry, reply = Entry.recorded(message, context, function)
        self._clients_libraries.update(islice(reversed(sys.modules), max(len(sys.modules) - loaded, 0)))
        self._stored.add(kind, partition := int(context.node_config["partition-id"]), session.round, entry)
        if trains(kind) and (entry.received or entry.trained):
            self._turns.note(partition, session.round, idle := entry.is_idle)
            self._keeps_state, self._has_updated = self._keeps_state or bool(entry.state), self._has_updated or not idle
            self._trainings += bool(entry.trained)
            shows_training = bool(entry.trained) and not (idle and self._has_updated)
            if shows_training and (not self._calls or self._calls[-1].round < session.round):
                self._calls[1:] = [call]
        return reply

    def answered(self, reply: Message) -> None:
        if trains(reply.metadata.message_type):
            self._answered += reply.has_content()
            self._error = reply.error.reason if reply.has_error() else self._error

    def released(self) -> None:
        model, round_ = self.session.model, self.session.round
        if self._error is not None and not self._answered:
            self._stop(f"Every client replied with an error in round {round_}: {self._error}")
        if shapes_of(model) != shapes_of(self._first):
            self._stop(
                f"In round {round_} your code released the arrays {shapes_of(model)}, and the model before it had "
                f"{shapes_of(self._first)}. An audit needs the same names and shapes in every round."
            )
        largest = float(np.max([np.abs(values).max(initial=0) for values in _floats(model).values()], initial=0))
        if not math.isfinite(largest):
            self._stop(
                f"Training diverged: the global model after round {round_} is no longer finite, so there is no "
                "bound to report. Lower the learning rates."
            )
        self._rounds, self._largest = round_, max(self._largest, largest)
        self._moved = self._moved or not same_model(model, self._first)
        self.process.line.send(Released(round_, model))

    def ended(self) -> NoReturn:
        session, guard, stored = self.session, self.process.guard, self._stored
        if not self._rounds or not self._messages:
            self._stop(_nothing_released(session))
        if not self._calls:
            self._stop(
                f"No train function replied with arrays of the model's names and shapes, {shapes_of(self._first)}, so "
                "a client's update cannot be told. Encode or compress replies in a mod."
            )
        if not self._moved:
            self._stop(f"Your code released the same model in all {self._rounds} rounds: it aggregates no replies.")
        reads, writes, reads_back = guard.record(), guard.has_written(), guard.reads_back()
        libraries = [name for name in sys.modules if name not in self._clients_libraries]
        guard.go_offline()
        kind, own = self._calls[0].message.metadata.message_type, self.process.code.client is None
        examination = Examination(self.process, session, self._calls)
        # The heaviest client may be one that was never drawn.
        unseen = (
            one for one in range(min(session.federation.nodes, _MOST_PARTITIONS)) if one not in stored.entries[kind]
        )
        for partition in list(unseen)[: max(_LEAST_UNSEEN, self._trainings // 4) * self.examines]:
            stored.add(kind, partition, self._calls[-1].round, examination.entry(self._calls[-1], partition))
        latest = {one: _latest(rounds) for one, rounds in sorted(stored.entries[kind].items())[:_MOST_PARTITIONS]}
        latest = {partition: entry for partition, entry in latest.items() if entry.trained}
        as_weights, as_changes = (sum(norm(e.update(w)) for e in list(latest.values())[:8]) for w in (True, False))
        sends_weights = own or as_weights <= as_changes
        lengths = {partition: norm(entry.update(sends_weights)) for partition, entry in latest.items()}
        function, seeded = TrainFunction(longest=max(lengths.values())), frozenset[str]()
        budget = None
        if self.examines and not own:
            function, seeded = examination.of(lengths, sends_weights)
            # A client that is drawn at random may have more turns in another run than any had in this.
            if self._keeps_state and self._turns.most() < self._rounds:
                budget = examination.budget(max(lengths, key=lengths.__getitem__), self._rounds)
        layout = _layout(self._first, list(latest.values()), sends_weights)
        stored.keep_generators(seeded)
        weights = {one: weight_in(entry.reply.content) for one, entry in latest.items()}
        precision = max(float(np.finfo(self._first[name].dtype).eps) for name in layout.shapes)
        survey = Survey(
            rounds=self._rounds,
            layout=layout,
            stored=pickle.dumps(stored),
            weights={one: float(found[0][found[1]]) if found else 1.0 for one, found in weights.items()},  # type: ignore[arg-type]
            updates={one: flat(layout, entry.update(sends_weights)).astype("f4") for one, entry in latest.items()},
            sends_weights=sends_weights,
            function=function,
            idleness=self._turns.idleness(budget),
            looped=session.looped,
            evaluates_another=self._evaluates_another and session.looped,
            claims=list(dict.fromkeys(self._claims)),
            messages=self._messages / self._rounds,
            cohort=self._trainings / self._rounds,
            parameters=sum(values.size for values in self._first.values()),
            rounding=2.5 * max(precision, float(np.finfo("f4").eps)) * self._largest,
            libraries=libraries,
            clients_libraries=sorted(self._clients_libraries),
            writes=writes,
            reads_back=reads_back,
            reads=reads,
            downloads=guard.downloads(),
            seconds=time.process_time(),
        )
        self._leave(survey)

    def _leave(self, survey: Survey) -> NoReturn:
        self.process.leave(survey)

    def _stop(self, text: str) -> NoReturn:
        self.process.leave(Failure(text))


def _nothing_released(session: Session) -> str:
    if not session.round or session.looped:
        return "Your code asks no client to train on a model, so there is nothing to audit."
    return (
        "Your code sends its clients no model after the one that it starts with, so nothing is released that could "
        "be audited. Run two rounds or more, or have clients evaluate the last model."
    )


def _latest(rounds: dict[int, Entry]) -> Entry:
    """That is not idle, if there is one."""
    return next((rounds[one] for one in sorted(rounds, reverse=True) if not rounds[one].is_idle), rounds[max(rounds)])


def _floats(model: Model) -> Model:
    return {name: values for name, values in model.items() if values.dtype.kind == "f" and values.size}


def _layout(model: Model, entries: list[Entry], sends_weights: bool) -> Layout:
    """The tensors that training moves: no data reaches a frozen one, so it needs no noise."""
    floats, moved = _floats(model), set[str]()
    for entry in entries:
        if moved != floats.keys():
            moved |= {name for name, update in entry.update(sends_weights).items() if update.any()}
    shapes = {name: values.shape for name, values in floats.items() if name in moved} or shapes_of(floats)
    return Layout.sampled(shapes, _MOST_COORDINATES)

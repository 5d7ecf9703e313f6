"""The app's real run, with its training watched."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable

from fedsemi.apps.dpsgd.protocol import NO_CLIENT, Reported, Training, Watched
from fedsemi.apps.inside.dpsgd.accountants import Accountants
from fedsemi.apps.inside.dpsgd.provenance import Provenance
from fedsemi.apps.inside.dpsgd.replay import Replays
from fedsemi.apps.inside.dpsgd.watch import Batch, Listener, Step, Watch
from fedsemi.apps.inside.launch import Process
from fedsemi.apps.inside.records import arrays_of, record_in
from fedsemi.apps.inside.session import Session, trains
from fedsemi.apps.inside.training_run import Trainer
from fedsemi.apps.protocol import Survey
from fedsemi.stats.grouping import worth_of

# The first step of so many clients is replayed. The others are taken to do what their settings say.
_PROBED_CLIENTS = 64
# A record that is drawn this many standard errors more often than the rest is favoured.
_CLEARLY = 6.0
_SHIFTS = (1e-3, 20.0)


@dataclass
class _Client:
    training: Training = field(default_factory=Training)
    drawn: Counter[int] = field(default_factory=Counter)
    shares: float = 0.0
    """Of its records, summed over its batches."""
    gain: float = 1.0
    """Its first step's shift, over that which its settings give."""

    def measured(self) -> Training:
        rounds, mean = np.array(self.training.rounds), self.shares
        favoured = max(self.drawn.values(), default=0) - _CLEARLY * (mean**0.5 + 1)
        rate = max(mean, favoured) / len(rounds)
        shifts = self.gain * max(rate, 1) / np.maximum(self.training.settings, 1e-9)
        leak = worth_of(shifts.clip(*_SHIFTS), min(rate, 1))
        by_round = {round_: float(leak[rounds == round_].sum()) for round_ in sorted(set(self.training.rounds))}
        return replace(self.training, rate=self.training.rate or 1.0, leak=by_round)


class WatchedTrainer(Trainer, Listener):
    examines = False

    def __init__(self, process: Process, session: Session) -> None:
        super().__init__(process, session)
        self._watched, self._partition, self._clients = Watched(), NO_CLIENT, dict[int, _Client]()
        self._watch, self._provenances = Watch(self), defaultdict[int, Provenance](Provenance)
        Accountants(self._watched.answers, self._note)

    def reply(self, message: Message, context: Context, function: ClientAppCallable) -> Message:
        self._partition = int(context.node_config["partition-id"])
        provenance = self._provenances[self._partition]
        provenance.begin(arrays_of(record_in(message.content)))
        reply = super().reply(message, context, function)
        if trains(message.metadata.message_type) and reply.has_content():
            replied = (array for record in reply.content.array_records.values() for array in arrays_of(record).items())
            for name in provenance.unexplained(replied):
                self._watched.unprotected.setdefault(name, self.session.round)
        provenance.end()
        self._partition = NO_CLIENT
        self._watch.forget()
        return reply

    def stepped(self, optimizer: Any) -> None:
        self._provenances[self._partition].after_step(optimizer.params)

    def stepping(self, step: Step) -> None:
        client, setting = self._clients.setdefault(self._partition, _Client()), float(step.optimizer.noise_multiplier)
        if not client.training.rounds and len(self._clients) <= _PROBED_CLIENTS and setting:
            client.gain = setting * Replays(step, self.process.held).rough_shift()
        client.training.rounds.append(self.session.round)
        client.training.settings.append(setting)
        self._provenances[self._partition].before_step(step.optimizer.params)
        client.training.rate = max(client.training.rate, min(sum(map(_rate, _whole(step.batches))), 1.0))
        for batch in step.batches:
            client.drawn.update(map(int, batch.indices))
            client.shares += len(batch.indices) / len(batch.dataset)

    def _note(self, reported: Reported) -> None:
        self._watched.reported.setdefault(self._partition, []).append(reported)

    def _leave(self, survey: Survey) -> NoReturn:
        clients = {partition: one.measured() for partition, one in self._clients.items() if partition != NO_CLIENT}
        super()._leave(replace(survey, watched=replace(self._watched, clients=clients)))


def _whole(batches: list[Batch]) -> list[Batch]:
    """One for each that was split into parts."""
    return list({batch.place: batch for batch in batches}.values())


def _rate(batch: Batch) -> float:
    return float(np.mean(np.asarray(getattr(batch.sampler, "sample_rate", len(batch.indices) / len(batch.dataset)))))

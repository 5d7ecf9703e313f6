"""A start of the app in which one client trains, and its steps are scanned or paused at."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from numbers import Real
from typing import Any, NoReturn

from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable
from opacus.optimizers import AdaClipDPOptimizer
from opacus.utils.adaptive_clipping.adaptive_clipping_utils import DPTensorFastGradientAdaptiveClipping
from torch import Tensor

from fedsemi.apps.dpsgd.protocol import Draws, Fit, Opening, Records, ScannedStep, Settings, Source
from fedsemi.apps.inside import streams
from fedsemi.apps.inside.dpsgd.accountants import Accountants
from fedsemi.apps.inside.dpsgd.datasets import Contents, record_numbers
from fedsemi.apps.inside.dpsgd.forks import in_fork
from fedsemi.apps.inside.dpsgd.replay import Replays
from fedsemi.apps.inside.dpsgd.sampling import Sampling
from fedsemi.apps.inside.dpsgd.watch import Batch, Derived, Listener, Step, Watch
from fedsemi.apps.inside.launch import Leaving, Process
from fedsemi.apps.inside.replies import Client
from fedsemi.apps.inside.session import Session, trains
from fedsemi.apps.inside.stored_replies import StoredReplies
from fedsemi.apps.protocol import Failure, Follow, Install, Name, Open, PauseAtStep, Redraw

# Where each takes a fork, so many steps are probed, evenly spaced. The others are left out of the bound.
_MOST_FORKED = 1000
# Noise that repeats shows in the first steps of an epoch.
_NOISE_PLACES = 2
_NOTED_RECORDS = 16


def follow(process: Process, installed: Install, stored: StoredReplies, request: Follow | PauseAtStep) -> NoReturn:
    """In a new child of the root."""
    job = request.follow if isinstance(request, PauseAtStep) else request
    process.enter()
    process.guard.go_offline()
    session = Session(installed.federation, job.start.name, installed.survey.looped)
    if isinstance(request, PauseAtStep):
        _Pauser(process, session, installed, stored, job).pause_at = request.step
    else:
        {Open: _Opener, Redraw: _Redrawer, Follow: _Scanner}[type(job)](process, session, installed, stored, job)
    process.run(session, job.start.seeds_count)


class _Follower(Leaving, Listener):
    def __init__(
        self, process: Process, session: Session, installed: Install, stored: StoredReplies, job: Follow
    ) -> None:
        super().__init__(process, session)
        assert installed.survey.watched
        self._survey, self._stored, self._job = installed.survey, stored, job
        self._watch, self._accountants = Watch(self), Accountants(installed.survey.watched.answers)
        self._in_host, self._steps = False, 0

    def reply(self, message: Message, context: Context, function: ClientAppCallable) -> Message:
        client = Client(self.session, self._survey, self._stored, self._job.start.way, message, context, function)
        self._in_host = client.partition == self._job.host
        if not self._job.start.way.live and not (self._in_host and trains(message.metadata.message_type)):
            return client.recalled(client.partition)
        reply, self._in_host = function(message, context), False
        self._watch.forget()
        return reply

    def stepping(self, step: Step) -> None:
        if self._in_host:
            try:
                self._host_steps(step)
            except Exception as error:  # The app might catch it.
                self.failed(error, f"a replay of a step in round {self.session.round}")
            self._steps += 1

    def _host_steps(self, step: Step) -> None:
        raise NotImplementedError

    def _reseeder(self) -> Callable[[Name], None]:
        """For a fork."""
        held = streams.Held(self.process.held)

        def reseed(name: Name) -> None:
            held.reseed(name)
            streams.reseed(name)

        return reseed


class _Opener(_Follower):
    _seat: int | None = None

    def cohort_drawn(self, partitions: Sequence[int]) -> None:
        self._seat = next(iter(partitions), None) if self._seat is None else self._seat

    def playing(self, partition: int, kind: str) -> int | None:
        return self._job.host if partition == self._seat else partition

    def _host_steps(self, step: Step) -> NoReturn:
        noise = Replays(step, self.process.held).own_noise()
        records = Contents(step.batches[0].dataset, self._reseeder()).records() if step.batches else None
        self.process.leave(Opening(noise, records, _first_records(step)))

    def ended(self) -> NoReturn:
        self.process.leave(Opening(None, None))


class _Redrawer(_Follower):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._seen: list[tuple[int, Settings]] = []
        self.session.client_name = (*self.session.name, "redrawn")

    def _host_steps(self, step: Step) -> None:
        self._seen.append((self.session.round, _settings(step)))
        if len(self._seen) == self._job.steps:
            self.ended()

    def ended(self) -> NoReturn:
        self.process.leave(self._seen)


class _Scanner(_Follower):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._scanned: list[ScannedStep] = []
        self._fits: dict[object, Fit] = {}
        self._records: dict[str, Records] = {}
        self._draws: dict[str, Draws] = {}
        self._latest: tuple[object, Records, Draws] | None = None

    def _host_steps(self, step: Step) -> None:
        if self._steps == self._job.steps:
            self.ended()
        self._note_rate()
        optimizer, replays, batches = step.optimizer, Replays(step, self.process.held), step.batches
        hook = getattr(optimizer.step_hook, "__qualname__", None)
        kind = type(optimizer).__qualname__, hook, *vars(optimizer), *(one.shape for one in optimizer.params)
        fit = self._fits[kind] = self._fits.get(kind) or replays.fit()
        probed, source = None, None
        if not fit.own_code or not self._steps % -(self._job.steps // -_MOST_FORKED):
            probed = replays.probed(fit, with_noise=not batches or batches[0].place < _NOISE_PLACES)
        if batches:
            records, draws = self._measured(batches[0], float(probed.shifts[0]) if probed else 1.0)
            declared = bool(step.made and step.made.given.dataset is batches[0].dataset)
            places = sorted({one.place for one in batches})
            source = Source(records, draws, batches[0].epoch, tuple(places), _first_records(step), declared)
        stated, round_ = (float(optimizer.noise_multiplier), float(optimizer.max_grad_norm)), self.session.round
        scanned = ScannedStep(round_, fit, probed, source, *stated, None, _sized_by(step), _settings(step))
        self._scanned.append(scanned)

    def reply(self, message: Message, context: Context, function: ClientAppCallable) -> Message:
        reply = super().reply(message, context, function)
        self._note_rate()
        return reply

    def _note_rate(self) -> None:
        """An accountant hears of a step after it."""
        rate, self._accountants.rate = self._accountants.rate, None
        if self._scanned and rate is not None and self._scanned[-1].accounted_rate is None:
            self._scanned[-1] = replace(self._scanned[-1], accounted_rate=rate)

    def _measured(self, batch: Batch, shift: float) -> tuple[Records, Draws]:
        """Again whenever the sampler is another, or one of its settings is."""
        settings = [one for one in getattr(batch.sampler, "__dict__", {}).values() if isinstance(one, int | float)]
        state = batch.sampler, id(batch.dataset), self.session.round, settings

        def measure() -> tuple[str, Records | None, str, Draws | None]:
            reseed = self._reseeder()
            contents = Contents(batch.dataset, reseed)
            sampling = Sampling(
                batch.sampler, record_numbers(batch.dataset), (*self._job.start.name, "sampler"), reseed
            )
            records = None if contents.key in self._records else contents.records()
            return contents.key, records, sampling.key, None if sampling.key in self._draws else sampling.draws(shift)

        if not self._latest or self._latest[0] != state:
            contents, records, sampling, draws = in_fork(measure)
            self._records[contents] = records or self._records[contents]
            self._draws[sampling] = draws or self._draws[sampling]
            self._latest = state, self._records[contents], self._draws[sampling]
        return self._latest[1:]

    def ended(self) -> NoReturn:
        self._note_rate()
        self.process.leave(self._scanned)


def _settings(step: Step) -> Settings:
    optimizer = step.optimizer
    adapts = isinstance(optimizer, AdaClipDPOptimizer) or isinstance(step.ghost, DPTensorFastGradientAdaptiveClipping)
    own = ("expected_batch_size",) + ("max_grad_norm", "noise_multiplier") * (not adapts)
    found = [(name, getattr(optimizer, name, None)) for name in own]
    found += [item for group in optimizer.param_groups for item in group.items()]
    numbers = ((name, one.sum().item() if isinstance(one, Tensor) else one) for name, one in found)
    return frozenset((name, float(one)) for name, one in numbers if isinstance(one, Real))


def _first_records(step: Step) -> tuple[int, ...]:
    return tuple(islice((int(index) for batch in step.batches for index in batch.indices), _NOTED_RECORDS))


def _sized_by(step: Step) -> tuple[int, int | None, bool] | None:
    if not step.made or not step.batches:
        return None
    given, optimizer = step.made.given, step.optimizer
    in_use = step.batches[0].sampler in (given.batch_sampler, step.made.returned.batch_sampler)
    divides = optimizer.loss_reduction == "mean" and isinstance(optimizer.expected_batch_size, Derived)
    batch_size = given.batch_size if in_use else None
    return (len(step.batches[0].dataset), batch_size, divides) if batch_size or divides else None


class _Pauser(_Follower):
    pause_at: int

    def _host_steps(self, step: Step) -> None:
        """It returns only in a child, which goes on to a later step."""
        if self._steps != self.pause_at:
            return
        process, replays = self.process, Replays(step, self.process.held)
        process.line.send(None)
        while self._steps == self.pause_at:
            try:
                request = process.line.recv()
            except (EOFError, OSError):
                os._exit(0)
            if not isinstance(request, PauseAtStep):
                process.line.send(replays.releases(request))
                continue
            line = Connection(recv_handle(process.line))
            if streams.fork():
                line.close()
            else:
                process.line.close()
                process.line, self.pause_at = line, request.step

    def ended(self) -> NoReturn:
        self.process.leave(Failure(f"Run again, your code ended before step {self.pause_at + 1} of its client."))

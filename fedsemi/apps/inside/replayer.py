"""A start of the app that runs on stored replies, pauses, and replays."""

import gc
import os
import shutil
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn

import numpy as np
from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable

from fedsemi.apps.inside import streams
from fedsemi.apps.inside.launch import Leaving, Process
from fedsemi.apps.inside.records import arrays_of, copied, flat, record_in
from fedsemi.apps.inside.replies import Client
from fedsemi.apps.inside.session import Rehearsal, Session, trains
from fedsemi.apps.inside.stored_replies import StoredReplies
from fedsemi.apps.protocol import Attend, Batch, Failure, Install, Model, Name, Pause, Replay, Start
from fedsemi.core.errors import AuditError
from fedsemi.diagnosis.replayed import Played, Sending, Vector

# A replay is given up after so many seconds of work, and as many as the whole run took this many times over.
_LEAST_SECONDS, _MOST_RUNS = 10, 3
# The collector counts objects and not bytes, so it would leave many replays' copies of a model this large.
_COLLECTED_FROM = 2**18


class _Over(BaseException):
    """Ends a replay in place, whatever the app catches."""


@dataclass
class _Progress:
    """Of one replay."""

    job: Replay
    models: list[Vector] = field(default_factory=list)
    replied: set[int] = field(default_factory=set)
    seated: bool = False
    metrics: dict[str, Vector] = field(default_factory=dict)

    previous: Vector | float = 0.0

    def played(self, size: int, failure: str | None = None) -> Played:
        """A round that the run never reaches releases no step."""
        steps = np.zeros((self.job.rounds, size), "f4")
        with np.errstate(all="ignore"):
            for step, (before, after) in zip(steps, pairwise(self.models), strict=False):
                step[:] = after - before
        return Played(steps, self.previous, len(self.replied), self.seated, self.metrics, failure)


def serve_starts(process: Process, installed: Install, stored: StoredReplies, request: Pause) -> NoReturn:
    """In a new child of the root."""
    job = None
    if request.round == 0:
        process.line.send(None)
        while isinstance(job := _next_work(process), Pause):
            process.line.send(None)
    start = job.start if job else request.start
    assert start is not None
    process.enter()
    process.guard.go_offline()
    session = Session(installed.federation, start.name, installed.survey.looped)
    if isinstance(job, Attend):
        _Attendance(process, session, installed, stored, start).names = job.names
    elif start.way.record:
        from fedsemi.apps.inside.dpsgd.real_record import RecordReplayer

        RecordReplayer(process, session, installed, stored, start).aim(job or request)
    else:
        Replayer(process, session, installed, stored, start).aim(job or request)
    process.run(session, start.seeds_count)


def _next_work(process: Process, in_place: Any = None) -> Replay | Attend | Pause:
    """A paused run's life. It returns only in a child, with what that child is to do."""
    paused_runs: list[int] = []
    while True:
        try:
            request = process.line.recv()
        except (EOFError, OSError):
            os._exit(0)
        if isinstance(request, Pause):
            line = Connection(recv_handle(process.line))
            if not (pid := streams.fork()):
                process.line.close()
                process.line = line
                return request
            line.close()
            paused_runs = [pid, *(other for other in paused_runs if not os.waitpid(other, os.WNOHANG)[0])]
            continue
        assert isinstance(request, Batch)
        if request.in_place:
            process.line.send([in_place(job) for job in request.jobs])
            continue
        answers = []
        for job in request.jobs:
            ours, theirs = (Connection(end.detach()) for end in socket.socketpair())
            if not (pid := streams.fork()):
                process.line.close()
                process.line = theirs
                return job
            theirs.close()
            answers.append(_answer_of(ours, pid))
            if job.start and not process.shared_copy:
                for copy in process.scratch.glob(f"{pid}-*"):
                    shutil.rmtree(copy, ignore_errors=True)
        process.line.send(answers)


def _answer_of(line: Connection, pid: int) -> Any:
    answer = None
    with line, suppress(EOFError, OSError):
        answer = line.recv()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    return Failure(f"A replay of your code {ending} before its round had ended.") if answer is None else answer


class Replayer(Leaving):
    def __init__(
        self, process: Process, session: Session, installed: Install, stored: StoredReplies, start: Start
    ) -> None:
        super().__init__(process, session)
        self._survey, self._stored, self._start = installed.survey, stored, start
        self._pause_at: int | None = None
        self._progress: _Progress | None = None
        self._held: streams.Held | None = None
        self._in_place = False
        self._seat: int | None = None
        self._others = 0
        self._audited = self._absent = False
        self._before: Model = {}

    def aim(self, work: Replay | Pause) -> None:
        self._pause_at, self._progress = (work.round, None) if isinstance(work, Pause) else (None, _Progress(work))

    def round_begins(self, rehearsal: Rehearsal | None) -> None:
        session, self._seat, self._others, self._held = self.session, None, 0, self._held if self._in_place else None
        if not (self._progress and self._progress.models):
            # A collection reorders objects, and generators are seeded by their order. So none runs at any other time.
            gc.collect()
        while session.round == self._pause_at:
            self._held = self._held or streams.Held(self.process.held)
            self.process.line.send(None)
            work = _next_work(self.process, lambda job: self._rehearse(job, rehearsal))
            assert not isinstance(work, Attend)
            self.aim(work)
        if progress := self._progress:
            job = progress.job
            if session.round == job.round:
                self._begin(progress)
            elif session.round == job.round + job.rounds:
                self._finish(progress)
            elif session.round == 1 and not self._start.seeds_count:
                self._reseed((*self._start.name, "rounds"))
        self._before = session.model

    def _begin(self, progress: _Progress) -> None:
        job = progress.job
        signal.signal(signal.SIGPROF, self._overran)
        signal.setitimer(signal.ITIMER_PROF, _LEAST_SECONDS + _MOST_RUNS * self._survey.seconds)
        if job.name:
            self._reseed(job.name)
        gc.enable()
        if job.sending.redrawn:
            self.session.client_name = (*self.session.name, "redrawn")
        progress.models.append(flat(self._survey.layout, self.session.model))
        if job.start and self._before and not job.way.message:
            progress.previous = (progress.models[0] - flat(self._survey.layout, self._before)).astype("f4")

    def _overran(self, number: int, frame: object) -> NoReturn:
        self.failed(AuditError(f"Your code does not finish round {self.session.round} in a replay."), "")

    def _reseed(self, name: Name) -> None:
        (self._held or streams.Held(self.process.held)).reseed(name)
        streams.reseed(name)
        self.session.name = self.session.client_name = name

    def _rehearse(self, job: Replay, rehearsal: Rehearsal | None) -> Played | None:
        if self._survey.parameters > _COLLECTED_FROM:
            gc.collect()
        session, before = self.session, dict(vars(self.session))
        session.states = {partition: copied(state) for partition, state in session.states.items()}
        session.trained, self._in_place, self._seat, self._others = set(), True, None, 0
        self._pause_at = None
        progress = self._progress = _Progress(job)
        try:
            self._begin(progress)
            if rehearsal and self._held:
                rehearsal(self._held.shared() | {id(session): session})
        except _Over as over:
            return over.args[0]
        except (Exception, SystemExit) as error:
            # It may be the copying's. A fork will tell.
            return progress.played(self._survey.layout.size, self.process.failure(error, f"round {session.round}").text)
        finally:
            vars(session).update(before)
        return None

    @property
    def _sending(self) -> tuple[Sending | None, bool]:
        """Who sends what in this round, and whether the auditing client is among them."""
        if not self._progress or not self._progress.models:
            return self._start.returning, self._start.returning is not None
        return self._progress.job.sending, self.session.round == self._progress.job.round

    def cohort_drawn(self, partitions: Sequence[int]) -> None:
        sending, audited = self._sending
        if sending and audited and self._seat is None and partitions:
            self._seat = sending.host if sending.host in partitions else partitions[0]
            if self._progress and self._progress.models:
                self._progress.seated = True

    def playing(self, partition: int, kind: str) -> int | None:
        """The auditing client changes places with the client whose seat it takes."""
        sending, _ = self._sending
        if not sending or self._seat is None or not trains(kind):
            return partition
        if partition == self._seat:
            return None if sending.silent else sending.host
        return self._seat if partition == sending.host else partition

    def called(self, client: Callable[[], Message], context: Context) -> Message:
        """The auditing client keeps the state that a null update leaves.

        Under error feedback it would otherwise send the rest of the canary in later turns, which are not audited.
        """
        progress = self._progress
        if not (progress and progress.models and progress.job.rounds > 1 and self._sending[1]):
            return client()
        before, self._audited = copied(context.state), False
        reply = client()
        if self._audited and context.state != before:
            context.state, self._absent = before, True
            try:
                client()
            finally:
                self._absent = False
        return reply

    def reply(self, message: Message, context: Context, function: ClientAppCallable) -> Message:
        (sending, audited), progress = self._sending, self._progress
        way = progress.job.way if progress and progress.models else self._start.way
        client = Client(self.session, self._survey, self._stored, way, message, context, function)
        copies = sending is not None and audited and sending.others == "copies"
        if not trains(message.metadata.message_type) or not record_in(message.content, self._survey.layout.shapes):
            return client.recalled(sending.host if sending and copies else client.partition)
        if sending and audited and (copies or (client.partition == sending.host and self._seat is not None)):
            self._audited = True
            null = replace(sending, update=None, trainer=None, swapped=(), nudged=True)
            return client.auditing(null if self._absent else sending)
        if not sending or sending.others == "trained":
            return client.trained(client.partition)
        self._others += 1
        return client.honest(sending.other(self._others) if audited else None)

    def answered(self, reply: Message) -> None:
        progress = self._progress
        if progress and len(progress.models) == 1 and reply.has_content() and trains(reply.metadata.message_type):
            progress.replied.add(reply.metadata.src_node_id)
            if progress.job.way.message and self.session.partition_of(reply.metadata.src_node_id) == self._seat:
                sent = flat(self._survey.layout, arrays_of(record_in(reply.content, self._survey.layout.shapes)))
                progress.replied = {reply.metadata.src_node_id}
                progress.models.append(sent if progress.job.way.sends_weights else sent + progress.models[0])
                self._finish(progress)

    def metric(self, name: str, value: Any) -> None:
        if (progress := self._progress) and progress.job.metrics and self.session.round == progress.job.round:
            progress.metrics[name] = np.asarray(value)

    def other_model_sent(self, model: Model) -> None:
        if (progress := self._progress) and progress.models and progress.job.way.evaluated:
            progress.models.append(flat(self._survey.layout, model))
            self._finish(progress)

    def released(self) -> None:
        if (progress := self._progress) and progress.models and not progress.job.way.evaluated:
            model = flat(self._survey.layout, self.session.model)
            progress.models.append(progress.models[0] if progress.job.way.message else model)
            if len(progress.models) > progress.job.rounds and not progress.job.metrics:
                self._finish(progress)

    def ended(self) -> NoReturn:
        if not self._progress:
            self.process.leave(Failure(f"Run again, your code ended before round {self._pause_at}."))
        self._finish(self._progress)

    def failed(self, error: BaseException, where: str) -> NoReturn:
        if not self._progress:
            super().failed(error, where)
        self._finish(self._progress, self.process.failure(error, where).text)

    def _finish(self, progress: _Progress, failure: str | None = None) -> NoReturn:
        played = progress.played(self._survey.layout.size, failure)
        if self._in_place:
            raise _Over(played)
        self.process.leave(played)


class _Attendance(Replayer):
    """Notes whom the server draws in each round."""

    names: list[Name]

    def __init__(
        self, process: Process, session: Session, installed: Install, stored: StoredReplies, start: Start
    ) -> None:
        super().__init__(process, session, installed, stored, start)
        self._cohorts: list[set[int]] = []

    def round_begins(self, rehearsal: Rehearsal | None) -> None:
        if len(self._cohorts) == len(self.names):
            self.ended()
        gc.collect()
        self._reseed(self.names[len(self._cohorts)])
        self._cohorts.append(set())

    def cohort_drawn(self, partitions: Sequence[int]) -> None:
        if self._cohorts and self.session.unreleased:
            self._cohorts[-1].update(partitions)

    def ended(self) -> NoReturn:
        self.process.leave(self._cohorts + [set()] * (len(self.names) - len(self._cohorts)))

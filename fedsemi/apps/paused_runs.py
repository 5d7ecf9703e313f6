"""Running replays at an app's paused runs, in place where that gives exactly what a fork gives."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedsemi.apps.paused_steps import PausedSteps
from fedsemi.apps.process import Line, Root, raised
from fedsemi.apps.protocol import Attend, Batch, Follow, Install, Pause, Replay, Start
from fedsemi.diagnosis.replayed import Played

# Replays in place must equal this many forked ones before they are trusted.
_CHECKED = 2
# After so many in place, one more is checked: state outside the strategy may change slowly.
_RECHECKED_AFTER = 32
_PAUSED_BYTES = 2**29
_MOST_PAUSED = 24


@dataclass
class _Worker:
    """A fork of a paused run, in which replays may leave traces."""

    line: Line
    unchecked: int = 0


@dataclass
class _PausedRun:
    line: Line
    """Only ever forked."""
    idle: list[Line] = field(default_factory=list)
    workers: list[_Worker] = field(default_factory=list)
    checks: dict[Any, int | None] = field(default_factory=dict)
    """By kind of replay, how many were the same in place as forked. None once one was not."""
    users: int = 0

    def close(self) -> None:
        for line in (self.line, *self.idle, *(worker.line for worker in self.workers)):
            line.close()


class PausedRuns:
    """Threads may use it side by side."""

    def __init__(self, root: Root, installed: Install, in_place: bool = True) -> None:
        self._root, self._survey, self._in_place = root, installed.survey, in_place and installed.survey.looped
        self._paused_runs: dict[tuple[Any, ...], _PausedRun] = {}
        self._lock, self._warm = threading.RLock(), False
        self._most = int(np.clip(_PAUSED_BYTES // (40 * installed.survey.parameters), 2, _MOST_PAUSED))
        root.send(installed.survey.libraries)
        root.send(installed)
        self.steps = PausedSteps(root)
        if installed.survey.watched:
            self._warm = True
            root.send(installed.survey.clients_libraries)

    def replay(self, start: Start, jobs: Sequence[Replay]) -> list[Played]:
        """All of one round and one length, from the state that `start` reaches, or each from its own start."""
        first = jobs[0]
        self._import_for(first)
        if first.start:
            with self._paused(None, 0) as paused:
                return self._forked(paused, first.round, list(jobs))
        with self._paused(start, first.round) as paused:
            played = self._rehearsed(paused, list(jobs)) if self._in_place and not first.metrics else []
            return played or self._forked(paused, first.round, list(jobs))

    def rehearses(self, start: Start, round_: int) -> bool:
        """Whether replays of this round have so far run in place."""
        with self._paused(start, round_) as paused:
            return self._in_place and None not in paused.checks.values()

    def attend(self, jobs: list[Attend]) -> list[list[set[int]]]:
        with self._paused(None, 0) as paused:
            return self._forked(paused, 0, jobs)

    def answer(self, follow: Follow, where: str) -> Any:
        with closing(self._root.fork(follow)) as line:
            return line.receive(where)

    def _import_for(self, job: Replay) -> None:
        """What a train function imports as it runs, it would import again in every fork."""
        with self._lock:
            if not self._warm and (job.way.live or job.way.entry != "reply"):
                self._warm = True
                self._root.send(self._survey.clients_libraries)
                for key in [key for key, paused in self._paused_runs.items() if not paused.users]:
                    self._paused_runs.pop(key).close()

    @contextmanager
    def _paused(self, start: Start | None, round_: int) -> Iterator[_PausedRun]:
        returning = start and start.returning and start.returning.host
        lineage = start and (start.name, start.way.live, start.way.sends_weights, returning)
        with self._lock:
            paused = self._paused_runs.pop((lineage, round_), None)
            if not paused:
                earlier = [at for other, at in self._paused_runs if other == lineage and at < round_]
                parent = self._paused_runs[lineage, max(earlier)].line if earlier else self._root
                paused = _PausedRun(_ready(parent.fork(Pause(round_, start)), round_))
            self._paused_runs[lineage, round_] = paused
            paused.users += 1
            unused = [key for key, other in self._paused_runs.items() if not other.users]
            for key in unused[: max(len(self._paused_runs) - self._most, 0)]:
                self._paused_runs.pop(key).close()
        try:
            yield paused
        finally:
            with self._lock:
                paused.users -= 1

    def _clone(self, paused: _PausedRun, round_: int) -> Line:
        with self._lock:
            line = paused.line.fork(Pause(round_))
        return _ready(line, round_)

    def _forked(self, paused: _PausedRun, round_: int, jobs: Any) -> list[Any]:
        if not jobs:
            return []
        with self._lock:
            line = paused.idle.pop() if paused.idle else None
        line = line or self._clone(paused, 0 if jobs[0].start else round_)
        line.send(Batch(jobs))
        answers = line.receive(f"a replay of round {max(round_, 1)}")
        paused.idle.append(line)
        return list(map(raised, answers))

    def _rehearsed(self, paused: _PausedRun, jobs: list[Replay]) -> list[Played]:
        """Nothing, if replays in place cannot be trusted. The last are the ones checked, for any traces left."""
        first = jobs[0]
        kind = first.rounds, first.way, jobs[-1].sending.update is None
        if (checks := paused.checks.get(kind, 0)) is None:
            return []
        with self._lock:
            worker = paused.workers.pop() if paused.workers else None
        worker = worker or _Worker(self._clone(paused, first.round))
        worker.line.send(Batch(jobs, in_place=True))
        played = worker.line.receive(f"a replay of round {first.round}")
        worker.unchecked += len(jobs)
        last = range(len(jobs))[::-1][: max(_CHECKED - checks, worker.unchecked >= _RECHECKED_AFTER)]
        checked = sorted({*last, *[at for at, one in enumerate(played) if not one or one.failure][:1]})
        forked = self._forked(paused, first.round, [jobs[at] for at in checked])
        if None in played or not all(_same(one, played[at]) for one, at in zip(forked, checked, strict=True)):
            paused.checks[kind] = None
            worker.line.close()
            return []
        if paused.checks.get(kind, 0) is not None:
            paused.checks[kind] = checks + len(checked)
        worker.unchecked *= not last
        paused.workers.append(worker)
        return list(played)


def _ready(line: Line, round_: int) -> Line:
    line.receive(f"its run to round {max(round_, 1)}")
    return line


def _same(one: Played, other: Played) -> bool:
    return (one.failure is None) == (other.failure is None) and np.array_equal(one.steps, other.steps, equal_nan=True)

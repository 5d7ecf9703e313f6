"""Running replays at an app's stations, in place where that gives exactly what a fork gives."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedsemi.apps.process import Line, Root, raised
from fedsemi.apps.protocol import Attend, Batch, Install, Pause, Replay, Start
from fedsemi.diagnosis.bench import Played

# Replays in place must equal this many forked ones before they are trusted.
_CHECKED = 2
# After so many in place, one more is checked: state outside the strategy may change slowly.
_RECHECKED_AFTER = 32
_STATION_BYTES = 2**30
_MOST_STATIONS = 24


@dataclass
class _Worker:
    """A fork of a station, in which replays may leave traces."""

    line: Line
    unchecked: int = 0


@dataclass
class _Station:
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


class Stations:
    """Threads may use it side by side."""

    def __init__(self, root: Root, installed: Install, in_place: bool = True) -> None:
        self._root, self._survey, self._in_place = root, installed.survey, in_place and installed.survey.looped
        self._stations: dict[tuple[Any, ...], _Station] = {}
        self._lock, self._warm = threading.RLock(), False
        self._most = int(np.clip(_STATION_BYTES // (40 * installed.survey.parameters), 2, _MOST_STATIONS))
        root.send(installed.survey.libraries)
        root.send(installed)

    def replay(self, start: Start, jobs: Sequence[Replay]) -> list[Played]:
        """All of one round and one length, from the state that `start` reaches, or each from its own start."""
        first = jobs[0]
        self._import_for(first)
        if first.start:
            with self._station(None, 0) as station:
                return self._forked(station, first.round, list(jobs))
        with self._station(start, first.round) as station:
            played = self._rehearsed(station, list(jobs)) if self._in_place and not first.metrics else []
            return played or self._forked(station, first.round, list(jobs))

    def rehearses(self, start: Start, round_: int) -> bool:
        """Whether replays of this round have so far run in place."""
        with self._station(start, round_) as station:
            return self._in_place and None not in station.checks.values()

    def attend(self, jobs: list[Attend]) -> list[list[set[int]]]:
        with self._station(None, 0) as station:
            return self._forked(station, 0, jobs)

    def _import_for(self, job: Replay) -> None:
        """What a train function imports as it runs, it would import again in every fork."""
        with self._lock:
            if not self._warm and (job.way.live or job.way.entry != "reply"):
                self._warm = True
                self._root.send(self._survey.clients_libraries)
                for key in [key for key, station in self._stations.items() if not station.users]:
                    self._stations.pop(key).close()

    @contextmanager
    def _station(self, start: Start | None, round_: int) -> Iterator[_Station]:
        returning = start and start.returning and start.returning.host
        lineage = start and (start.name, start.way.live, start.way.sends_weights, returning)
        with self._lock:
            station = self._stations.pop((lineage, round_), None)
            if not station:
                earlier = [at for other, at in self._stations if other == lineage and at < round_]
                parent = self._stations[lineage, max(earlier)].line if earlier else self._root
                station = _Station(_ready(parent.fork(Pause(round_, start)), round_))
            self._stations[lineage, round_] = station
            station.users += 1
            unused = [key for key, other in self._stations.items() if not other.users]
            for key in unused[: max(len(self._stations) - self._most, 0)]:
                self._stations.pop(key).close()
        try:
            yield station
        finally:
            with self._lock:
                station.users -= 1

    def _clone(self, station: _Station, round_: int) -> Line:
        with self._lock:
            line = station.line.fork(Pause(round_))
        return _ready(line, round_)

    def _forked(self, station: _Station, round_: int, jobs: Any) -> list[Any]:
        if not jobs:
            return []
        with self._lock:
            line = station.idle.pop() if station.idle else None
        line = line or self._clone(station, 0 if jobs[0].start else round_)
        line.send(Batch(jobs))
        answers = line.receive(f"a replay of round {max(round_, 1)}")
        station.idle.append(line)
        return list(map(raised, answers))

    def _rehearsed(self, station: _Station, jobs: list[Replay]) -> list[Played]:
        """Nothing, if replays in place cannot be trusted. The last are the ones checked, for any traces left."""
        first = jobs[0]
        kind = first.rounds, first.way, jobs[-1].cast.update is None
        if (checks := station.checks.get(kind, 0)) is None:
            return []
        with self._lock:
            worker = station.workers.pop() if station.workers else None
        worker = worker or _Worker(self._clone(station, first.round))
        worker.line.send(Batch(jobs, in_place=True))
        played = worker.line.receive(f"a replay of round {first.round}")
        worker.unchecked += len(jobs)
        last = range(len(jobs))[::-1][: max(_CHECKED - checks, worker.unchecked >= _RECHECKED_AFTER)]
        checked = sorted({*last, *[at for at, one in enumerate(played) if not one or one.failure][:1]})
        forked = self._forked(station, first.round, [jobs[at] for at in checked])
        if None in played or not all(_same(one, played[at]) for one, at in zip(forked, checked, strict=True)):
            station.checks[kind] = None
            worker.line.close()
            return []
        if station.checks.get(kind, 0) is not None:
            station.checks[kind] = checks + len(checked)
        worker.unchecked *= not last
        station.workers.append(worker)
        return list(played)


def _ready(line: Line, round_: int) -> Line:
    line.receive(f"its run to round {max(round_, 1)}")
    return line


def _same(one: Played, other: Played) -> bool:
    return (one.failure is None) == (other.failure is None) and np.array_equal(one.steps, other.steps, equal_nan=True)

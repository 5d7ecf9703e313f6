"""Running replays at the steps of an app's Opacus optimiser."""

import threading

import numpy as np

from fedsemi.apps.process import Line, Root
from fedsemi.apps.protocol import PauseAtStep, StepReplays
from fedsemi.diagnosis.replayed import Vector

_MOST_PAUSED = 8


class PausedSteps:
    """Threads may use it side by side."""

    def __init__(self, root: Root) -> None:
        self._root, self._lock = root, threading.Lock()
        self._lines: dict[int, Line] = {}

    def replay(self, pause: PauseAtStep, jobs: StepReplays) -> Vector:
        where = f"a replay of step {pause.step + 1} of its client"
        with self._lock:
            if not (line := self._lines.pop(pause.step, None)):
                earlier = max((step for step in self._lines if step < pause.step), default=None)
                line = (self._root if earlier is None else self._lines[earlier]).fork(pause)
                line.receive(where)
            self._lines[pause.step] = line
            if len(self._lines) > _MOST_PAUSED:
                self._lines.pop(next(iter(self._lines))).close()
            line.send(jobs)
            return np.asarray(line.receive(where))

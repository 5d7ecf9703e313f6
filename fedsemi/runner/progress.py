"""Progress on stderr, and the same stages in the run's log."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from fedsemi.core.visible import visible
from fedsemi.core.workspace import Advance

logger = logging.getLogger("fedsemi")
logger.addHandler(logging.NullHandler())
# A log shows life as soon as a step is slow, and does not fill up.
_FIRST_LINE_S, _PLAIN_INTERVAL_S = 2.0, 10.0
# The time left follows the speed over this long, which must span several of the slowest steps.
_MEMORY_S = 600.0


class Progress:
    def __init__(self, shown: bool) -> None:
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, emoji=False)

    def say(self, message: str, level: int = logging.INFO) -> None:
        message = visible(message)
        logger.log(level, message)
        self._console.print(message, soft_wrap=True)

    @contextmanager
    def stage(self, title: str, total: float | None = None) -> Iterator[Advance]:
        """A bar on a terminal; elsewhere a line now and then. Without a total, both show the time so far."""
        title, drawn = visible(title), self._console.is_terminal and not self._console.quiet
        logger.info(title)
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True) if total else progress.TimeElapsedColumn(),
        )
        bar = progress.Progress(*columns, console=self._console, transient=True, speed_estimate_period=_MEMORY_S)
        task = bar.add_task(title, total=total)
        # A sample of nothing, so that the first step already gives a speed.
        bar.advance(task, 0)
        with bar if drawn else self._lines(bar.tasks[0]):
            yield lambda steps: bar.advance(task, steps)

    @contextmanager
    def _lines(self, task: progress.Task) -> Iterator[None]:
        if self._console.quiet:
            yield
            return
        self._console.print(task.description, soft_wrap=True)
        ended = threading.Event()

        def tell() -> None:
            wait = _FIRST_LINE_S
            while not ended.wait(wait):
                left, wait = task.time_remaining, _PLAIN_INTERVAL_S
                told = f"{task.percentage:.0f}%, about {left:,.0f} s left" if left else f"{task.elapsed:,.0f} s so far"
                self._console.print(f"  {told}")

        threading.Thread(target=tell, daemon=True).start()
        try:
            yield
        finally:
            ended.set()

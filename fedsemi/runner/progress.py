"""Progress on stderr, and the same stages in the run's log."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from fedsemi.core.visible import visible
from fedsemi.core.workspace import Advance

logger = logging.getLogger("fedsemi")
logger.addHandler(logging.NullHandler())
# A log shows life without filling up.
_PLAIN_INTERVAL_S = 10


class Progress:
    def __init__(self, shown: bool) -> None:
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, emoji=False)

    def say(self, message: str, level: int = logging.INFO) -> None:
        message = visible(message)
        logger.log(level, message)
        self._console.print(message, soft_wrap=True)

    @contextmanager
    def stage(self, title: str, total: float | None = None) -> Iterator[Advance]:
        """A bar on a terminal; elsewhere a line now and then."""
        title = visible(title)
        logger.info(title)
        if self._console.is_terminal and not self._console.quiet:
            columns = (
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TaskProgressColumn(),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
            )
            with progress.Progress(*columns, console=self._console, transient=True) as bar:
                task = bar.add_task(title, total=total)
                yield lambda steps: bar.advance(task, steps)
            return
        self._console.print(title, soft_wrap=True)
        done, said = 0.0, time.monotonic()

        def advance(steps: float) -> None:
            nonlocal done, said
            done += steps
            if total and time.monotonic() - said > _PLAIN_INTERVAL_S:
                self._console.print(f"  {done / total:.0%}")
                said = time.monotonic()

        yield advance

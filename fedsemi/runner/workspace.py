"""The workspace of one audit: its run folder, and the workers of its command."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedsemi.core.files import write_atomically
from fedsemi.core.records import Record
from fedsemi.core.workspace import Advance, Arrays, Job, block_size_for
from fedsemi.runner.blocks import BlockStore
from fedsemi.runner.folder import RunFolder
from fedsemi.runner.progress import Progress
from fedsemi.runner.workers import Workers


@dataclass(frozen=True)
class Command:
    """What the audits of one command share."""

    workers: Workers
    progress: Progress
    cells: int = 1
    trained: dict[str, Path] = field(default_factory=dict)


class FolderWorkspace:
    def __init__(self, folder: RunFolder, command: Command, seed: int) -> None:
        self._folder, self._workers, self._progress, self._seed = folder, command.workers, command.progress, seed
        self.folder, self.trained = folder.path, command.trained
        self.device, self.threads = command.workers.device, command.workers.threads(True)

    def say(self, message: str) -> None:
        self._progress.say(message)

    @contextmanager
    def stage(self, title: str, total: float | None = None, trials: bool = False) -> Iterator[Advance]:
        began = time.perf_counter()
        with self._progress.stage(title, total) as advance:
            yield advance
        self._workers.trials_s += trials * (time.perf_counter() - began)

    def chosen_once(self, name: str, choose: Callable[[], Any]) -> Any:
        return self._folder.chosen_once(name, choose)

    def remembered[Kept: Record](self, folder: str, name: str, kind: type[Kept], make: Callable[[], Kept]) -> Kept:
        path = self.folder / "trials" / folder / f"{name}.json"
        with suppress(FileNotFoundError, ValidationError):
            return kind.model_validate_json(path.read_bytes())
        record = make()
        write_atomically(path, record.model_dump_json())
        return record

    def complete(self, job: Job, count: int, title: str, ahead: int = 0) -> Arrays:
        # A run that is resumed on another device keeps its blocks.
        size = block_size_for(job.seconds, self.chosen_once("blocks_for", lambda: self._workers.device_type))
        store = BlockStore(self.folder, self._seed, job.folder, job.purpose, size)
        if blocks := store.missing(count):
            experiment = job.experiment()
            with self._progress.stage(title, sum(block.trials for block in blocks)) as advance:
                for block, arrays in self._workers.run(experiment, blocks, job.threadsafe, ahead, job.heavy):
                    store.save(block, arrays)
                    advance(block.trials)
        return store.read(count)

"""Blocks of trials: the unit of work that is handed out, saved and resumed."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from fedsemi.core.errors import AuditError
from fedsemi.core.files import atomic_file
from fedsemi.core.rng import Rng
from fedsemi.core.workspace import Arrays, Experiment

_NUMBER = "[0-9]" * 9


@dataclass(frozen=True)
class Block:
    """Trials `start` to `stop` of one job."""

    seed: int
    folder: str
    purpose: str
    start: int
    stop: int
    size: int
    """Of a full block. The last of a job may stop short."""

    @property
    def trials(self) -> int:
        return self.stop - self.start


def run_block(experiment: Experiment, block: Block, device: torch.device) -> Arrays:
    """Batches always run whole, so a trial's score does not depend on how many trials are asked for."""
    batch = min(experiment.batch_size(device.type), block.size)
    with torch.no_grad():
        batches = [
            experiment.run(first, batch, Rng(device, block.seed, block.purpose, block.folder, first))
            for first in range(block.start, block.stop, batch)
        ]
    return {name: torch.cat([one[name] for one in batches])[: block.trials].cpu().numpy() for name in batches[0]}


class BlockStore:
    """The saved blocks of one job."""

    def __init__(self, run_folder: Path, seed: int, folder: str, purpose: str, size: int) -> None:
        self._folder = run_folder / "trials" / folder
        self._name, self._purpose, self._size = (seed, folder, purpose), purpose, size
        ranges = (path.stem.split("-")[1:] for path in self._folder.glob(f"{purpose}-{_NUMBER}-{_NUMBER}.npz"))
        self._stops = dict(sorted((int(start), int(stop)) for start, stop in ranges))

    def missing(self, trials: int) -> list[Block]:
        return [block for block in self._blocks(trials) if self._stops.get(block.start, 0) < block.stop]

    def save(self, block: Block, arrays: Arrays) -> None:
        save_arrays(self._path(block.start, block.stop), arrays)
        if block.start in self._stops:
            self._path(block.start, self._stops[block.start]).unlink()
        self._stops[block.start] = block.stop

    def read(self, trials: int) -> Arrays:
        parts: dict[str, list[NDArray[np.generic]]] = {}
        for block in self._blocks(trials):
            path = self._path(block.start, self._stops[block.start])
            try:
                with np.load(path) as saved:
                    for name, values in saved.items():
                        parts.setdefault(name, []).append(values[: block.trials])
            except (ValueError, EOFError, zipfile.BadZipFile):
                raise AuditError(f"{path} is damaged. Delete it and repeat the command to redo its trials.") from None
        return {name: np.concatenate(values) for name, values in parts.items()}

    def _blocks(self, trials: int) -> list[Block]:
        starts = range(0, trials, self._size)
        return [Block(*self._name, start, min(start + self._size, trials), self._size) for start in starts]

    def _path(self, start: int, stop: int) -> Path:
        return self._folder / f"{self._purpose}-{start:09d}-{stop:09d}.npz"


def save_arrays(path: Path, arrays: Arrays) -> None:
    with atomic_file(path) as file:
        np.savez(file, allow_pickle=False, **arrays)

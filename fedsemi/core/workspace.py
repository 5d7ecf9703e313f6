"""What the runner lends to subjects and methods: a folder, a device, workers, and a way to show progress."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsemi.core.records import Record
from fedsemi.core.rng import Rng

Arrays = dict[str, NDArray[np.generic]]
Advance = Callable[[float], None]

# Long enough that saving and shipping a block cost little, short enough to lose little and to balance workers.
BLOCK_SECONDS = 0.25
# A GPU does a core's work at least so many times as fast, once its batches are large.
_SPEED = {"cpu": 1, "cuda": 64}
_LARGEST_BLOCK = 2**15
# What drawing, adding and scoring one value of a release costs on a core, and one call of torch.
SECONDS_PER_VALUE, SECONDS_PER_CALL = 6e-9, 2e-6
# The values of one tensor of a batch: enough to hide Python's overhead on a CPU, and to fill a GPU.
_BATCH_VALUES = {"cpu": 2**20, "cuda": 2**26}
# All that a batch keeps: 128 MiB on a CPU, and 1 GiB on a GPU.
_KEPT_VALUES = {"cpu": 2**25, "cuda": 2**28}
_CACHED_VALUES = 2**18
# For the smallest models, where the cohorts' indices outweigh the values.
_LARGEST_BATCH = 2**20


class Experiment(Protocol):
    """Numbered trials or pairs. It is pickled for Ray's actors, with its tensors moved to their devices."""

    def batch_size(self, device_type: str) -> int:
        """How many share a random stream: a power of two that depends on the scenario alone."""

    def run(self, first: int, count: int, rng: Rng) -> dict[str, Tensor]:
        """Tensors with an entry for each of the numbers from `first` on."""


@dataclass(frozen=True)
class Job:
    """An experiment whose results are saved in blocks, so that it can be resumed and extended."""

    folder: str
    purpose: str
    """With `folder`, it names the files and the random streams. No two jobs of an audit share both."""
    experiment: Callable[[], Experiment]
    """Called only if something is left to run."""
    seconds: float
    """What one trial or pair costs a core, estimated from the scenario alone."""
    threadsafe: bool
    heavy: bool = False


class Workspace(Protocol):
    @property
    def folder(self) -> Path: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def threads(self) -> int: ...

    @property
    def trained(self) -> dict[str, Path]:
        """The run folders of this command that hold a finished training run, by a hash of all that it depends on."""

    def say(self, message: str) -> None: ...

    def stage(self, title: str, total: float | None = None, trials: bool = False) -> AbstractContextManager[Advance]:
        """With `trials`, its time counts as that of trials."""

    def chosen_once(self, name: str, choose: Callable[[], Any]) -> Any:
        """A JSON value that is chosen on first use and then stands, so that resuming cannot change it."""

    def remembered[Kept: Record](self, folder: str, name: str, kind: type[Kept], make: Callable[[], Kept]) -> Kept:
        """A record that follows from the scenario, saved beside a job's blocks so that it is made only once."""

    def complete(self, job: Job, count: int, title: str, ahead: int = 0) -> Arrays:
        """The job's first `count` results. `ahead` is the number of such that the audit will need after them."""


def batch_size_for(values: int, device_type: str, tensors: int = 1) -> int:
    """For trials that each keep `tensors` tensors of this many values."""
    return _power_of_two(min(_BATCH_VALUES[device_type], _KEPT_VALUES[device_type] / tensors) / values, _LARGEST_BATCH)


def cached_columns(vectors: Tensor) -> list[slice]:
    """Ranges of columns whose temporaries stay in a CPU's cache, and take no new pages."""
    width = max(_CACHED_VALUES // len(vectors), 1) if vectors.is_cpu else _BATCH_VALUES["cuda"]
    return [slice(first, first + width) for first in range(0, vectors.shape[1], width)]


def block_size_for(seconds_per_trial: float, device_type: str = "cpu") -> int:
    """From an estimate that depends on the scenario alone: a timing would change the random streams."""
    return _power_of_two(BLOCK_SECONDS * _SPEED[device_type] / seconds_per_trial, _LARGEST_BLOCK)


def _power_of_two(value: float, most: int) -> int:
    """The largest power of two that is at most `value` and `most`, or else 1."""
    return 2 ** max(math.floor(math.log2(min(max(value, 1), most))), 0)

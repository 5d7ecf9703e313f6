"""What the runner needs of a game, whatever system it is played on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedsemi.core.insertion import Insertion
from fedsemi.simulator.evaluation import Quality
from fedsemi.core.rng import Rng
from fedsemi.result import Finding

# Long enough that saving and shipping a block cost little, short enough to lose little and to balance workers.
_BLOCK_SECONDS = 0.25
_LARGEST_BLOCK = 2**15
# The values of one tensor of a batch: enough to hide Python's overhead on a CPU, and to fill a GPU.
_BATCH_VALUES = {"cpu": 2**20, "cuda": 2**26}
_KEPT_VALUES = {"cpu": 2**25, "cuda": 2**28}


class Experiment(Protocol):
    """The trials of one insertion. It is pickled for Ray's actors, with its tensors moved to their devices."""

    def batch_size(self, device_type: str) -> int:
        """The trials that share a random stream: a power of two that depends on the scenario alone."""

    def run(self, present: bool, trials: int, rng: Rng) -> dict[str, Tensor]:
        """By attack, one score for each trial, or trials × features to which a score is to be fitted."""


@dataclass(frozen=True)
class Prepared:
    experiment: Experiment
    predicted_distance: float | None = None
    """The squared Mahalanobis distance expected between the two worlds."""
    canary: NDArray[np.float32] | None = None
    """Some of the canary's rows, if they are images."""
    findings: list[Finding] = field(default_factory=list)


class Game(Protocol):
    @property
    def block_size(self) -> int:
        """The trials that are saved together. See `block_size_for`."""

    @property
    def threadsafe(self) -> bool: ...

    def predicted_distances(self, advance: Callable[[], None]) -> dict[int, float]:
        """By round, what `rounds = "auto"` chooses by. `advance` is called at most once for each round."""

    def prepare(self, insertion: Insertion) -> Prepared: ...

    def quality(self, round_: int) -> Quality | None:
        """Of the trunk's model after this round."""


def batch_size_for(values: int, device_type: str, tensors: int = 1) -> int:
    """For trials that each keep `tensors` tensors of this many values."""
    return _power_of_two(min(_BATCH_VALUES[device_type], _KEPT_VALUES[device_type] / tensors) / values, 2**20)


def block_size_for(seconds_per_trial: float) -> int:
    """From an estimate that depends on the scenario alone: a timing would change the random streams."""
    return _power_of_two(_BLOCK_SECONDS / seconds_per_trial, _LARGEST_BLOCK)


def _power_of_two(value: float, most: int) -> int:
    """The largest power of two that is at most `value` and `most`, or else 1."""
    return 2 ** max(math.floor(math.log2(min(max(value, 1), most))), 0)

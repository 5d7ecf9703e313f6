"""What a mechanism does on the clients and on the server, and what it claims for that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from torch import Tensor

from fedsemi.data.dataset import Rows
from fedsemi.simulator.optimisers import Memory
from fedsemi.core.rng import Rng
from fedsemi.core.sampling import Sampler
from fedsemi.simulator.trainer import StepPrivacy, clip_factors
from fedsemi.core.updates import Updates
from fedsemi.scenario.schema import Scenario
from fedsemi.stats.accounting import Exposure

Covers = Literal["round", "run"]


@dataclass(frozen=True)
class Sums:
    """What the clients of each trial send, added up: all that secure aggregation would reveal."""

    vector: Tensor
    tally: Tensor
    """One number that the mechanism asks of each client."""


@dataclass(frozen=True)
class Release:
    mean: Tensor
    memory: Memory
    aborted: Tensor | None = None


@dataclass(frozen=True)
class Mechanism:
    """The defaults clip each update, weigh all alike, and divide by the expected number of replies."""

    scenario: Scenario
    client_rows: Rows
    noise_multiplier: float

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler.of(self.scenario)

    @cached_property
    def divisor(self) -> float:
        return self.sampler.expected_replies

    @property
    def step_privacy(self) -> StepPrivacy | None:
        return None

    def check(self) -> None:
        """Refuse settings that do not go with the noise multiplier, which may have been found from a target."""

    def initial_memory(self, parameters: Tensor) -> Memory:
        return {}

    def clip_norm(self, memory: Memory) -> Tensor | float:
        return self.scenario.privacy.clip_norm

    def weights(self, norms: Tensor, rows: Tensor, memory: Memory) -> Tensor:
        """The factor with which each update enters the sum."""
        return clip_factors(norms, self.clip_norm(memory))

    def tally(self, updates: Updates, memory: Memory) -> Tensor:
        return updates.replied.sum(1, dtype=updates.norms.dtype)

    def add_client_noise(self, vector: Tensor, updates: Updates, rng: Rng) -> None:
        pass

    def contribute(self, groups: Sequence[Updates], size: int, memory: Memory, rng: Rng) -> Sums:
        """The clients' side of a round, for each group of seats in turn."""
        vector = None
        for updates in groups:
            vector = updates.added_to(vector, self.weights(updates.norms, updates.rows, memory), size)
        if vector is None:
            vector = groups[0].norms.new_zeros(len(groups[0].norms), size)
        for updates in groups:
            self.add_client_noise(vector, updates, rng)
        first, *others = (self.tally(updates, memory) for updates in groups)
        return Sums(vector, sum(others, first))

    def release(self, sums: Sums, round_: int, memory: Memory, rng: Rng) -> Release:
        """The server's side of a round. It may overwrite `sums`."""
        return Release(sums.vector.div_(self.divisor), {})

    def noise_variance(self, memory: Memory) -> float:
        """The variance, in each coordinate, of the noise in one window's sum."""
        return 0.0

    def windows(self, round_: int) -> list[range]:
        """The spans of rounds that contain this one and whose sums carry independent noise."""
        return [range(round_, round_ + 1)]

    def exposures(self, covers: Covers) -> list[Exposure]:
        """The claim, for each kind of client. Empty where nothing is claimed."""
        single = Exposure(self.noise_multiplier, replace=self.scenario.replaces)
        if covers == "round":
            return [single]
        return [replace(single, count=self.sampler.most_participations(self.scenario.training.rounds))]

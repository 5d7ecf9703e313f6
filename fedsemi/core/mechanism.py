"""The `Mechanism` interface: one DP mechanism of the simulator, and all that depends on which one it is.

A scenario is checked, and a stored run opened, without torch. So no mechanism imports it at the top.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fedsemi.core.claims import Covers, Guarantee, Sees, Unit
from fedsemi.core.part import Part
from fedsemi.core.settings import Problem
from fedsemi.core.training import Sampling, Training

if TYPE_CHECKING:
    from torch import Tensor

    from fedsemi.core.rng import Rng
    from fedsemi.core.sampling import Sampler
    from fedsemi.core.updates import Updates

# What is carried from round to round. Each tensor has a leading dimension of one, or of the trials.
Memory = dict[str, "Tensor"]
# Clipping squares a norm in single precision. One that underflowed would escape it, and look like a leak.
NORM_RANGE = (1e-12, 1e12)


@dataclass(frozen=True)
class Sums:
    """What the clients of each trial send, added up: all that secure aggregation would reveal."""

    vector: Tensor
    """Trials × parameters."""
    tally: Tensor
    """One number that the mechanism asks of each client."""


@dataclass(frozen=True)
class Release:
    mean: Tensor
    """The update that the server's optimiser gets."""
    memory: Memory
    aborted: Tensor | None = None
    """The trials in which the model stays as it is."""


@dataclass(frozen=True)
class Window:
    """A weighted sum of consecutive rounds' noisy sums. Its noise is independent of other windows'."""

    first: int
    weights: tuple[float, ...] = (1.0,)
    noise: float = 1.0
    """Its variance, over `Mechanism.noise_variance`."""

    @property
    def rounds(self) -> range:
        return range(self.first, self.first + len(self.weights))

    def weight(self, round_: int) -> float:
        return self.weights[round_ - self.first]


@dataclass(frozen=True)
class StepPrivacy:
    """DP-SGD: each per-example gradient is clipped, and each step's sum is noised."""

    clip_norm: float
    noise_multiplier: float


def clip_factors(norms: Tensor, limit: Tensor | float) -> Tensor:
    return limit / norms.clamp(min=limit)


@dataclass(frozen=True, eq=False)
class Mechanism(Part):
    """The defaults clip each update, weigh all alike, add no noise, and divide by the expected number of replies."""

    unit: ClassVar[Unit] = "client"
    observers: ClassVar[tuple[Sees, ...]] = ("models",)
    """Those whom the claim covers, the strongest first."""
    samplings: ClassVar[tuple[Sampling, ...]] = ("poisson", "fixed", "cyclic")
    """Those that the claim holds for, the default first."""
    private: ClassVar[bool] = True
    trusts_server: ClassVar[bool] = True
    """Whether the claim rests on noise that the server adds."""
    correlated: ClassVar[bool] = False
    """Whether one round's noise comes back in later rounds. See `windows`."""
    separates_turns: ClassVar[bool] = False
    """Whether its claim rests on `training.min_separation`."""
    secret_memory: ClassVar[bool] = True
    """Whether its memory may hold what the releases do not show, such as noise drawn ahead. Each replay then makes
    that memory anew, from round 1."""
    sent_to_clients: ClassVar[tuple[str, ...]] = ()
    """The numbers in its memory that the clients need."""
    takes_extra_clients: ClassVar[bool] = False
    """Whether a round does the same with any number of further clients, as the `one-run` game needs."""

    clip_norm: float
    noise_multiplier: float
    delta: float
    replaces: bool
    """Whether the neighbouring relation is `replace`, which doubles the sensitivity."""
    training: Training
    sampler: Sampler
    client_rows: NDArray[np.int64]
    dimensions: int
    """The trained parameters."""

    # Settings

    @classmethod
    def defaults(cls, training: Training) -> dict[str, Any]:
        """Options whose defaults follow the training."""
        return {}

    @classmethod
    def problems(cls, options: Any, training: Training) -> Iterator[Problem]:
        yield from ()

    def check(self) -> None:
        """Refuse settings that do not go with the noise multiplier, which may have been found from a target."""

    def notes(self) -> list[str]:
        """What a reader of the result should know of these settings."""
        return []

    # The claim

    def round_claims(self, round_: int) -> list[Guarantee]:
        """For a unit that is certainly in this round and in no other: one claim for each kind of client."""
        raise NotImplementedError

    def run_claims(self) -> list[Guarantee]:
        """The same for the whole run."""
        raise NotImplementedError

    def most_exposed(self, covers: Covers) -> NDArray[np.int64]:
        """The clients whom the worst claim is about. The auditing client takes the place of one."""
        return np.arange(self.sampler.population)

    def worst_turns(self) -> list[int]:
        """Where rounds share noise, those in which the run's claim lets a client do worst. It is audited with the same
        update in all of them, since that leaks more than the rounds compose to."""
        return []

    # A round

    @cached_property
    def divisor(self) -> float:
        return self.sampler.expected_replies

    @property
    def step_privacy(self) -> StepPrivacy | None:
        """At record level, what clients do in each step of their training."""
        return None

    def initial_memory(self, parameters: Tensor, rng: Rng) -> Memory:
        return {}

    def current_clip_norm(self, memory: Memory) -> Tensor | float:
        return self.clip_norm

    def weights(self, norms: Tensor, rows: Tensor, memory: Memory) -> Tensor:
        """The factor with which each update enters the sum."""
        return clip_factors(norms, self.current_clip_norm(memory))

    def tally(self, updates: Updates, memory: Memory) -> Tensor:
        return updates.replied.sum(1, dtype=updates.norms.dtype)

    def add_client_noise(self, vector: Tensor, updates: Updates, rng: Rng) -> None:
        """In place, to the sum of these clients' updates."""

    def contribute(self, groups: Sequence[Updates], size: int, memory: Memory, rngs: Sequence[Rng]) -> Sums:
        """The clients' side of a round, for each group of seats with its random stream."""
        vector = None
        for updates in groups:
            vector = updates.added_to(vector, self.weights(updates.norms, updates.rows, memory))
        if vector is None:
            vector = groups[0].norms.new_zeros(len(groups[0].norms), size)
        for updates, rng in zip(groups, rngs, strict=False):
            self.add_client_noise(vector, updates, rng)
        first, *others = (self.tally(updates, memory) for updates in groups)
        return Sums(vector, sum(others, first))

    def release(self, sums: Sums, round_: int, memory: Memory, rng: Rng) -> Release:
        """The server's side of a round. It may overwrite `sums`."""
        return Release(sums.vector.div_(self.divisor), {})

    # What the observer may expect. If it is off, a bound is weaker, never wrong.

    def noise_variance(self, round_: int, memory: Memory) -> float:
        """In each coordinate of this round's sum."""
        return (self.noise_multiplier * self.clip_norm) ** 2

    def windows(self, round_: int) -> list[Window]:
        """Those that hold this round."""
        return [Window(round_)]

    def dilution(self, weight: float) -> float:
        """By what factor further clients of this total weight raise the divisor."""
        return 1.0

"""Distributed DP: each client adds a share of the noise, under secure aggregation."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field

from fedsemi.core.mechanism import Memory, Release, Sums
from fedsemi.core.settings import MAX_CLIENTS, Count, Problem, Table
from fedsemi.core.training import Sampling, Training
from fedsemi.simulator.mechanisms.local import Local

if TYPE_CHECKING:
    from fedsemi.core.rng import Rng

# Shares of aborted rounds: what the default allows, what is worth a note, and what leaves little to audit.
_USUAL_ABORTS, _NOTED_ABORTS, _MOST_ABORTS = 0.01, 0.05, 0.5


class DistributedOptions(Table):
    min_survivors: Annotated[Count, Field(le=MAX_CLIENTS)] | None = None
    """`distributed`, `skellam`: a round with fewer replies is aborted. By default what 99% of rounds reach."""


class Distributed(Local):
    """Shares are sized for a full cohort, so the cohort is fixed. Each dropout takes its share away."""

    Options = DistributedOptions
    observers = ("models",)
    samplings: ClassVar[tuple[Sampling, ...]] = ("fixed", "cyclic")

    @classmethod
    def defaults(cls, training: Training) -> dict[str, Any]:
        return {"min_survivors": max(1, sum(below <= _USUAL_ABORTS for below in accumulate(_reply_chances(training))))}

    @classmethod
    def problems(cls, options: Any, training: Training) -> Iterator[Problem]:
        if options.min_survivors > training.clients_per_round:
            yield Problem(
                "privacy.min_survivors",
                f"every round would abort. Use at most the cohort's size, {training.clients_per_round}.",
                ("training.clients_per_round",),
            )
        elif (aborted := _abort_rate(options, training)) > _MOST_ABORTS:
            yield Problem(
                "privacy.min_survivors",
                f"{aborted:.0%} of rounds would get fewer replies and abort. Lower it, or training.dropout.",
                ("training.clients_per_round", "training.dropout"),
            )

    def notes(self) -> list[str]:
        if (aborted := _abort_rate(self.options, self.training)) <= _NOTED_ABORTS:
            return []
        return [f"{aborted:.0%} of rounds have too few replies and are aborted. That lowers accuracy and the bound."]

    @property
    def share(self) -> float:
        return super().share / math.sqrt(self.sampler.size)

    @property
    def claimed_multiplier(self) -> float:
        return self.noise_multiplier * math.sqrt(self.options.min_survivors / self.sampler.size)

    def noise_variance(self, round_: int, memory: Memory) -> float:
        return self.share**2 * max(self.sampler.expected_replies, self.options.min_survivors)

    def release(self, sums: Sums, round_: int, memory: Memory, rng: Rng) -> Release:
        aborted = sums.tally < self.options.min_survivors
        return replace(super().release(sums, round_, memory, rng), aborted=aborted if aborted.any() else None)


def _abort_rate(options: Any, training: Training) -> float:
    return sum(islice(_reply_chances(training), options.min_survivors))


def _reply_chances(training: Training) -> Iterator[float]:
    """Of 0, 1, … replies, short of the whole cohort."""
    cohort, dropout = training.clients_per_round, training.dropout
    for replies in range(cohort):
        ways = math.lgamma(cohort + 1) - math.lgamma(replies + 1) - math.lgamma(cohort - replies + 1)
        yield dropout and math.exp(ways + replies * math.log1p(-dropout) + (cohort - replies) * math.log(dropout))

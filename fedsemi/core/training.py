"""The `[training]` table, and how long it makes a client train."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from fedsemi.core.settings import MAX_CLIENTS, MAX_ROUNDS, Count, Positive, Share, Table

Sampling = Literal["poisson", "fixed", "cyclic"]


@dataclass(frozen=True)
class Schedule:
    """How long a client trains."""

    batch_size: int
    epochs: int = 1
    fixed_steps: int | None = None

    def steps(self, rows: int) -> int:
        return self.fixed_steps or self.epochs * math.ceil(rows / self.batch_size)

    def sample_rate(self, rows: int) -> float:
        return min(self.batch_size / rows, 1.0)


class Training(Table):
    """Rounds, cohorts and the clients' local SGD."""

    rounds: Annotated[Count, Field(le=MAX_ROUNDS)] = 30
    """Aggregation rounds."""
    clients_per_round: Annotated[Count, Field(le=MAX_CLIENTS)] = 10
    """The cohort's size, or its expected size under `poisson`. By default at most the population."""
    sampling: Sampling = "poisson"
    """How a cohort is drawn. By default `fixed` under `distributed`, and `cyclic` under `skellam`, `ftrl`, `blt`
    and `banded`."""
    min_separation: Annotated[Count, Field(le=MAX_CLIENTS)] | None = None
    """`blt`, `banded`: the claim covers a client who returns after so many rounds. By default, and at most, what
    `cyclic` gives: the population over the cohort."""
    local_epochs: Annotated[Count, Field(le=10_000)] | None = None
    """Passes over a client's data in each round: 1 unless `local_steps` is given."""
    local_steps: Annotated[Count, Field(le=1_000_000)] | None = None
    """SGD steps of a client in each round, in place of `local_epochs`."""
    batch_size: Annotated[Count, Field(le=10_000_000)] = 50
    """Rows in a step; under `dp-sgd`, the expected size of a Poisson sample."""
    learning_rate: Positive = 0.1
    """The clients' learning rate."""
    proximal_mu: Annotated[float, Field(ge=0)] = 0.0
    """FedProx (Li et al. 2020): clients add μ/2 times their squared distance from the global model to their loss."""
    dropout: Share = 0.0
    """The share of sampled clients that fail to reply."""

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.batch_size, self.local_epochs or 1, self.local_steps)

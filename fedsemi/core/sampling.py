"""Who takes part in a round."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsemi.core.rng import Rng
from fedsemi.core.training import Sampling


@dataclass(frozen=True)
class Cohort:
    """Trials × seats. A seat that is padding, or whose client dropped out, has not replied."""

    clients: Tensor
    replied: Tensor


@dataclass(frozen=True)
class Sampler:
    scheme: Sampling
    population: int
    size: int
    dropout: float = 0.0

    @property
    def rate(self) -> float:
        return self.size / self.population

    @property
    def expected_replies(self) -> float:
        return self.size * (1 - self.dropout)

    @property
    def values_per_draw(self) -> int:
        """About how many random numbers one cohort takes."""
        return self.population if self.scheme == "fixed" and self.size**2 > self.population else self.size

    def draw(self, round_: int, trials: int, rng: Rng) -> Cohort:
        if self.scheme == "poisson":
            population = torch.full((trials,), self.population, device=rng.device)
            rates = torch.full((trials,), self.rate, dtype=torch.float64, device=rng.device)
            clients, replied = rng.poisson_subsets(population, rates)
        else:
            if self.scheme == "fixed":
                clients = self._without_replacement(trials, rng)
            else:
                clients = self.possible(round_, rng.device).expand(trials, -1)
            replied = torch.ones_like(clients, dtype=torch.bool)
        if self.dropout:
            replied = replied & (rng.uniform(*replied.shape) >= self.dropout)
        return Cohort(clients, replied)

    def possible(self, round_: int, device: torch.device) -> Tensor:
        """The clients that this round can draw."""
        if self.scheme != "cyclic":
            return torch.arange(self.population, device=device)
        return torch.arange((round_ - 1) * self.size, round_ * self.size, device=device) % self.population

    def chance(self, client: int, round_: int) -> float:
        """The probability that this client replies in this round."""
        drawn = self.rate
        if self.scheme == "cyclic":
            drawn = float((client - (round_ - 1) * self.size) % self.population < self.size)
        return drawn * (1 - self.dropout)

    def most_participations(self, rounds: int) -> int:
        return math.ceil(rounds * self.size / self.population) if self.scheme == "cyclic" else rounds

    def _without_replacement(self, trials: int, rng: Rng) -> Tensor:
        if self.size**2 > self.population:
            return rng.uniform(trials, self.population).topk(self.size).indices
        # A small cohort seldom repeats a client, so redrawing those that do costs less than a key for everyone.
        clients = rng.integers(self.population, trials, self.size)
        pending = torch.arange(trials, device=rng.device)
        while len(pending := pending[(clients[pending].sort().values.diff() == 0).any(1)]):
            clients[pending] = rng.integers(self.population, len(pending), self.size)
        return clients

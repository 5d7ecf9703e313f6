"""The distributed Skellam mechanism (Agarwal, Kairouz and Liu 2021): integer noise under secure aggregation.

A client clips, rotates, scales and rounds its update, adds the difference of two Poisson draws, and sends that modulo
2^bits. The server takes the sum modulo 2^bits, and undoes the scale and the rotation.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from fedsemi.core.claims import Curve, Guarantee
from fedsemi.core.mechanism import Memory, Release, Sums
from fedsemi.core.settings import Problem, Whole
from fedsemi.core.training import Training
from fedsemi.simulator.mechanisms.distributed import Distributed, DistributedOptions
from fedsemi.stats import Floats
from fedsemi.stats.curves import Profile

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from fedsemi.core.rng import Rng
    from fedsemi.core.updates import Updates

# Poisson rates then stay under 2²⁹: on CUDA a draw has 32 bits, and saturates. Further bits are headroom.
_FINEST_BITS = 18
# The modulus holds so many deviations of a coordinate of the sum on either side, so under one in 10⁴ wraps around.
_DEVIATIONS = 4
# The paper's theorem is for whole orders.
_ORDERS = np.unique(np.append(np.arange(2, 64), np.geomspace(64, 2**16, 120).round()))
_CURVE_POINTS = 100


class SkellamOptions(DistributedOptions):
    bits: Annotated[Whole, Field(ge=4, le=32)] | None = None
    """`skellam`: the size of each value that a client sends, by default 18. Rounding to fewer costs privacy."""


@dataclass(frozen=True)
class SkellamReleases:
    """`count` sums of integers with these sensitivities, under Skellam noise of this variance."""

    l1: float
    l2: float
    variance: float
    count: int = 1

    @property
    def divergences(self) -> Floats:
        """Rényi's, by the paper's bound for many dimensions."""
        beyond_gaussian = np.minimum(
            ((2 * _ORDERS - 1) * self.l2**2 + 6 * self.l1) / (4 * self.variance**2), 3 * self.l1 / (2 * self.variance)
        )
        return self.count * (_ORDERS * self.l2**2 / (2 * self.variance) + beyond_gaussian)

    def epsilon(self, delta: float, coarseness: float = 1.0) -> float:
        from dp_accounting.rdp.rdp_privacy_accountant import compute_epsilon

        return float(compute_epsilon(_ORDERS, self.divergences, delta)[0])

    def curve(self) -> Curve:
        from dp_accounting.rdp.rdp_privacy_accountant import compute_delta

        epsilons, divergences = np.linspace(0, np.clip(self.epsilon(1e-10), 1e-3, 60), _CURVE_POINTS), self.divergences
        return Profile.of(epsilons, np.array([compute_delta(_ORDERS, divergences, one)[0] for one in epsilons]))


class Skellam(Distributed):
    Options = SkellamOptions
    samplings = ("cyclic", "fixed")

    @classmethod
    def defaults(cls, training: Training) -> dict[str, Any]:
        return super().defaults(training) | {"bits": _FINEST_BITS}

    @classmethod
    def problems(cls, options: Any, training: Training) -> Iterator[Problem]:
        yield from super().problems(options, training)
        if _room(options.bits, training.clients_per_round) <= 0:
            yield Problem(
                "privacy.bits",
                f"the rounding of {training.clients_per_round} clients alone would overflow the sum. Use more.",
                ("training.clients_per_round",),
            )

    @cached_property
    def unit_norm(self) -> float:
        """The clip norm on the integers' scale: the largest at which updates that all agree, and the noise, fit."""
        spread = self.sampler.size**2 / self.dimensions + self.noise_multiplier**2
        return math.sqrt(_room(self.options.bits, self.sampler.size) / spread)

    @cached_property
    def rounded_norm(self) -> float:
        """What rounding may lengthen an update to. A rounding exceeds it with a chance of at most e^−½."""
        norm, root = self.unit_norm, math.sqrt(self.dimensions)
        return min(norm + root, math.sqrt(norm**2 + self.dimensions / 4 + norm + root / 2))

    def round_claims(self, round_: int) -> list[Guarantee]:
        return [self._claim(1)]

    def run_claims(self) -> list[Guarantee]:
        return [self._claim(self.sampler.most_participations(self.training.rounds))]

    def contribute(self, groups: Sequence[Updates], size: int, memory: Memory, rngs: Sequence[Rng]) -> Sums:
        # Skellam draws add up to one, so all who reply are drawn together.
        replies = sum((self.tally(updates, memory) for updates in groups[1:]), self.tally(groups[0], memory))
        vector = self.noise(replies, size, rngs[0])
        for updates, rng in zip(groups, rngs, strict=False):
            if updates.table is not None and updates.replied.any():
                self._add_rounded(vector, updates, self.weights(updates.norms, updates.rows, memory), rng)
        return Sums(self._wrapped(vector), replies)

    def noise(self, replies: Tensor, size: int, rng: Rng) -> Tensor:
        import torch

        variances = replies.double() * (self.noise_multiplier * self.unit_norm) ** 2 / self.sampler.size
        rates = (variances / 2)[:, None].expand(-1, size)
        return torch.poisson(rates, rng.generator).sub_(torch.poisson(rates, rng.generator)).float()

    def release(self, sums: Sums, round_: int, memory: Memory, rng: Rng) -> Release:
        signs = _signs(self.dimensions, sums.vector.device)
        vector = _hartley(self._wrapped(sums.vector)).mul_(signs * (self.clip_norm / self.unit_norm))
        return super().release(Sums(vector, sums.tally), round_, memory, rng)

    def noise_variance(self, round_: int, memory: Memory) -> float:
        rounding = self.sampler.expected_replies / 6 * (self.clip_norm / self.unit_norm) ** 2
        return super().noise_variance(round_, memory) + rounding

    def rounded(self, values: Tensor, rng: Rng) -> Tensor:
        """Each value up or down without bias, and a row again until it is short enough."""
        import torch

        whole = torch.rand(values.shape, generator=rng.generator, device=rng.device).add_(values).floor_()
        if (long := torch.linalg.vector_norm(whole, dim=1, dtype=torch.float64) > self.rounded_norm).any():
            again = values[long]
            # Clipping in single precision can leave a row a hair too long for any rounding.
            excess = torch.linalg.vector_norm(again, dim=1, keepdim=True, dtype=torch.float64) / self.unit_norm
            whole[long] = self.rounded(again.div_(excess.clamp_(min=1).float()), rng)
        return whole

    def _add_rounded(self, vector: Tensor, updates: Updates, weights: Tensor, rng: Rng) -> None:
        assert updates.table is not None
        used, places = updates.index.unique(return_inverse=True)
        rotated = _hartley(updates.table[used].mul_(_signs(self.dimensions, vector.device)))
        factors = weights * updates.replied * (self.unit_norm / self.clip_norm)
        for seat in range(places.shape[1]):
            vector.add_(self.rounded(rotated[places[:, seat]].mul_(factors[:, seat, None]), rng))

    def _wrapped(self, vector: Tensor) -> Tensor:
        """In place, into the range around 0."""
        modulus = 2.0**self.options.bits
        return vector.sub_((vector / modulus).add_(0.5).floor_(), alpha=modulus)

    def _claim(self, count: int) -> Guarantee:
        l2 = self.rounded_norm * (2 if self.replaces else 1)
        # No integer is larger than its square.
        l1 = l2 * min(math.sqrt(self.dimensions), l2)
        return SkellamReleases(l1, l2, (self.claimed_multiplier * self.unit_norm) ** 2, count)


def _room(bits: int, cohort: int) -> float:
    """The variance that a coordinate of the sum may have, less the most that rounding adds."""
    return (2 ** (min(bits, _FINEST_BITS) - 1) / _DEVIATIONS) ** 2 - cohort / 4


def _hartley(rows: Tensor) -> Tensor:
    """A rotation that is its own inverse and spreads each value over all, like Hadamard's, but needs no padding."""
    import torch

    spectrum = torch.fft.fft(rows, norm="ortho")
    return spectrum.real - spectrum.imag


@lru_cache(maxsize=2)
def _signs(size: int, device: torch.device) -> Tensor:
    """They are public, and only keep an update from lining up with the rotation."""
    import torch

    return torch.as_tensor(np.random.default_rng(0).choice(np.float32([-1, 1]), size), device=device)

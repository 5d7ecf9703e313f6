"""The batches that a group of clients takes from their rows, step by step."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsemi.core.rng import Rng
from fedsemi.core.shards import Shards, squared_norms

# Batches are drawn for so many steps in one call, which shares its overhead.
_STEPS_AT_ONCE = 32


@dataclass(frozen=True)
class Batch:
    """One step of a group of clients. Every tensor's first dimension is the client."""

    features: Tensor
    labels: Tensor
    mask: Tensor
    """True for real rows, false for padding."""
    divisor: Tensor
    squares: Tensor | None = None
    """Each row's squared norm, in a batch for DP-SGD."""
    planted: tuple[Tensor, Tensor] | None = None
    """One more per-example gradient for each client or for all, and whether each client's step sampled it."""

    @property
    def shares(self) -> Tensor:
        """Each row's share of its client's step, as clients × 1 × rows."""
        return (self.mask / self.divisor[:, None]).unsqueeze(1)


@dataclass(frozen=True)
class ExtraRecord:
    """One more record for each client of a group: a row of data, or else a gradient as such.

    Each tensor has a row for each client, or one for all.
    """

    features: Tensor | None = None
    labels: Tensor | None = None
    gradient: Tensor | None = None

    def for_clients(self, members: Tensor) -> "ExtraRecord":
        parts = (self.features, self.labels, self.gradient)
        return ExtraRecord(*(part if part is None or len(part) == 1 else part[members] for part in parts))


def shuffled_batches(shards: Shards, clients: Tensor, size: int, steps: int, rng: Rng | None) -> Iterator[Batch]:
    """Reshuffled passes, or the stored order without `rng`. The clients need equally many batches a pass."""
    sizes, starts = shards.sizes[clients, None], shards.offsets[clients, None]
    order = torch.arange(int(sizes.max()), device=clients.device)
    real = order < sizes
    masks = [(mask, mask.sum(1)) for mask in real.split(size, 1)]
    for step in range(steps):
        if step % len(masks) == 0:
            if rng is not None:
                order = rng.uniform(*real.shape).masked_fill_(~real, 2).argsort(1)
            rows = shards.rows[starts + order * real].split(size, 1)
        yield Batch(*shards.gather(rows[step % len(masks)]), *masks[step % len(masks)])


def record_rates(sizes: Tensor, batch_size: int) -> Tensor:
    return sizes.clamp(max=batch_size).double() / sizes


def poisson_batches(
    shards: Shards, clients: Tensor, size: int, steps: int, rng: Rng, extra: ExtraRecord | None
) -> Iterator[Batch]:
    """Poisson samples of expected size `size`. `extra` changes neither the rate nor the divisor."""
    sizes, starts = shards.sizes[clients], shards.offsets[clients, None]
    divisor, rates = sizes.clamp(max=size), record_rates(sizes, size)

    def samples() -> Iterator[tuple[Tensor, Tensor]]:
        for first in range(0, steps, _STEPS_AT_ONCE):
            count = min(_STEPS_AT_ONCE, steps - first)
            drawn = rng.poisson_subsets(sizes.repeat(count), rates.repeat(count))
            places, masks = (part.view(count, len(clients), -1) for part in drawn)
            widths = masks.sum(2).amax(1).clamp_(min=1).tolist()
            for rows, mask, width in zip(shards.rows[starts + places], masks, widths, strict=True):
                yield rows[:, :width], mask[:, :width]

    for rows, mask in samples():
        if extra is None:
            yield Batch(*shards.gather(rows), mask, divisor, shards.squares[rows])
            continue
        sampled = rng.uniform(len(clients)) < rates
        if extra.gradient is not None:
            yield Batch(*shards.gather(rows), mask, divisor, shards.squares[rows], (extra.gradient, sampled))
            continue
        assert extra.features is not None and extra.labels is not None
        rows = torch.cat([rows, rows[:, :1]], 1)
        (features, labels), squares = shards.gather(rows), shards.squares[rows]
        features[:, -1], labels[:, -1], squares[:, -1] = extra.features, extra.labels, squared_norms(extra.features)
        yield Batch(features, labels, torch.cat([mask, sampled[:, None]], 1), divisor, squares)

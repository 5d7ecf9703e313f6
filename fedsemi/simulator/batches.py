"""Clients' rows, and the batches that a group of clients takes from them step by step."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedsemi.data.partition import Partition
from fedsemi.core.rng import Rng

_STEPS_AT_ONCE = 32


@dataclass(frozen=True)
class Shards:
    """Client i holds the rows `rows[offsets[i]:offsets[i + 1]]` of `features` and `labels`."""

    features: Tensor
    labels: Tensor
    rows: Tensor
    offsets: Tensor

    @classmethod
    def single(cls, features: Tensor, labels: Tensor) -> "Shards":
        rows = torch.arange(len(labels), device=labels.device)
        return cls(features, labels, rows, rows.new_tensor([0, len(labels)]))

    def dealt(self, partition: Partition) -> "Shards":
        """The same table, held by other clients."""
        rows, offsets = (
            torch.as_tensor(array, device=self.rows.device) for array in (partition.rows, partition.offsets)
        )
        return Shards(self.features, self.labels, rows, offsets)

    def only(self, client: int) -> "Shards":
        """A copy of one client's rows."""
        return Shards.single(*self.gather(self.rows[self.offsets[client] : self.offsets[client + 1]]))

    @cached_property
    def sizes(self) -> Tensor:
        return self.offsets.diff()

    @cached_property
    def squares(self) -> Tensor:
        """The squared norm of each row of `features`. DP-SGD needs it at every step."""
        return _squares(self.features)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def gather(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        flat = rows.reshape(-1)
        features = self.features.index_select(0, flat)
        return features.view(*rows.shape, *features.shape[1:]), self.labels.index_select(0, flat).view_as(rows)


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
    """One more per-example gradient, and whether each client's step sampled it."""


@dataclass(frozen=True)
class ExtraRecord:
    """One more record for each client of a group: a row of data, or else a gradient as such."""

    features: Tensor | None = None
    labels: Tensor | None = None
    gradient: Tensor | None = None

    def for_clients(self, members: Tensor) -> "ExtraRecord":
        if self.features is None or self.labels is None or len(self.labels) == 1:
            return self
        return ExtraRecord(self.features[members], self.labels[members])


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


def poisson_batches(
    shards: Shards, clients: Tensor, size: int, steps: int, rng: Rng, extra: ExtraRecord | None
) -> Iterator[Batch]:
    """Poisson samples of expected size `size`. `extra` changes neither the rate nor the divisor."""
    sizes, starts = shards.sizes[clients], shards.offsets[clients, None]
    divisor = sizes.clamp(max=size)
    rates = divisor.double() / sizes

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
        features[:, -1], labels[:, -1], squares[:, -1] = extra.features, extra.labels, _squares(extra.features)
        yield Batch(features, labels, torch.cat([mask, sampled[:, None]], 1), divisor, squares)


def _squares(features: Tensor) -> Tensor:
    return torch.linalg.vector_norm(features.reshape(len(features), -1).float(), dim=1).square_()

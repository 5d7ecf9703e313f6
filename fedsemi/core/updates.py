"""The updates that reach the server in a batch of trials, held as a table and an index into it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import functional

from fedsemi.errors import DivergedError

_TILE = 4096


def norms_of(vectors: Tensor) -> Tensor:
    norms = vector_norm(vectors, dim=-1)
    # Clipping would turn an overflowed update into zeros, and hide it.
    if not norms.isfinite().all():
        raise DivergedError.at("a client's update")
    return norms


def in_tiles(table: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
    """A copy with its rows padded to equal tiles, and their number.

    A sum of long rows comes from memory half again as fast tile by tile, since all its rows then stream at once.
    """
    size = table.shape[1]
    tiles = max(size // _TILE, 1)
    padded = table.new_zeros(len(table), math.ceil(size / tiles) * tiles, dtype=dtype)
    padded[:, :size] = table
    return padded, tiles


@dataclass(frozen=True)
class Updates:
    """Seat s of trial t, if it `replied`, sends row `index[t, s]` of `table`."""

    table: Tensor | None
    """None for null updates: clients that keep their seats and weights and send nothing."""
    index: Tensor
    replied: Tensor
    norms: Tensor
    """Trials × seats, like `rows`."""
    rows: Tensor
    """The number of rows that each client reports."""
    tiles: int = 1
    """The equal parts in which a row is read. See `in_tiles`."""

    @classmethod
    def of(cls, table: Tensor, index: Tensor, replied: Tensor, rows: Tensor) -> "Updates":
        return cls(table, index, replied, norms_of(table)[index], rows)

    @classmethod
    def packed(cls, table: Tensor, replied: Tensor, rows: Tensor) -> "Updates":
        """From one row of `table` for each seat that replied, in order."""
        if len(table) == 0:
            return cls.null(replied, rows)
        return cls.of(table, (replied.flatten().cumsum(0) - 1).clamp_(min=0).view_as(replied), replied, rows)

    @classmethod
    def null(cls, replied: Tensor, rows: Tensor) -> "Updates":
        index = torch.zeros_like(replied, dtype=torch.long)
        return cls(None, index, replied, index.float(), rows)

    def added_to(self, total: Tensor | None, weights: Tensor, size: int) -> Tensor | None:
        """Each trial's weighted sum of `size` values, added to `total` in place. None stands for zeros."""
        if self.table is None:
            return total
        if total is not None and len(self.table) == 1:
            return total.addcmul_((weights * self.replied).sum(1, keepdim=True), self.table[:, :size])
        index, replied = self.index, self.replied
        if self.tiles > 1:
            tile = torch.arange(self.tiles, device=index.device)[:, None]
            index = (index[:, None] * self.tiles + tile).flatten(0, 1)
            replied, weights = (part.repeat_interleave(self.tiles, 0) for part in (replied, weights))
        counts = replied.sum(1)
        summed = functional.embedding_bag(
            index[replied],
            self.table.view(len(self.table) * self.tiles, -1),
            counts.cumsum(0) - counts,
            mode="sum",
            per_sample_weights=weights[replied].to(self.table.dtype),
        )
        summed = summed.view(len(self.index), -1)[:, :size].to(weights.dtype).contiguous()
        return summed if total is None else total.add_(summed)

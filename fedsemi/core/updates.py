"""The updates that reach the server in a batch of trials, held as a table and an index into it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import functional

from fedsemi.core.errors import DivergedError


def norms_of(vectors: Tensor) -> Tensor:
    norms = vector_norm(vectors, dim=-1)
    # Clipping would turn an overflowed update into zeros, and hide it.
    if not norms.isfinite().all():
        raise DivergedError.at("a client's update")
    return norms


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

    def added_to(self, total: Tensor | None, weights: Tensor) -> Tensor | None:
        """Each trial's weighted sum, added to `total` in place. None stands for zeros."""
        if self.table is None:
            return total
        if total is not None and len(self.table) == 1:
            return total.addcmul_((weights * self.replied).sum(1, keepdim=True), self.table)
        counts = self.replied.sum(1)
        summed = functional.embedding_bag(
            self.index[self.replied],
            self.table,
            counts.cumsum(0) - counts,
            mode="sum",
            per_sample_weights=weights[self.replied],
        )
        return summed if total is None else total.add_(summed)

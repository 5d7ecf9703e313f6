"""Rows of data on a device, dealt out to clients."""

from dataclasses import dataclass
from functools import cached_property

import torch
from numpy.typing import ArrayLike
from torch import Tensor


@dataclass(frozen=True)
class Shards:
    """Client i holds the rows `rows[offsets[i]:offsets[i + 1]]` of `features` and `labels`."""

    features: Tensor
    labels: Tensor
    rows: Tensor
    offsets: Tensor

    @classmethod
    def single(cls, features: Tensor, labels: Tensor) -> "Shards":
        """One client that holds every row."""
        rows = torch.arange(len(labels), device=labels.device)
        return cls(features, labels, rows, rows.new_tensor([0, len(labels)]))

    def dealt(self, rows: ArrayLike, offsets: ArrayLike) -> "Shards":
        """The same table, held by other clients."""
        device = self.rows.device
        return Shards(
            self.features, self.labels, torch.as_tensor(rows, device=device), torch.as_tensor(offsets, device=device)
        )

    def only(self, client: int) -> "Shards":
        """A copy of one client's rows."""
        return Shards.single(*self.gather(self.rows[self.offsets[client] : self.offsets[client + 1]]))

    @property
    def everyone(self) -> Tensor:
        return torch.arange(len(self), device=self.rows.device)

    @cached_property
    def sizes(self) -> Tensor:
        return self.offsets.diff()

    @cached_property
    def squares(self) -> Tensor:
        """The squared norm of each row of `features`. DP-SGD needs it at every step."""
        return squared_norms(self.features)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def gather(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        flat = rows.reshape(-1)
        features = self.features.index_select(0, flat)
        return features.view(*rows.shape, *features.shape[1:]), self.labels.index_select(0, flat).view_as(rows)


def squared_norms(features: Tensor) -> Tensor:
    return torch.linalg.vector_norm(features.reshape(len(features), -1).float(), dim=1).square_()

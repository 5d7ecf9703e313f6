"""Where the canary points, and what is made of a release before it is compared with the canary."""

import torch
from torch import Tensor

from fedsemi.core.records import Record


class Aim(Record):
    """It is chosen on calibration pairs, and never sees a canary. The default takes every value as it is."""

    spans: list[tuple[int, int]] = []
    """The coordinates that the canary lies in, as ranges. Empty for all."""
    edges: list[float] = []
    slopes: list[float] = []
    """Each value is multiplied by the slope of the bin that its size falls in."""

    def dimensions(self, size: int) -> int:
        return sum(stop - start for start, stop in self.spans) or size

    def coordinates(self, device: torch.device) -> Tensor | None:
        return torch.cat([torch.arange(*span, device=device) for span in self.spans]) if self.spans else None

    def weighted(self, views: Tensor) -> Tensor:
        if not self.slopes:
            return views
        return views * views.new_tensor(self.slopes)[torch.bucketize(views.abs(), views.new_tensor(self.edges))]

"""A pair: one replay without the canary, and one with the same seed and a canary aimed at the first one's release."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vecdot

from fedsemi.audit.methods.aimed.aim import Aim
from fedsemi.core.rng import Rng
from fedsemi.core.subject import Step
from fedsemi.core.workspace import SECONDS_PER_VALUE, cached_columns
from fedsemi.stats.cosine import cosine_at, null_score
from fedsemi.stats.strata import Strata

# In fewer dimensions the cosines that matter come close enough to 1 for single precision to blur them.
_FEW_DIMENSIONS = 1_000
# Between these lengths, no square of a view's values overflows, and those that underflow add nothing.
_USUAL_LENGTHS = (1e-10, 1e15)


@dataclass(frozen=True)
class AimedPairs:
    step: Step
    aim: Aim
    strata: Strata
    on_absent: Callable[[Tensor], None] | None = None
    """Calibration's look at the releases without the canary."""

    @property
    def dimensions(self) -> int:
        return self.aim.dimensions(sum(self.step.sizes))

    def batch_size(self, device_type: str) -> int:
        return self.step.batch_size(device_type)

    def run(self, first: int, count: int, rng: Rng) -> dict[str, Tensor]:
        size, replay, coordinates = self.dimensions, rng.child("replay"), self.aim.coordinates(rng.device)
        # With one stratum the canary is uniform around any axis, which saves the first replay.
        aims = len(self.strata.edges) > 2
        views = self.step.views(None, count, replay) if aims else rng.child("axis").normal(count, sum(self.step.sizes))
        if self.on_absent:
            self.on_absent(views)
        absent = self.strata.draw(first, rng.child("tail").uniform(count).cpu().numpy())
        cosines = torch.as_tensor(cosine_at(absent, size), device=rng.device)
        canaries = _at_cosines(*self._axes(views, coordinates), cosines, rng.child("direction"))
        del views
        sent = canaries.float()
        if coordinates is not None:
            sent = sent.new_zeros(count, sum(self.step.sizes)).index_copy_(1, coordinates, sent)
        axes, lengths = self._axes(self.step.views(sent, count, replay), coordinates)
        present = null_score((_products(canaries, axes) / lengths)[:, 0].cpu().numpy(), size)
        return {"absent": torch.from_numpy(absent), "present": torch.from_numpy(present)}

    def _axes(self, views: Tensor, coordinates: Tensor | None) -> tuple[Tensor, Tensor]:
        """With their lengths. A view that is zero or not finite has no cosine, so a fixed vector takes its place."""
        views = self.aim.weighted(views if coordinates is None else views[:, coordinates])
        if views.shape[1] < _FEW_DIMENSIONS:
            views = views.double()
        lengths, (least, most) = _lengths(views), _USUAL_LENGTHS
        if (usual := (lengths > least) & (lengths < most)).all():
            return views, lengths
        largest = torch.where(usual, 1, views.abs().amax(1, keepdim=True))
        axes = views / largest
        axes[~(largest.isfinite() & (largest > 0))[:, 0]] = 1
        return axes, _lengths(axes)


def pair_seconds(step: Step) -> float:
    return 2 * step.seconds + SECONDS_PER_VALUE * sum(step.sizes)


def _at_cosines(axes: Tensor, lengths: Tensor, cosines: Tensor, rng: Rng) -> Tensor:
    """For each axis, a uniform draw among the unit vectors at that cosine with it."""
    sideways = rng.normal(*axes.shape).to(axes.dtype)
    sideways.addcmul_(axes, (_products(sideways, axes) / lengths.square()).to(axes.dtype), value=-1)
    sines = ((1 - cosines) * (1 + cosines)).sqrt()[:, None]
    sideways.mul_((sines / _lengths(sideways)).to(axes.dtype))
    return sideways.addcmul_(axes, (cosines[:, None] / lengths).to(axes.dtype))


def _lengths(vectors: Tensor) -> Tensor:
    return _products(vectors, vectors).sqrt_()


def _products(left: Tensor, right: Tensor) -> Tensor:
    """Row by row, as a column of doubles. In one long chain of single precision, 10⁸ squares lose 1% of their sum."""
    parts = [vecdot(left[:, columns], right[:, columns]) for columns in cached_columns(left)]
    return torch.stack(parts, 1).sum(1, keepdim=True, dtype=torch.float64)

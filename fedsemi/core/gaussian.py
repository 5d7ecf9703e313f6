"""Likelihood ratios between Gaussians whose covariances are low rank plus a multiple of the identity."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm
from torch.nn import functional

# The basis is rotated in place, a cache's worth of columns at a time.
_COLUMNS_AT_ONCE = 4096
# Below this share of the largest eigenvalue, float32 resolves nothing.
_RESOLUTION = 1e-6


@dataclass(frozen=True)
class Spectrum:
    """The covariance basisᵀ·diag(values)·basis + floor·I. The basis's rows are orthonormal; values fall."""

    basis: Tensor
    values: Tensor
    floor: float = 0.0

    @classmethod
    def of_rows(cls, rows: Tensor, floor: float = 0.0) -> "Spectrum":
        """Of rowsᵀ·rows + floor·I. The basis takes over the memory of `rows`."""
        if len(rows) > rows.shape[1]:
            rows = torch.linalg.qr(rows, mode="r").R
        return cls._of_gram(rows, torch.mm(rows, rows.T), floor)

    @classmethod
    def _of_gram(cls, rows: Tensor, gram: Tensor, floor: float) -> "Spectrum":
        # Scaled, because the eigensolver underflows on the tiny updates of a tiny learning rate.
        scale = gram.diagonal().sum().clamp(min=1e-37)
        values, vectors = torch.linalg.eigh(gram / scale)
        kept = (values > _RESOLUTION * values[-1:]).nonzero()[:, 0].flip(0)
        values = values[kept] * scale
        rotation = (vectors[:, kept] / values.sqrt()).T.contiguous()
        for columns in rows.split(_COLUMNS_AT_ONCE, 1):
            columns[: len(kept)] = torch.mm(rotation, columns)
        return cls(rows[: len(kept)], values, floor)

    def shrunk(self, samples: int) -> "Spectrum":
        """Oracle approximating shrinkage (Chen et al. 2010): few samples miss the variance outside their span."""
        size, values = self.basis.shape[1], self.values.double()
        trace, squares = float(values.sum()), float(values.square().sum())
        spread = squares - trace**2 / size
        share = min((squares + trace**2) / ((samples + 1) * spread), 1.0) if spread > 0 else 1.0
        return Spectrum(self.basis, self.values * (1 - share), self.floor + share * trace / size)

    def above(self, least: float) -> "Spectrum":
        """Without the directions whose variance is below `least`; the floor takes their variance."""
        rank = int((self.values > least).sum())
        spilled = float(self.values[rank:].sum()) / self.basis.shape[1]
        basis = self.basis if rank == len(self.basis) else self.basis[:rank].clone()
        return Spectrum(basis, self.values[:rank], self.floor + spilled)

    def plus(self, vector: Tensor) -> "Spectrum":
        """With vector·vectorᵀ added."""
        rows = torch.cat([self.basis, vector])
        rows[:-1] *= self.values.sqrt()[:, None]
        # The basis is orthonormal, so only the new row's products are unknown.
        gram = torch.diag(functional.pad(self.values, (0, 1)))
        gram[-1] = gram[:, -1] = rows @ vector[0]
        return Spectrum._of_gram(rows, gram, self.floor)


@dataclass(frozen=True)
class LogRatio:
    """x·weights + offset − ½·(x − centre)ᵀ·curvature·(x − centre), for each row x of a batch."""

    weights: Tensor
    offset: Tensor
    distance: Tensor
    """The squared Mahalanobis distance between the two means."""
    curvature: Spectrum | None = None
    centre: Tensor | None = None

    def __call__(self, rows: Tensor) -> Tensor:
        ratio = (rows @ self.weights[0] if len(self.weights) == 1 else vecdot(rows, self.weights)) + self.offset
        if self.curvature is None:
            return ratio
        centred = rows if self.centre is None else rows - self.centre
        along = torch.mm(centred, self.curvature.basis.T).square_() @ self.curvature.values
        return ratio - (along + self.curvature.floor * vector_norm(centred, dim=1).square_()) / 2


@dataclass(frozen=True)
class GaussianPair:
    """N(shift, present·Σ + noise·I) against N(0, absent·Σ + noise·I), with Σ given by `spectrum`."""

    spectrum: Spectrum
    absent: float
    present: float
    noise: float = 0.0

    @classmethod
    def of_replacement(cls, covariance: Spectrum, draws: float) -> "GaussianPair":
        """For the centred sum of `draws` draws, in the present world with the target in place of one."""
        return cls(covariance, absent=draws, present=draws - 1)

    def solve(self, vectors: Tensor) -> Tensor:
        """Multiply by the inverse of the present world's covariance."""
        along, elsewhere = self._variances(self.present)
        basis = self.spectrum.basis
        inside = torch.mm(torch.mm(vectors, basis.T) * (elsewhere / along - 1), basis)
        return inside.add_(vectors).div_(elsewhere)

    def distance(self, shifts: Tensor) -> Tensor:
        """The product of each shift with its `solve`, at half the cost."""
        along, elsewhere = self._variances(self.present)
        inside = torch.mm(shifts, self.spectrum.basis.T).square() @ (elsewhere / along - 1)
        return (vector_norm(shifts, dim=1).square() + inside).clamp(min=0) / elsewhere

    def log_ratio(self, shifts: Tensor, centre: Tensor | None = None) -> LogRatio:
        """`centre` is the absent world's mean, if that is not 0."""
        weights = self.solve(shifts)
        distance = vecdot(shifts, weights)
        offset = -distance / 2 if centre is None else -distance / 2 - weights @ centre[0]
        if self.absent == self.present:
            return LogRatio(weights, offset, distance)
        (along0, elsewhere0), (along1, elsewhere1) = self._variances(self.absent), self._variances(self.present)
        others = self.spectrum.basis.shape[1] - len(along0)
        volume = (along0 / along1).log().sum() + others * math.log(elsewhere0 / elsewhere1)
        flat = 1 / elsewhere1 - 1 / elsewhere0
        curvature = Spectrum(self.spectrum.basis, 1 / along1 - 1 / along0 - flat, flat)
        return LogRatio(weights, offset + volume / 2, distance, curvature, centre)

    def _variances(self, count: float) -> tuple[Tensor, float]:
        """Along each direction of the basis, and in every other direction."""
        values = count * self.spectrum.values
        least = _RESOLUTION * float(values[:1].sum())
        elsewhere = max(count * self.spectrum.floor + self.noise, least) or 1.0
        return values + elsewhere, elsewhere

"""SeMI scores of records on one step of a system whose learning rate, cohort and noise are not known."""

import torch
from torch import Tensor

from fedsemi.core.gaussian import GaussianPair, Spectrum

# The step's length along the mean gradient says little about one record, so that direction is discounted.
_MEAN_DISCOUNT = 30


class StepScorer:
    def __init__(self, step: Tensor, reference: Tensor) -> None:
        """`reference` holds the negative gradients of reference records, and is overwritten."""
        self._mean = reference.mean(0, keepdim=True)
        spectrum = Spectrum.of_rows(reference.sub_(self._mean).div_(len(reference) ** 0.5))
        spectrum = spectrum.shrunk(len(reference)).plus(_MEAN_DISCOUNT * self._mean)
        step = step / step.norm().clamp(min=1e-37)
        self._pair = GaussianPair(spectrum, 1, 1, _likeliest_noise(step, spectrum))
        (self._whitened_step,) = self._pair.solve(step)

    def __call__(self, updates: Tensor) -> Tensor:
        """Each record's log likelihood ratio, scaled and shifted to a like spread. `updates` is overwritten."""
        shifts = updates.sub_(self._mean)
        return shifts @ self._whitened_step / self._pair.distance(shifts).clamp(min=1e-37).sqrt()


def standardised(scores: Tensor) -> Tensor:
    """Records × steps, in standard deviations of each step's records. No record is treated apart."""
    spread = scores.std(0)
    return (scores - scores.mean(0)) / torch.where(spread > 0, spread, 1)


def _likeliest_noise(step: Tensor, spectrum: Spectrum) -> float:
    """The ρ under which step ~ N(0, c·(Σ + ρI)) is likeliest, with c at its best."""
    size, values = step.shape[1], spectrum.values.double()
    along = (spectrum.basis @ step[0]).double().square()
    elsewhere = (step.double().square().sum() - along.sum()).clamp(min=0)
    typical = max(float(values.sum()) / size, 1e-37)
    noises = typical * torch.logspace(-3, 5, 33, dtype=torch.float64, device=step.device)
    floors = noises + spectrum.floor
    variances = values + floors[:, None]
    scales = (along / variances).sum(1) + elsewhere / floors
    deviances = variances.log().sum(1) + (size - len(values)) * floors.log() + size * scales.log()
    return float(noises[deviances.argmin()])

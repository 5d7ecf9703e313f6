"""Choosing an aim, and measuring a step's shift, on pairs that are never counted."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsemi.audit.methods.aimed.aim import Aim
from fedsemi.audit.methods.aimed.pairs import AimedPairs
from fedsemi.core.rng import Rng
from fedsemi.core.subject import Step
from fedsemi.stats import Floats
from fedsemi.stats.cosine import LEAST_DIMENSIONS
from fedsemi.stats.strata import Strata

# Enough to tell a coordinate without noise from one that happens to be quiet.
_PAIRS = 8
# Calibration aims where a usual δ makes the bound look.
_RARE = Strata((1.0, 5e-5, 0.0), (0.0, 1.0))
# A coordinate with under this share of the typical variance is bare: one with noise gets there once in 10⁷.
_BARE = 0.01
# A tensor is weak if its variance is lower by this share, and by this many standard errors.
_WEAKER, _CLEARLY = 0.04, 5.0
# More bare stretches than these would add no dimensions that the bound needs, and are stored with the run.
_MOST_SPANS = 2_000
# The plain aim loses nothing to calibration's luck, so another must shift the score by this much more.
_BETTER = 1.02
# Values are binned most finely at both ends, where bare coordinates and bounded noise give a canary away.
_BIN_SHARES = (0.01, 0.03, 0.1, 0.3, 0.7, 0.9, 0.97, 0.99, 0.997)
# Slopes are fitted on so many replays, and on no more values than this.
_FITTED_REPLAYS, _FITTED_VALUES = 64, 2**22
# Two replays of one seed that agree to this share differ by rounding alone.
_SAME = 1e-4


@dataclass(frozen=True)
class Calibration:
    aim: Aim
    shift: float
    """The mean of the present score less the absent one."""
    replayable: bool


def shifts(step: Step, aim: Aim, pairs: int, rng: Rng, on_absent: Callable[[Tensor], None] | None = None) -> Floats:
    """Equal streams give every step the same seeds and absent scores."""
    experiment, found = AimedPairs(step, aim, _RARE, on_absent), []
    for first, count in _batches(step, pairs, rng):
        scores = experiment.run(first, count, rng.child(first))
        found.append((scores["present"] - scores["absent"]).numpy())
    return np.concatenate(found)


def calibrate(step: Step, rng: Rng) -> Calibration:
    noise = _Noise()
    found = [(Aim(), shifts(step, Aim(), _PAIRS, rng, noise.add))]
    others = [*_weak_subspaces(noise.squares / _PAIRS, list(step.sizes))]
    if noise.is_odd():
        others.append(_value_by_value(step, rng.child("slopes")))
    found += [(aim, shifts(step, aim, _PAIRS, rng)) for aim in others]
    # The bound follows the low shifts more than the mean.
    worth = [(values.mean() - values.std()) / (_BETTER if place else 1) for place, (_, values) in enumerate(found)]
    aim, values = found[int(np.argmax(worth))]
    once, again = (step.views(None, 1, rng.child("repeat")).nan_to_num() for _ in range(2))
    return Calibration(aim, float(values.mean()), bool((once - again).abs().max() <= _SAME * once.abs().max()))


class _Noise:
    """The releases without the canary, summed up as they come."""

    def __init__(self) -> None:
        self.squares = torch.zeros(())
        self._kurtoses: list[float] = []

    def add(self, views: Tensor) -> None:
        squares = views.nan_to_num(0, 0, 0).double().square_()
        self.squares = squares.sum(0) + self.squares
        self._kurtoses += (squares.square().mean(1) / squares.mean(1).square()).nan_to_num(3).tolist()

    def is_odd(self) -> bool:
        """Whether its shape is clearly not Gaussian, which no fit could improve on."""
        return abs(np.mean(self._kurtoses) - 3) > _CLEARLY * math.sqrt(24 / (len(self._kurtoses) * len(self.squares)))


def _weak_subspaces(variances: Tensor, sizes: list[int]) -> Iterator[Aim]:
    """A direction that is spread over all coordinates misses a fault in a few."""
    bare = variances <= _BARE * variances.mean()
    if LEAST_DIMENSIONS <= int(bare.sum()) < len(bare):
        rims = torch.nn.functional.pad(bare.to(torch.int8), (1, 1)).diff().nonzero().view(-1, 2)
        yield Aim(spans=rims[:_MOST_SPANS].tolist())
    by_tensor, starts = [float(part.mean()) for part in variances.split(sizes)], np.cumsum([0, *sizes]).tolist()
    whole, spans, held, total, offered = float(variances.mean()), [], 0, 0.0, 0
    for place in np.argsort(by_tensor)[:-1].tolist():
        spans.append((starts[place], starts[place + 1]))
        held, total = held + sizes[place], total + sizes[place] * by_tensor[place]
        weak = total / held < whole * (1 - max(_WEAKER, _CLEARLY * math.sqrt(2 / (_PAIRS * held))))
        # Each candidate is ten times the last: small ones have less noise, and large ones a tighter bound.
        if weak and held >= max(LEAST_DIMENSIONS, 10 * offered):
            offered = held
            yield Aim(spans=sorted(spans))


def _value_by_value(step: Step, rng: Rng) -> Aim:
    """Regresses the canary on the release, within bins of the values' sizes."""
    size, sent, seen = sum(step.sizes), [], []
    replays = min(_FITTED_REPLAYS, math.ceil(_FITTED_VALUES / size))
    for first, count in _batches(step, replays, rng):
        canaries = torch.nn.functional.normalize(rng.child("direction", first).normal(count, size))
        seen.append(step.views(canaries, count, rng.child(first)).nan_to_num(0, 0, 0).flatten().cpu())
        sent.append(canaries.flatten().cpu())
    canary, view = (torch.cat(parts)[:_FITTED_VALUES].double().numpy() for parts in (sent, seen))
    edges = np.unique(np.quantile(np.abs(view), _BIN_SHARES))
    bins = np.searchsorted(edges, np.abs(view))
    products, squares = (np.bincount(bins, view * other, len(edges) + 1) for other in (canary, view))
    with np.errstate(divide="ignore", invalid="ignore"):
        # A slope is shrunk by as much of it as chance would give.
        slopes = np.nan_to_num(products / squares * np.maximum(1 - squares / size / products**2, 0), posinf=0, neginf=0)
    return Aim(edges=edges.tolist(), slopes=(slopes / (np.abs(slopes).max() or 1)).tolist())


def _batches(step: Step, pairs: int, rng: Rng) -> Iterator[tuple[int, int]]:
    batch = step.batch_size(rng.device.type)
    return ((first, min(batch, pairs - first)) for first in range(0, pairs, batch))

"""Choosing an aim, and measuring a step's shift, on pairs that are never counted."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

from fedsemi.audit.methods.aimed.aim import Aim
from fedsemi.audit.methods.aimed.pairs import AimedPairs
from fedsemi.core.auditor import BARE
from fedsemi.core.rng import Rng
from fedsemi.core.subject import Step
from fedsemi.core.workspace import Advance, cached_columns
from fedsemi.stats import Floats
from fedsemi.stats.cosine import LEAST_DIMENSIONS
from fedsemi.stats.strata import Strata

# Enough to tell a coordinate without noise from one that happens to be quiet.
_PAIRS = 8
# Calibration aims where a usual δ makes the bound look.
_RARE = Strata((1.0, 5e-5, 0.0), (0.0, 1.0))
# Where a present score does not follow the absent one, every pair is best spent on a plain draw.
UNAIMED = Strata((1.0, 0.0), (1.0,))
# A tensor is weak if its variance is lower by this share, and by this many standard errors.
_WEAKER, _CLEARLY = 0.04, 5.0
# Each weak subspace is so much larger than the last: small ones have less noise, and large ones a tighter bound.
_GROWTH = 10
# Strata are planned for this quantile of the shifts, which passes over rounds that were skipped.
_TYPICAL = 0.75
# Rounding leaves fewer exact zeros than this share in a release with noise everywhere.
_MANY_ZEROS = 0.01
# A kurtosis nearer than this to a Gaussian's leaves a fit nothing to gain, however many values show it.
_ODD_KURTOSIS = 0.01
# Ten times the share of noised coordinates that look bare by chance, which in a large model are dozens.
_BARE_BY_CHANCE = 1e-6
# More bare stretches than these would add no dimensions that the bound needs, and are stored with the run.
_MOST_SPANS = 2_000
# The plain aim loses nothing to calibration's luck, so another must promise this much more.
_PLAIN_BONUS = 1.02
# Values are binned most finely at both ends, where bare coordinates and bounded noise give a canary away.
_BIN_SHARES = (0.02, 0.05, 0.1, 0.14, 0.2, 0.3, 0.7, 0.9, 0.97, 0.99, 0.997)
# Slopes are fitted on so many replays, and on no more values than this.
_FITTED_REPLAYS, _FITTED_VALUES = 64, 2**22
# Two replays of one seed that agree to this share differ by rounding alone.
_SAME = 1e-4


@dataclass(frozen=True)
class Calibration:
    aim: Aim
    shift: float | None
    """Of the present score from the absent one. None where it does not follow that, so that aiming gains nothing."""
    replayable: bool


def shifts(step: Step, aim: Aim, pairs: int, rng: Rng) -> Floats:
    """Equal streams give every step the same seeds and absent scores."""
    absent, present = _scores(AimedPairs(step, aim, _RARE), pairs, rng)
    return present - absent


def calibrate(step: Step, rng: Rng, advance: Advance = lambda share: None) -> Calibration:
    """`advance` is told each share of the plain aim's pairs, which are all that a Gaussian step needs."""
    noise = _Noise()

    def look(views: Tensor) -> None:
        noise.add(views)
        advance(len(views) / _PAIRS)

    found = [_aimed(AimedPairs(step, Aim(), _RARE, look), rng)]
    others = [*_weak_subspaces(noise.squares.div_(_PAIRS), list(step.sizes))]
    if noise.is_odd():
        others.append(_value_by_value(step, rng.child("slopes")))
    found += [_aimed(AimedPairs(step, aim, _RARE), rng) for aim in others]
    found += [_unaimed(step, one.aim, rng) for one in found if one.aim.slopes or one.shift < 0]
    best = max(found, key=lambda one: one.epsilon * (_PLAIN_BONUS if one is found[0] and one.epsilon > 0 else 1))
    once, again = (step.views(None, 1, rng.child("repeat")).nan_to_num() for _ in range(2))
    replayable = bool(again.sub_(once).abs_().max() <= _SAME * once.abs_().max())
    return Calibration(best.aim, best.shift if best.aimed else None, replayable)


class _Candidate(NamedTuple):
    aim: Aim
    aimed: bool
    shift: float
    epsilon: float
    """Roughly what it would certify."""


def _aimed(experiment: AimedPairs, rng: Rng) -> _Candidate:
    absent, present = _scores(experiment, _PAIRS, rng)
    shift, rare = present - absent, float(absent.mean())
    # The bound follows the low shifts more than the mean.
    epsilon = special.log_ndtr(-rare) - special.log_ndtr(-rare - shift.mean() + shift.std())
    return _Candidate(experiment.aim, True, float(np.quantile(shift, _TYPICAL)), float(epsilon))


def _unaimed(step: Step, aim: Aim, rng: Rng) -> _Candidate:
    _, present = _scores(AimedPairs(step, aim, UNAIMED), _PAIRS, rng)
    return _Candidate(aim, False, 0.0, float(math.log(0.5) - special.log_ndtr(-np.median(present))))


def _scores(experiment: AimedPairs, pairs: int, rng: Rng) -> tuple[Floats, Floats]:
    batches = [experiment.run(first, count, rng.child(first)) for first, count in _batches(experiment.step, pairs, rng)]
    absent, present = (torch.cat([batch[side] for batch in batches]).numpy() for side in ("absent", "present"))
    return absent, present


class _Noise:
    """The releases without the canary, summed up as they come."""

    def __init__(self) -> None:
        self.squares = torch.zeros((), device="cpu")
        self._kurtoses: list[float] = []
        self._zeros: list[float] = []

    def add(self, views: Tensor) -> None:
        count, size = views.shape
        if not self.squares.dim():
            self.squares = views.new_zeros(size, dtype=torch.float64)
        nonzero, second, fourth = views.new_zeros(3, count, dtype=torch.float64)
        for columns in cached_columns(views):
            squares = views[:, columns].nan_to_num(0, 0, 0).double().square_()
            self.squares[columns] += squares.sum(0)
            second += squares.sum(1)
            fourth += squares.square().sum(1)
            nonzero += squares.sign_().sum(1)
        self._zeros += (1 - nonzero / size).tolist()
        self._kurtoses += (size * fourth / second.square()).nan_to_num(3).tolist()

    def is_odd(self) -> bool:
        """Whether its shape is clearly not Gaussian, which no fit could improve on."""
        error = math.sqrt(24 / (len(self._kurtoses) * len(self.squares)))
        return abs(fmean(self._kurtoses) - 3) > max(_CLEARLY * error, _ODD_KURTOSIS) or any(
            _MANY_ZEROS < share < 1 for share in self._zeros
        )


def _weak_subspaces(variances: Tensor, sizes: list[int]) -> Iterator[Aim]:
    """A direction that is spread over all coordinates misses a fault in a few."""
    bare = variances <= BARE * variances.mean()
    if max(LEAST_DIMENSIONS, _BARE_BY_CHANCE * len(bare)) <= int(bare.count_nonzero()) < len(bare):
        rims = torch.nn.functional.pad(bare.to(torch.int8), (1, 1)).diff().nonzero().view(-1, 2)
        yield Aim(spans=rims[:_MOST_SPANS].tolist())
    by_tensor, starts = [float(part.mean()) for part in variances.split(sizes)], np.cumsum([0, *sizes]).tolist()
    whole, spans, held, total, offered = float(variances.mean()), [], 0, 0.0, 0
    for place in np.argsort(by_tensor)[:-1].tolist():
        spans.append((starts[place], starts[place + 1]))
        held, total = held + sizes[place], total + sizes[place] * by_tensor[place]
        weak = total / held < whole * (1 - max(_WEAKER, _CLEARLY * math.sqrt(2 / (_PAIRS * held))))
        if weak and held >= max(LEAST_DIMENSIONS, _GROWTH * offered):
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
    # The zeros of a sparse release would take up the finest bins.
    edges = np.unique(np.quantile(np.abs(view[view != 0] if view.any() else view), _BIN_SHARES))
    bins = np.searchsorted(edges, np.abs(view))
    products, squares = (np.bincount(bins, view * other, len(edges) + 1) for other in (canary, view))
    with np.errstate(divide="ignore", invalid="ignore"):
        # A slope is shrunk by as much of it as chance would give.
        slopes = np.nan_to_num(products / squares * np.maximum(1 - squares / size / products**2, 0), posinf=0, neginf=0)
    return Aim(edges=edges.tolist(), slopes=(slopes / (np.abs(slopes).max() or 1)).tolist())


def _batches(step: Step, pairs: int, rng: Rng) -> Iterator[tuple[int, int]]:
    batch = step.batch_size(rng.device.type)
    return ((first, min(batch, pairs - first)) for first in range(0, pairs, batch))

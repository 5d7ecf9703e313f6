"""Replays of one step of an app's optimiser, for aimed pairs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from scipy import stats
from torch import Tensor

from fedsemi.apps.dpsgd.protocol import Fit
from fedsemi.apps.protocol import Follow, PauseAtStep, StepReplays
from fedsemi.apps.replays import App
from fedsemi.core.rng import Rng
from fedsemi.core.workspace import block_size_for

# What a replay costs on an ordinary core, in seconds: by itself, for each tensor, and for each value in each row.
_STEP_S, _TENSOR_S, _VALUE_S, _ROW_VALUE_S = 2e-4, 8e-5, 1e-8, 2e-9
_BACKWARD_S, _FORK_S = 2e-3, 0.1
# The noise of two seeds is alike by so many standard errors only where part of it was drawn before the step.
_ALIKE, _MOST_ALIKE = 5.0, 0.99
# The chance that such noise is shorter than is allowed for.
_SHORT_NOISE = 1e-6
# Noise is measured to half a percent on so many values.
_NOISE_VALUES, _MOST_NOISE_REPLAYS = 20_000, 512
_LARGEST_BATCH = 256


@dataclass(frozen=True, eq=False)
class OptimiserStep:
    app: App
    follow: Follow
    number: int
    fit: Fit
    copies: int
    """Of the record in the batch."""
    padding: float = 0.0
    """The deviation of further noise that the observer adds."""

    @property
    def sizes(self) -> Sequence[int]:
        return self.fit.sizes

    @property
    def seconds(self) -> float:
        rows = max(self.fit.rows, self.copies)
        values = self.fit.values * (_VALUE_S + rows * _ROW_VALUE_S)
        extra = _BACKWARD_S * self.fit.backward + _FORK_S * self.fit.leaves_traces
        return _STEP_S + _TENSOR_S * len(self.sizes) + values + extra

    def batch_size(self, device_type: str) -> int:
        return min(block_size_for(2 * self.seconds), _LARGEST_BATCH)

    def views(self, directions: Tensor | None, pairs: int, rng: Rng) -> Tensor:
        name = tuple(rng.child("replays").integers(2**62, 2).tolist())
        sent = None if directions is None else directions.float().cpu().numpy()
        jobs = StepReplays(self.fit, self.copies, [(*name, place) for place in range(pairs)], sent)
        views = torch.from_numpy(self.app.paused_runs.steps.replay(PauseAtStep(self.number, self.follow), jobs))
        views = views.to(rng.device)
        return views + self.padding * rng.child("padding").normal(*views.shape) if self.padding else views

    def settled(self, rng: Rng) -> "OptimiserStep":
        """Noise that was drawn before the step has one length in all replays, which may be short by chance.

        More noise makes up for that. It can only lower the bound.
        """
        one, other = self.views(None, 2, rng).double().nan_to_num(0, 0, 0)
        shared, size = float(one @ other), len(one)
        if shared <= min(_ALIKE / math.sqrt(size), _MOST_ALIKE) * float(one.norm() * other.norm()):
            return self
        return replace(self, padding=math.sqrt(shared * (1 / stats.chi2.ppf(_SHORT_NOISE, size) - 1 / size)))

    def shift(self, rng: Rng) -> float:
        """Of one copy, in standard deviations of the noise."""
        plain, size = replace(self, copies=1, padding=0.0), sum(self.sizes)
        count = min(math.ceil(_NOISE_VALUES / size), _MOST_NOISE_REPLAYS)
        directions = torch.nn.functional.normalize(rng.child("directions").normal(count, size))
        null, present = (plain.views(sent, count, rng).double() for sent in (None, directions))
        response, noise = float(((present - null) * directions).sum(1).mean()), float(null.square().mean().sqrt())
        return response / noise if noise else math.inf

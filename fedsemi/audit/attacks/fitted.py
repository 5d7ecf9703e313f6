"""`semi` where the server's state cannot be undone: features of each step, to which a score is fitted."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from fedsemi.audit.observer import Attack, Briefing, Evidence, Releases


def step_features(seen: Releases, direction: Tensor) -> Tensor:
    """Each step's projection on `direction`, then its squared norm: some faults change only the noise's scale."""
    steps = [after - before for before, after in pairwise(seen.values)]
    return torch.stack([step @ direction for step in steps] + [step.square().sum(1) for step in steps], 1)


def _features(briefing: Briefing, rounds: Sequence[int]) -> Evidence:
    (round_,) = rounds
    unit = briefing.study.canary_unit(briefing.canary, round_)
    (direction,) = briefing.study.reference(round_).pair().solve(unit)
    return lambda seen: step_features(seen, direction)


FITTED_SEMI = Attack(_features, lambda features: features)

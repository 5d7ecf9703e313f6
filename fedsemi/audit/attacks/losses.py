"""Attacks on the canary's loss: at τ, at its sharpest drop, or from first to last (Jagielski et al. 2023)."""

from collections.abc import Callable, Sequence

from torch import Tensor

from fedsemi.audit.observer import Attack, Briefing, Evidence, by_round

_DAMPING = 0.0005
_Prepare = Callable[[Briefing, Sequence[int]], Evidence]


def _difference(before: Tensor, after: Tensor) -> Tensor:
    return before.mean(1) - after.mean(1)


def _ratio(before: Tensor, after: Tensor) -> Tensor:
    return (_DAMPING + before.mean(1)) / (_DAMPING + after.mean(1))


def _each_round(drop: Callable[[Tensor, Tensor], Tensor]) -> _Prepare:
    return lambda _, rounds: lambda seen: by_round([drop(*seen.around(round_)) for round_ in rounds])


def _whole_run(drop: Callable[[Tensor, Tensor], Tensor]) -> _Prepare:
    return lambda _, rounds: lambda seen: drop(*seen.values)


LOSS_DIFF = Attack(_each_round(_difference))
LOSS_RATIO = Attack(_each_round(_ratio))
DELTA_DIFF = Attack(LOSS_DIFF.prepare, lambda drops: drops.amax(1))
DELTA_RATIO = Attack(LOSS_RATIO.prepare, lambda drops: drops.amax(1))
BACK_FRONT_DIFF = Attack(_whole_run(_difference), lambda drop: drop)
BACK_FRONT_RATIO = Attack(_whole_run(_ratio), lambda drop: drop)

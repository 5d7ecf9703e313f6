"""The cosine between the model's step and the canary's update, as earlier audits of FL use it."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor
from torch.linalg import vecdot, vector_norm

from fedsemi.audit.observer import Attack, Briefing, Evidence, Releases, by_round


def _cosines(briefing: Briefing, rounds: Sequence[int]) -> Evidence:
    tests = {round_: briefing.at_each_model(round_, lambda unit: partial(_cosine, unit)) for round_ in rounds}

    def column(seen: Releases, round_: int) -> Tensor:
        before, after = seen.around(round_)
        return tests[round_](before)(after - before)

    return lambda seen: by_round([column(seen, round_) for round_ in tests])


def _cosine(unit: Tensor, steps: Tensor) -> Tensor:
    return vecdot(steps, unit) / (vector_norm(steps, dim=1) * vector_norm(unit, dim=1)).clamp_(min=1e-37)


COSINE = Attack(_cosines)

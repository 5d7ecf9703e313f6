"""The worst case: an oversized update, in a direction in which the honest clients hardly move."""

from torch import Tensor

from fedsemi.audit.canary import Canary
from fedsemi.core.gaussian import GaussianPair
from fedsemi.core.insertion import Insertion
from fedsemi.audit.study import Study

# So that a system that does not clip is caught.
_OVERSIZE = 10
_WHITENINGS = 3


def choose(study: Study, insertion: Insertion) -> Canary:
    direction = study.system.rng("canary").normal(1, study.system.model.size)
    norm = 0.0
    for round_ in insertion.spaced():
        direction = quiet_directions(study, round_, direction)
        norm = max(norm, oversized_norm(study, round_))
    return Canary(study.split.clients.mean_size, vector=direction * norm)


def quiet_directions(study: Study, round_: int, directions: Tensor) -> Tensor:
    """Inverse iteration turns each direction towards the least honest variance."""
    honest = GaussianPair(study.reference(round_).honest_spread, 1, 1)
    for _ in range(_WHITENINGS):
        directions = honest.solve(directions)
        directions /= directions.abs().amax(1, keepdim=True)
    return directions / directions.norm(dim=1, keepdim=True)


def oversized_norm(study: Study, round_: int) -> float:
    clip_norm = float(study.system.mechanism.clip_norm(study.seen_before(round_).mechanism))
    return _OVERSIZE * max(clip_norm, study.reference(round_).largest_norm)

"""An oversized update, in a direction in which the honest clients hardly move."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import normalize

from fedsemi.core.auditor import Auditor, Contribution
from fedsemi.core.canary import OVERSIZE, Canary, Candidates
from fedsemi.core.gaussian import GaussianPair

# Each takes off all but a small share of what the direction has in common with the honest updates.
_WHITENINGS = 3


class Update(Canary):
    def draw(self, auditor: Auditor, candidates: Candidates, rounds: Sequence[int]) -> Contribution:
        direction, norm = auditor.rng("canary").normal(1, auditor.dimensions), 0.0
        for round_ in rounds:
            direction = quiet_directions(auditor, round_, direction)
            norm = max(norm, oversized_norm(auditor, round_))
        # However few they are: aimed pairs need ten.
        if (bare := auditor.bare_coordinates(rounds[0])) is not None:
            direction = normalize(direction * bare)
        return Contribution(update=direction * norm)


def quiet_directions(auditor: Auditor, round_: int, directions: Tensor) -> Tensor:
    """Inverse iteration turns each direction towards the least honest variance."""
    honest = GaussianPair(auditor.reference(round_).honest_spread, 1, 1)
    for _ in range(_WHITENINGS):
        directions = honest.solve(directions)
        directions /= directions.abs().amax(1, keepdim=True)
    return directions / directions.norm(dim=1, keepdim=True)


def oversized_norm(auditor: Auditor, round_: int) -> float:
    return OVERSIZE * max(auditor.clip_norm(round_), auditor.reference(round_).largest_norm)

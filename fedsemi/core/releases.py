"""What an observer sees of a batch of trials."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Releases:
    """What is seen after each of `rounds`: models, or the canary's losses. The first is where trials start.

    Each value has a row for each trial, or one row for all.
    """

    rounds: Sequence[int]
    values: Sequence[Tensor]

    def around(self, round_: int) -> tuple[Tensor, Tensor]:
        """The last release before this round, and the first that holds it."""
        step = step_of(self.rounds, round_)
        return self.values[step], self.values[step + 1]

    def ends(self) -> "Releases":
        """The initial model is public, so it goes with the last."""
        return Releases([self.rounds[0], self.rounds[-1]], [self.values[0], self.values[-1]])


def step_of(released: Sequence[int], round_: int) -> int:
    """The step, from one release to the next, that holds this round."""
    return bisect_left(released, round_) - 1


def weighted_sum(sums: Mapping[int, Tensor], weights: Mapping[int, float]) -> Tensor:
    """Of some steps' sums. It may be one of them, and not a copy."""
    (first, weight), *others = weights.items()
    total = sums[first] if weight == 1 else sums[first] * weight
    for step, weight in others:
        own = total is not sums[first] and len(total) >= len(sums[step])
        total = total.add_(sums[step], alpha=weight) if own else total.add(sums[step], alpha=weight)
    return total

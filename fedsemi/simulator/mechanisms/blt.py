"""Buffered linear Toeplitz DP-FTRL (Dvijotham et al. 2024; McMahan et al. 2024).

The Toeplitz column is 1, Σω, Σωθ, Σωθ², …, so its inverse runs on one buffer for each pair (θ, ω), however long the
run. The pairs are fitted to the number of rounds and the separation.
"""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from fedsemi.core.mechanism import Memory
from fedsemi.simulator.mechanisms.matrix import MatrixMechanism, lasting, running_sums
from fedsemi.stats import Floats

if TYPE_CHECKING:
    from torch import Tensor

# A buffer costs two passes over the model in every round, so it must take this share off the squared error.
MOST_BUFFERS, _WORTH_A_BUFFER = 4, 0.01
# A decay any closer to 1 would be rounded to it in single precision.
_LARGEST_LOGIT = 12.0


class Blt(MatrixMechanism):
    @cached_property
    def buffers(self) -> tuple[Floats, Floats]:
        """Their decays θ, and their weights ω."""
        return _fewest(self.training.rounds, self.separation)

    @cached_property
    def coefficients(self) -> Floats:
        return _column(*self.buffers, self.training.rounds)

    @cached_property
    def scales(self) -> Floats:
        return np.full(self.training.rounds, np.linalg.norm(self.coefficients))

    def correlate(self, fresh: Tensor, round_: int, memory: Memory) -> Memory:
        decays, weights = ({f"buffer{at}": float(one) for at, one in enumerate(part)} for part in self.buffers)
        if not memory:
            return {name: fresh.clone() for name in decays}
        for name, weight in weights.items():
            fresh.sub_(memory[name], alpha=weight)
        return {name: fresh.add(memory[name], alpha=decay) for name, decay in decays.items()}


def _column(decays: Floats, weights: Floats, rounds: int) -> Floats:
    return np.append(1.0, decays ** np.arange(rounds - 1)[:, None] @ weights)


@lru_cache(maxsize=16)
def _fewest(rounds: int, separation: int) -> tuple[Floats, Floats]:
    error, buffers = _fitted(rounds, separation, 1)
    for count in range(2, MOST_BUFFERS + 1):
        lower, more = _fitted(rounds, separation, count)
        if lower > error - _WORTH_A_BUFFER:
            break
        error, buffers = lower, more
    return buffers


def _fitted(rounds: int, separation: int, count: int) -> tuple[float, tuple[Floats, Floats]]:
    """The logarithm of the least mean squared error of the running sums at a fixed ε, and the buffers that give it."""
    from scipy import optimize, special  # Not at the top: checking a scenario imports this module.

    def buffers(logits: Floats) -> tuple[Floats, Floats]:
        # The weights add up to less than 1, so the column never rises, as the claim needs.
        return special.expit(logits[: len(logits) // 2]), special.softmax(np.append(logits[len(logits) // 2 :], 0))[:-1]

    def log_error(logits: Floats) -> float:
        decays, weights = buffers(logits)
        denominator = np.poly(decays)
        rest = sum(weight * np.atleast_1d(np.poly(np.delete(decays, at))) for at, weight in enumerate(weights))
        sums = running_sums(denominator + np.append(0, rest), denominator, rounds)
        column = np.pad(_column(decays, weights, rounds), (0, -rounds % separation))
        all_turns = column.reshape(-1, separation).cumsum(0).ravel()[:rounds]
        return float(np.log(lasting(rounds) @ sums**2 * (all_turns @ all_turns)))

    # Memories of one round up to the separation, the longer ones with less weight.
    spans = np.log(np.geomspace(min(separation, rounds), 0.5, count))
    bounds = [(-_LARGEST_LOGIT, _LARGEST_LOGIT)] * 2 * count
    start = np.append(spans, -1 - spans / 2)
    found = optimize.minimize(log_error, start, jac="3-point", bounds=bounds, options={"maxiter": 100})
    return float(found.fun), buffers(found.x)

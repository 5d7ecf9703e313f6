"""The paper's model problem as a subject: the running mean of standard Gaussian batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsemi.core.auditor import Auditor, Contribution
from fedsemi.core.canary import Canary, Candidates
from fedsemi.core.gaussian import GaussianPair, Spectrum
from fedsemi.core.insertion import Insertion
from fedsemi.core.notes import Note
from fedsemi.core.records import Claim
from fedsemi.core.reference import Reference, RoundLaw
from fedsemi.core.releases import Releases
from fedsemi.core.rng import Rng
from fedsemi.core.subject import Description, TrainingRun
from fedsemi.core.workspace import SECONDS_PER_VALUE, Workspace, batch_size_for
from fedsemi.simulator.settings import Mean
from fedsemi.stats.mean_game import exact_errors


class Target(Canary):
    """Its options are the `[mean]` table."""

    def draw(self, auditor: Auditor, candidates: Candidates, rounds: Sequence[int]) -> Contribution:
        target = torch.zeros_like(auditor.model_after(0))
        target[0, 0] = self.options.mahalanobis**0.5
        return Contribution(update=target)


class _ExactReference(Reference):
    def pair(self, rounds: float = 1, noise_draws: float = 1, stand_in: bool = False) -> GaussianPair:
        identity = Spectrum(self.mean[:0], self.mean[0, :0], floor=1.0)
        return GaussianPair.of_replacement(identity, rounds * self.law.updates)


class _MeanAuditor(Auditor):
    """It sees each mean times its number of draws, which is the running total."""

    def __init__(self, mean: Mean, rounds: int, seed: int, device: torch.device) -> None:
        self.seed, self.device, self.dimensions, self.rounds = seed, device, mean.dimension, rounds
        self._zero, draws = torch.zeros(1, mean.dimension, dtype=torch.float64, device=device), mean.batch_size
        self._law = RoundLaw(honest=draws, spread=draws, mean_spread=0, noise=0, gain=1, updates=draws)

    def model_after(self, round_: int) -> Tensor:
        return self._zero

    def reference(self, round_: int) -> Reference:
        return _ExactReference(self._zero, self._zero, 0.0, self._law)

    def clipped_update(self, canary: Contribution, round_: int) -> Callable[[Tensor], Tensor]:
        target = canary.update
        assert target is not None
        return lambda models: target


@dataclass(frozen=True)
class _MeanReplay:
    mean: Mean
    target: Tensor
    insertion: Insertion
    released: Sequence[int]

    def batch_size(self, device_type: str) -> int:
        return batch_size_for(self.mean.dimension * max(self.mean.batch_size, len(self.released)), device_type)

    def run(self, present: bool, trials: int, rng: Rng) -> tuple[Releases, Tensor]:
        place = rng.integers(len(self.insertion.rounds), trials)
        inserted, totals = place.new_tensor(self.insertion.rounds)[place], [torch.zeros_like(self.target)]
        for round_ in self.released[1:]:
            batch = rng.normal(trials, self.mean.batch_size, self.mean.dimension)
            if present:
                batch[inserted == round_, 0] = self.target.float()
            totals.append(totals[-1] + batch.sum(1, dtype=torch.float64))
        return Releases(self.released, totals), place


class _MeanRun(TrainingRun):
    from_start = True

    def __init__(self, mean: Mean, auditor: Auditor) -> None:
        self._mean, self.auditor = mean, auditor

    def trial_seconds(self, rounds: int) -> float:
        return SECONDS_PER_VALUE * rounds * self._mean.batch_size * self._mean.dimension

    def replay(self, insertion: Insertion, canary: Contribution, released: Sequence[int]) -> _MeanReplay:
        assert canary.update is not None
        return _MeanReplay(self._mean, canary.update, insertion, released)


@dataclass(frozen=True)
class MeanSubject:
    mean: Mean
    rounds: int
    delta: float
    seed: int

    @property
    def description(self) -> Description:
        mean = self.mean
        (alpha, beta), (last_alpha, last_beta) = (
            exact_errors(mean.dimension, draws, mean.mahalanobis, 0.0)
            for draws in (mean.batch_size, mean.batch_size * self.rounds)
        )
        exact = Note(
            f"Exact false-alarm and miss rates at a score of 0: {alpha:.4f} and {beta:.4f} for semi; "
            f"{last_alpha:.4f} and {last_beta:.4f} for final."
        )
        claim = Claim(epsilon=None, delta=self.delta, unit="record", neighbours="replace", covers="round")
        return Description(claim, notes=[exact])

    def train(self, workspace: Workspace) -> TrainingRun:
        return _MeanRun(self.mean, _MeanAuditor(self.mean, self.rounds, self.seed, workspace.device))

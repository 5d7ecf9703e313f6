"""The paper's game on the running mean of standard Gaussian batches."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsemi.audit.attacks.paper import replacement_pair
from fedsemi.audit.games.base import Prepared, batch_size_for, block_size_for
from fedsemi.core.gaussian import Spectrum
from fedsemi.core.insertion import Insertion
from fedsemi.audit.observer import named_attack
from fedsemi.core.rng import Rng
from fedsemi.scenario.schema import Scenario


@dataclass(frozen=True)
class MeanExperiment:
    scenario: Scenario
    insertion: Insertion

    def batch_size(self, device_type: str) -> int:
        mean = self.scenario.mean
        values = mean.dimension * max(mean.batch_size, self.scenario.training.rounds)
        return batch_size_for(values, device_type)

    def run(self, present: bool, trials: int, rng: Rng) -> dict[str, Tensor]:
        mean, rounds = self.scenario.mean, self.scenario.training.rounds
        target = torch.zeros(1, mean.dimension, dtype=torch.float64, device=rng.device)
        target[0, 0] = mean.mahalanobis**0.5
        choices = torch.tensor(self.insertion.rounds, device=rng.device)
        place = choices[rng.integers(len(choices), trials)] - 1
        sums = []
        for round_ in range(rounds):
            batch = rng.normal(trials, mean.batch_size, mean.dimension)
            if present:
                batch[place == round_, 0] = target.float()
            sums.append(batch.sum(1, dtype=torch.float64))
        drawn = mean.batch_size * torch.arange(1, rounds + 1, device=rng.device)[:, None]
        released = torch.stack(sums, 1).cumsum(1) / drawn

        # From here on, only `released` is seen.
        totals = released * drawn
        identity = Spectrum(target[:0], target[0, :0], floor=1.0)
        steps = totals.diff(dim=1, prepend=torch.zeros_like(totals[:, :1])).flatten(0, 1)
        ratios = replacement_pair(identity, mean.batch_size).log_ratio(target)(steps).view(trials, rounds)
        scores = {}
        for name in self.scenario.audit.attacks:
            if name == "final":
                scores[name] = replacement_pair(identity, mean.batch_size * rounds).log_ratio(target)(totals[:, -1])
            else:
                scores |= named_attack(name).scores(name, ratios, place)
        return scores


@dataclass(frozen=True)
class MeanGame:
    scenario: Scenario
    threadsafe = True

    @property
    def block_size(self) -> int:
        mean = self.scenario.mean
        return block_size_for(6e-9 * self.scenario.training.rounds * mean.batch_size * mean.dimension)

    def predicted_distances(self, advance: Callable[[], None]) -> dict[int, float]:
        return dict.fromkeys(range(1, self.scenario.training.rounds + 1), self._distance)

    def prepare(self, insertion: Insertion) -> Prepared:
        return Prepared(MeanExperiment(self.scenario, insertion), self._distance)

    @property
    def _distance(self) -> float:
        return self.scenario.mean.mahalanobis / self.scenario.mean.batch_size

    def quality(self, round_: int) -> None:
        return None

"""Record-level DP: each client runs DP-SGD (Abadi et al. 2016), and the server takes a plain mean."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fedsemi.core.claims import Covers, Guarantee
from fedsemi.core.mechanism import Mechanism, Memory, StepPrivacy
from fedsemi.data.dataset import Rows
from fedsemi.stats.accounting import GaussianReleases, worst

if TYPE_CHECKING:
    from torch import Tensor


class DpSgd(Mechanism):
    unit = "record"
    observers = ("steps", "messages", "models")
    trusts_server = False

    @property
    def step_privacy(self) -> StepPrivacy:
        return StepPrivacy(self.clip_norm, self.noise_multiplier)

    def weights(self, norms: Tensor, rows: Tensor, memory: Memory) -> Tensor:
        return norms.new_ones(norms.shape)

    def round_claims(self, round_: int) -> list[Guarantee]:
        return self._claims("round")

    def run_claims(self) -> list[Guarantee]:
        return self._claims("run")

    def most_exposed(self, covers: Covers) -> Rows:
        claims = self._claims(covers)
        rows, turns = self._exposed(covers)[claims.index(worst(claims, self.delta)) if self.noise_multiplier else 0]
        # Clients that fit in one batch share a schedule.
        batch = self.training.batch_size
        return np.flatnonzero(
            (np.maximum(self.client_rows, batch) == max(rows, batch)) & (self._turns(covers) == turns)
        )

    def _claims(self, covers: Covers) -> list[Guarantee]:
        noise, schedule = self.noise_multiplier, self.training.schedule
        return [
            GaussianReleases(noise, turns * schedule.steps(rows), schedule.sample_rate(rows), self.replaces)
            for rows, turns in self._exposed(covers)
        ]

    def _turns(self, covers: Covers) -> Rows:
        """The most rounds that each client can take part in."""
        rounds, sampler = self.training.rounds if covers == "run" else 1, self.sampler
        if covers == "round" or sampler.scheme != "cyclic":
            return np.full(sampler.population, rounds)
        return (rounds * sampler.size - np.arange(sampler.population) - 1) // sampler.population + 1

    def _exposed(self, covers: Covers) -> list[tuple[int, int]]:
        """For each total of steps, the rows and turns of the smallest client, whose sample rate is the highest."""
        if covers not in self._known:
            kinds = np.unique(np.column_stack([self.client_rows, self._turns(covers)]), axis=0)[::-1].tolist()
            steps = self.training.schedule.steps
            self._known[covers] = sorted(
                {turns * steps(rows): (rows, turns) for rows, turns in kinds if turns}.values()
            )
        return self._known[covers]

    @cached_property
    def _known(self) -> dict[Covers, list[tuple[int, int]]]:
        return {}

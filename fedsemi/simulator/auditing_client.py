"""The auditing client: its seat in the cohort, and what it sends in each of the two worlds."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedsemi.core.auditor import Contribution
from fedsemi.core.rng import Rng
from fedsemi.core.sampling import Cohort, Sampler
from fedsemi.core.shards import Shards
from fedsemi.core.updates import Updates
from fedsemi.simulator.batches import ExtraRecord
from fedsemi.simulator.honest import FreshTraining, HonestClients
from fedsemi.simulator.local import LocalTraining
from fedsemi.simulator.system import State


def unclipped_update(canary: Contribution, training: LocalTraining, models: Tensor) -> Tensor:
    """At each model, or a single one where it is the same at all.

    The auditing client takes its rows in one fixed order, so the observer can repeat its training.
    """
    if canary.update is not None:
        return canary.update
    assert canary.data is not None
    trials = torch.arange(len(models), device=models.device)
    return training.updates(models, canary.data, torch.zeros_like(trials), None, trials)


@dataclass(frozen=True)
class AuditingClient:
    canary: Contribution
    """An update may have a row for each trial."""
    replaces: bool
    sampler: Sampler
    hosts: Tensor
    """The clients whose place it can take."""

    def certain_seat(self, cohort: Cohort, seated: Tensor, rng: Rng) -> tuple[Cohort, Cohort]:
        """The honest cohort and the auditor's seat. It joins a Poisson cohort, and takes a fixed one's first seat."""
        host = self.hosts[rng.integers(len(self.hosts), len(seated))]
        if self.sampler.scheme != "poisson":
            first = cohort.clients[:, 0]
            host = torch.where(torch.isin(first, self.hosts), first, host)
            replied = cohort.replied.clone()
            replied[:, 0] &= ~seated
            cohort = Cohort(cohort.clients, replied)
        return cohort, Cohort(host[:, None], seated[:, None])

    def sampled_seat(self, cohort: Cohort) -> tuple[Cohort, Cohort]:
        own = cohort.clients == self.hosts[0]
        seat = Cohort(self.hosts[:1].expand(len(own), 1), (own & cohort.replied).any(1, keepdim=True))
        return Cohort(cohort.clients, cohort.replied & ~own), seat

    def updates(self, state: State, seat: Cohort, present: bool, honest: HonestClients, rng: Rng) -> Updates:
        raise NotImplementedError


@dataclass(frozen=True)
class CanaryClient(AuditingClient):
    """At client level, the canary is all that it sends."""

    training: LocalTraining
    rows: int
    made: dict[int, Tensor]
    """In a replay, by round: its update from the training run's model."""

    def updates(self, state: State, seat: Cohort, present: bool, honest: HonestClients, rng: Rng) -> Updates:
        canary, rows = self.canary, torch.full_like(seat.clients, self.rows)
        if not present and not self.replaces:
            return Updates.null(seat.replied, rows)
        if not present and canary.update is None:
            return honest.updates(state, seat, rng)
        table = self.made.get(state.round + 1)
        if table is None and canary.update is None and len(state.parameters) > 1:
            table = unclipped_update(canary, self.training, state.parameters[seat.replied[:, 0]])
            return Updates.packed(table, seat.replied, rows)
        if table is None:
            table = unclipped_update(canary, self.training, state.parameters)
        index = torch.arange(len(table), device=table.device)[:, None].expand_as(rows)
        return Updates.of(table if present else -table, index, seat.replied, rows)


@dataclass(frozen=True)
class OwnSeat(CanaryClient):
    """One of the run's own clients, the only host. It is not among the honest ones too, and never its own stand-in."""

    def certain_seat(self, cohort: Cohort, seated: Tensor, rng: Rng) -> tuple[Cohort, Cohort]:
        own = (cohort.clients == self.hosts[0]) & seated[:, None]
        if self.sampler.scheme != "poisson":
            own[:, 0] |= seated & ~own.any(1)
        return Cohort(cohort.clients, cohort.replied & ~own), Cohort(self.hosts.expand(len(own), 1), seated[:, None])

    def updates(self, state: State, seat: Cohort, present: bool, honest: HonestClients, rng: Rng) -> Updates:
        if not present and self.replaces:
            possible = self.sampler.possible(state.round + 1, rng.device)
            if len(others := possible[possible != self.hosts[0]]):
                seat = Cohort(others[rng.integers(len(others), *seat.clients.shape)], seat.replied)
        return super().updates(state, seat, present, honest, rng)


@dataclass(frozen=True)
class CanaryHolder(AuditingClient):
    """At record level, it holds a client's records and the canary, and samples and noises afresh in each trial."""

    training: FreshTraining
    stand_ins: Tensor
    """Rows of which one replaces an absent canary record."""
    models: dict[int, Tensor]
    """In a replay, by round: the training run's model, which it trains from."""

    def updates(self, state: State, seat: Cohort, present: bool, honest: HonestClients, rng: Rng) -> Updates:
        start = replace(state, parameters=self.models.get(state.round + 1, state.parameters))
        return self.training.updates(start, seat, rng, self._record(present, int(seat.replied.sum()), rng))

    def _record(self, present: bool, trials: int, rng: Rng) -> ExtraRecord | None:
        update, data = self.canary.update, self.canary.data
        if update is not None:
            # An absent gradient is zero and still sampled, so that both worlds draw the same batches and noise.
            return ExtraRecord(gradient=update * (-1 if present else self.replaces))
        assert isinstance(data, Shards)
        if present:
            return ExtraRecord(*data.gather(data.rows[:1]))
        if not self.replaces:
            return None
        return ExtraRecord(*self.training.clients.gather(self.stand_ins[rng.integers(len(self.stand_ins), trials)]))

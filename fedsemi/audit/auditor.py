"""The auditing client: its seat in the cohort, and what it sends in each of the two worlds."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedsemi.audit.canary import Canary
from fedsemi.simulator.batches import ExtraRecord
from fedsemi.simulator.honest import FreshTraining, HonestClients
from fedsemi.simulator.mechanisms.record import RecordLevel
from fedsemi.core.rng import Rng
from fedsemi.core.sampling import Cohort
from fedsemi.simulator.system import State, System
from fedsemi.core.updates import Updates


def returning_client(system: System) -> int:
    """The client whose part a `sampled` auditing client plays."""
    return int(system.mechanism.hosts[0]) if isinstance(system.mechanism, RecordLevel) else 0


@dataclass(frozen=True)
class AuditingClient:
    system: System
    canary: Canary
    hosts: Tensor
    """The clients whose place it can take. Under DP-SGD it holds that client's records and the canary."""
    stand_ins: Tensor
    """Rows of which one replaces an absent canary record."""
    anchors: dict[int, Tensor]
    """In a replay, by round: the trunk's model to train from under DP-SGD, else the update made there."""

    def certain_seat(self, cohort: Cohort, seated: Tensor, rng: Rng) -> tuple[Cohort, Cohort]:
        """The honest cohort and the auditor's seat. It joins a Poisson cohort, and takes a fixed one's first seat."""
        host = self.hosts[rng.integers(len(self.hosts), len(seated))]
        if self.system.sampler.scheme != "poisson":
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
        system, canary = self.system, self.canary
        replaces = system.scenario.replaces
        anchor = self.anchors.get(state.round + 1)
        if system.local.privacy:
            start = state if anchor is None else replace(state, parameters=anchor)
            record = self._record(present, int(seat.replied.sum()), rng) if present or replaces else None
            return FreshTraining(system).updates(start, seat, rng, record)
        rows = torch.full_like(seat.clients, canary.rows)
        if not present and not replaces:
            return Updates.null(seat.replied, rows)
        if not present and canary.vector is None:
            return honest.updates(state, seat, rng)
        table = anchor
        if table is None:
            if canary.vector is None and len(state.parameters) > 1:
                return Updates.packed(canary.units(system, state.parameters[seat.replied[:, 0]]), seat.replied, rows)
            table = canary.units(system, state.parameters)
        return Updates.of(table if present else -table, torch.zeros_like(rows), seat.replied, rows)

    def _record(self, present: bool, trials: int, rng: Rng) -> ExtraRecord:
        if self.canary.vector is not None:
            return ExtraRecord(gradient=-self.canary.vector[0] if present else self.canary.vector[0])
        assert self.canary.data is not None
        if present:
            return ExtraRecord(self.canary.data.features, self.canary.data.labels)
        return ExtraRecord(*self.system.clients.gather(self.stand_ins[rng.integers(len(self.stand_ins), trials)]))

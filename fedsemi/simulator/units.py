"""All that differs between protecting a client and protecting a record."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedsemi.core.auditor import Contribution
from fedsemi.core.canary import OVERSIZE
from fedsemi.core.claims import Covers, Unit
from fedsemi.core.mechanism import Memory, clip_factors
from fedsemi.core.reference import RoundLaw
from fedsemi.core.shards import Shards
from fedsemi.core.updates import norms_of
from fedsemi.data.dataset import Rows
from fedsemi.data.partition import Partition
from fedsemi.data.split import Split
from fedsemi.simulator.auditing_client import AuditingClient, CanaryClient, CanaryHolder, OwnSeat, unclipped_update
from fedsemi.simulator.honest import FreshTraining
from fedsemi.simulator.local import LocalTraining
from fedsemi.simulator.system import System

# Even a cohort that is the same in every trial varies: its clients shuffle, and their models differ.
_LEAST_VARYING = 0.1
# Shares of the usual oversized update, down to far inside the clip norm: faulty clipping may favour short ones.
_LENGTHS = [2 ** (-half / 2) for half in range(28)]
# More than rounding, so that sound clipping keeps the usual update.
_CLEARLY_MORE = 1.001


@dataclass(frozen=True)
class ClientLevel:
    """A round's sum is counted in clipped client updates."""

    outlier_candidates: ClassVar[int] = 100
    stored_updates: ClassVar[int] = 100
    trains_in_replays: ClassVar[bool] = False

    system: System
    covers: Covers

    @cached_property
    def hosts(self) -> Rows:
        """The clients whose place the auditing client can take. One that is sampled like any other is the first."""
        exposed = self.system.mechanism.most_exposed(self.covers)
        return exposed[:1] if self.covers == "run" else exposed

    @property
    def training(self) -> LocalTraining:
        """That which gives one unit's update."""
        return self.system.local

    @property
    def canary_rows(self) -> int:
        return max(round(self.system.mechanism.client_rows.mean()), 1)

    def rows_of(self, canary: Contribution) -> int:
        return (canary.rows or self.canary_rows) if canary.data is None else len(canary.data.rows)

    def mocks(self, split: Split, pool: Rows, count: int, rng: np.random.Generator) -> Partition:
        return split.mock_clients(pool, count, rng)

    def weights(self, updates: Tensor, rows: Tensor, memory: Memory) -> Tensor:
        """The factor with which each update enters the sum, as a column."""
        return self.system.mechanism.weights(norms_of(updates)[:, None], rows[:, None], memory)

    def worst_update(self, memory: Memory) -> tuple[float, int]:
        """The length, and the rows of a real client, with which an update enters the sum most."""
        mechanism, device = self.system.mechanism, self.system.device
        usual = OVERSIZE * float(mechanism.current_clip_norm(memory))
        sizes = [self.canary_rows, int(mechanism.client_rows.max()), int(mechanism.client_rows.min())]
        lengths, rows = torch.cartesian_prod(
            *(torch.tensor(axis, device=device).float() for axis in ([usual * share for share in _LENGTHS], sizes))
        ).T
        entered = (mechanism.weights(lengths[None], rows[None].long(), memory) * lengths).abs().flatten()
        best = int(entered.argmax()) if entered.max() > _CLEARLY_MORE * entered[0] else 0
        return float(lengths[best]), int(rows[best])

    def law(self, round_: int, memory: Memory) -> RoundLaw:
        mechanism, (clients, count_variance, varying) = self.system.mechanism, self._cohort()
        spread = max(varying, _LEAST_VARYING * max(clients, 1))
        noise, seats = mechanism.noise_variance(round_, memory), clients + (mechanism.sampler.scheme != "poisson")
        return RoundLaw(clients, spread, count_variance, noise, mechanism.divisor, seats)

    def auditing_client(
        self, canary: Contribution, replaces: bool, clients: Shards, reference: Rows, models: dict[int, Tensor]
    ) -> AuditingClient:
        """`models` are those from which it trains, by round, where trials have none of their own."""
        made = {at: unclipped_update(canary, self.training, model) for at, model in models.items() if canary.data}
        kind, seats = (CanaryClient, self.hosts) if canary.client is None else (OwnSeat, [canary.client])
        hosts = clients.rows.new_tensor(seats)
        return kind(canary, replaces, self.system.sampler, hosts, self.training, self.rows_of(canary), made)

    def _cohort(self) -> tuple[float, float, float]:
        """The honest replies' expected number and its variance, and the variance from who they are."""
        sampler = self.system.sampler
        replying = 1 - sampler.dropout
        if sampler.scheme == "poisson":
            varying = sampler.expected_replies * (1 - sampler.rate * replying)
            return sampler.expected_replies, varying, varying
        clients = (sampler.size - 1) * replying
        count_variance = clients * sampler.dropout
        varying = clients * (1 - sampler.rate * replying) if sampler.scheme == "fixed" else count_variance
        return clients, count_variance, varying


class RecordLevel(ClientLevel):
    """A round's sum is counted in clipped negative gradients."""

    outlier_candidates = 2_000
    # The honest clients' noise is most of what they send, and more updates pin its variance down.
    stored_updates = 500
    trains_in_replays = True

    @property
    def training(self) -> LocalTraining:
        return self.system.local.gradient_step

    @property
    def canary_rows(self) -> int:
        return 1

    def mocks(self, split: Split, pool: Rows, count: int, rng: np.random.Generator) -> Partition:
        """As many of the pool's records as it has."""
        records = rng.permutation(pool)[:count]
        return Partition(records, np.arange(len(records) + 1))

    def weights(self, updates: Tensor, rows: Tensor, memory: Memory) -> Tensor:
        return clip_factors(norms_of(updates)[:, None], self.system.mechanism.clip_norm)

    def worst_update(self, memory: Memory) -> tuple[float, int]:
        return OVERSIZE * self.system.mechanism.clip_norm, 1

    def law(self, round_: int, memory: Memory) -> RoundLaw:
        system, (clients, count_variance, varying) = self.system, self._cohort()
        mechanism, schedule = system.mechanism, system.local.schedule
        rows = int(mechanism.client_rows[self.hosts[0]])
        steps, rate = schedule.steps(rows), schedule.sample_rate(rows)
        records = steps * rate * rows
        resampled = (clients + 1) * records * (1 - rate)
        drawn_host = system.sampler.scheme != "cyclic" and len(self.hosts) > 1
        between_clients = (varying + drawn_host) * records * steps * rate
        return RoundLaw(
            honest=(clients + 1) * records,
            spread=max(resampled + between_clients, _LEAST_VARYING * records),
            mean_spread=resampled + count_variance * records**2,
            noise=(clients + 1) * steps * mechanism.noise_variance(round_, memory),
            gain=mechanism.divisor * rate * rows / system.local.learning_rate,
            updates=(clients + 1) * records,
            canary_updates=steps * rate,
        )

    def auditing_client(
        self, canary: Contribution, replaces: bool, clients: Shards, reference: Rows, models: dict[int, Tensor]
    ) -> AuditingClient:
        system, hosts = self.system, clients.rows.new_tensor(self.hosts)
        training, stand_ins = FreshTraining(system.local, clients), torch.as_tensor(reference, device=system.device)
        return CanaryHolder(canary, replaces, system.sampler, hosts, training, stand_ins, models)


UNITS: dict[Unit, type[ClientLevel]] = {"client": ClientLevel, "record": RecordLevel}

"""The simulator once it has trained: what it tells the auditor, and how it replays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedsemi.core.auditor import Contribution
from fedsemi.core.claims import Covers
from fedsemi.core.insertion import Insertion
from fedsemi.core.sampling import Cohort
from fedsemi.core.seeds import numpy_rng
from fedsemi.core.shards import Shards
from fedsemi.core.subject import ExtraClients, Quality, TrainingRun
from fedsemi.core.updates import Updates
from fedsemi.core.workspace import SECONDS_PER_CALL, SECONDS_PER_VALUE
from fedsemi.data.dataset import Rows
from fedsemi.data.split import Split
from fedsemi.simulator.auditor import SimulatorAuditor, reference_size
from fedsemi.simulator.evaluation import evaluate
from fedsemi.simulator.honest import STORED_VALUES, FreshTraining, HonestClients, NullUpdates, StoredUpdates
from fedsemi.simulator.precision import check_not_drowned
from fedsemi.simulator.replay import RoundsReplay
from fedsemi.simulator.system import State, Streams
from fedsemi.simulator.training import Federation
from fedsemi.simulator.units import UNITS

# Correlated noise reads its earlier draws in each round. Counted so, a batch is small enough to keep them in the cache.
_CORRELATED_TENSORS = 3


@dataclass(frozen=True)
class AuditPlan:
    """What the simulator needs to know of the audit."""

    covers: Covers
    rounds: Sequence[int]
    """Those that the canary may be in."""
    release_every: int
    horizon: int | None
    reference_size: int
    replays: bool
    from_start: bool
    revisits: bool
    """Whether one trial's score rests on the reference of every round."""

    @property
    def spans_rounds(self) -> bool:
        return self.horizon not in (1, None) or self.release_every > 1 or self.covers == "run"


class SimulatorRun(TrainingRun):
    def __init__(
        self, federation: Federation, split: Split, state_after: Callable[[int], State], plan: AuditPlan, threads: int
    ) -> None:
        self.federation, self.state_after, self.plan = federation, state_after, plan
        self._system, self._clients, self._split, self._threads = federation.system, federation.clients, split, threads
        system = federation.system
        self.unit = UNITS[system.mechanism.unit](system, plan.covers)
        self.threadsafe, self.from_start = not system.model.stochastic, plan.from_start
        mocks = self._mocks(split.reference, reference_size(plan.reference_size, system.model.size), "reference")
        classes = len(split.classes) if split.classes else None
        self.auditor: SimulatorAuditor = SimulatorAuditor(
            self.unit, state_after, mocks, classes, plan.release_every, threads, plan.revisits
        )

    def quality(self, round_: int) -> Quality:
        system, model = self._system, self.state_after(round_).parameters
        found = evaluate(system, model, self._clients, self._split.test, f"after round {round_}")
        if round_ == self.auditor.rounds:
            check_not_drowned(system.mechanism.noise_multiplier, self.quality(0), found)
        return found

    def candidates(self, count: int) -> Shards:
        return self._mocks(self._split.candidates, count, "candidates")

    @property
    def clients(self) -> Shards:
        return self._clients

    def honest_updates(self, round_: int, most: int) -> tuple[Tensor, Tensor]:
        system, state = self._system, self.state_after(round_ - 1)
        most = min(most, max(STORED_VALUES // system.model.size, 2 * system.sampler.size))
        stored = StoredUpdates.of(system, state, self._clients, self.unit.stored_updates, most, self._threads)
        return stored.table, stored.owners

    def trial_seconds(self, rounds: int) -> float:
        trained = self._system.sampler.size if self.from_start else self.unit.trains_in_replays
        return rounds * (self.vector_seconds + trained * self.client_seconds)

    @property
    def vector_seconds(self) -> float:
        return SECONDS_PER_VALUE * self._system.model.size + SECONDS_PER_CALL

    @cached_property
    def client_seconds(self) -> float:
        local, rows = self._system.local, self._split.clients.mean_size
        step = local.trainer.step_seconds(min(local.schedule.batch_size, rows), local.privacy is not None)
        return local.schedule.steps(rows) * step

    def replay(self, insertion: Insertion, canary: Contribution, released: Sequence[int]) -> RoundsReplay:
        played = range(released[0] + 1, released[-1] + 1)
        return self.replay_with(
            insertion,
            canary,
            released,
            {round_: self.honest(round_, insertion, len(played)) for round_ in played},
            self._system.mechanism.replaces,
            self.from_start,
        )

    def replay_with(
        self,
        insertion: Insertion,
        canary: Contribution,
        released: Sequence[int],
        honest: dict[int, HonestClients],
        replaces: bool,
        from_start: bool,
    ) -> RoundsReplay:
        system, null = self._system, NullUpdates(self._clients.sizes)
        models = {} if from_start else {at: self.state_after(at - 1).parameters for at in insertion.rounds}
        return RoundsReplay(
            system,
            self.state_after(released[0]),
            list(released),
            honest,
            self.unit.auditing_client(canary, replaces, self._clients, self._split.reference, models),
            insertion,
            lambda state, cohort, streams: [null.updates(state, cohort, streams.honest)],
            (2 + _CORRELATED_TENSORS * system.mechanism.correlated) * len(released)
            + from_start * 2 * system.sampler.size,
        )

    def honest(self, round_: int, insertion: Insertion, rounds: int) -> HonestClients:
        """For one of so many rounds of a trial."""
        system, sampler = self._system, self._system.sampler
        alone = sampler.scheme != "poisson" and sampler.size == 1 and insertion.round == round_
        # With no honest client to train, there is nothing to store.
        if self.from_start or (alone and self.unit.trains_in_replays):
            return FreshTraining(system.local, self._clients)
        most = max(STORED_VALUES // (rounds * system.model.size), 2 * sampler.size)
        state = self.state_after(round_ - 1)
        return StoredUpdates.of(system, state, self._clients, self.unit.stored_updates, most, self._threads)

    def with_clients(self, extra: ExtraClients) -> "SimulatorRun":
        honest, start = FreshTraining(self._system.local, self._clients), self.state_after(0)

        def send(state: State, cohort: Cohort, streams: Streams) -> list[Updates]:
            groups = [honest.updates(state, cohort, streams.honest)]
            if joining := extra(state.round + 1, state.parameters):
                table, rows = joining
                groups.append(Updates.packed(table, torch.ones_like(rows, dtype=torch.bool)[None], rows[None]))
            return groups

        states = [start, *self._system.play(start, self.auditor.rounds, 1, send, self._system.rng("second run"))]
        plan = replace(self.plan, revisits=False)
        return SimulatorRun(self.federation, self._split, states.__getitem__, plan, self._threads)

    def _mocks(self, pool: Rows, count: int, purpose: str) -> Shards:
        """On a copy of the pool's rows, so that whoever is handed them cannot reach a client's."""
        dealt = self.unit.mocks(self._split, pool, count, numpy_rng(self._system.seed, "mocks", purpose))
        pool = np.sort(pool)
        table = Shards.single(*self._clients.gather(torch.as_tensor(pool, device=self._system.device)))
        return table.dealt(np.searchsorted(pool, dealt.rows), dealt.offsets)

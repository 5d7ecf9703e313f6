"""The simulator once it has trained: what it tells the auditor, and how it replays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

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
from fedsemi.data.dataset import Rows
from fedsemi.simulator.auditor import SimulatorAuditor
from fedsemi.simulator.costs import Costs
from fedsemi.simulator.evaluation import evaluate
from fedsemi.simulator.honest import FreshTraining, HonestClients, NullUpdates, StoredUpdates
from fedsemi.simulator.inputs import Inputs
from fedsemi.simulator.precision import check_not_drowned
from fedsemi.simulator.replay import RoundsReplay
from fedsemi.simulator.stages import Stage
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
    aimed_alone: bool
    """Whether no attack or canary is handed the auditor."""

    @property
    def spans_rounds(self) -> bool:
        return self.horizon not in (1, None) or self.release_every > 1 or self.covers == "run"


class SimulatorRun(TrainingRun):
    def __init__(
        self,
        federation: Federation,
        inputs: Inputs,
        state_after: Callable[[int], State],
        plan: AuditPlan,
        costs: Costs,
        threads: int,
        stage: Stage,
    ) -> None:
        self.federation, self.state_after, self.plan, self.costs = federation, state_after, plan, costs
        self._inputs, self._stage, split = inputs, stage, inputs.split
        self._qualities: dict[int, Quality] = {}
        self._system, self._clients, self._split, self._threads = federation.system, federation.clients, split, threads
        system = federation.system
        self.unit = UNITS[system.mechanism.unit](system, plan.covers)
        self.threadsafe, self.heavy, self.from_start = not system.model.stochastic, costs.is_dear, plan.from_start
        mocks = self._mocks(split.reference, costs.references(plan.reference_size), "reference")
        classes = len(split.classes) if split.classes else None
        self.auditor: SimulatorAuditor = SimulatorAuditor(
            self.unit,
            state_after,
            mocks,
            classes,
            plan.release_every,
            threads,
            plan.revisits,
            inputs.assembly.tokeniser,
            stage,
        )
        self.auditor.outlier_candidates = costs.candidates(self.unit.outlier_candidates, plan.reference_size)

    def quality(self, round_: int) -> Quality:
        if round_ not in self._qualities:
            system, model = self._system, self.state_after(round_).parameters
            found = evaluate(system, model, self._clients, self._split.test, f"after round {round_}", self._stage)
            if round_ == self.auditor.rounds:
                check_not_drowned(system.mechanism.noise_multiplier, self.quality(0), found)
            self._qualities[round_] = found
        return self._qualities[round_]

    def candidates(self, count: int) -> Shards:
        return self._mocks(self._split.candidates, count, "candidates")

    @property
    def clients(self) -> Shards:
        return self._clients

    def honest_updates(self, round_: int, most: int) -> tuple[Tensor, Tensor]:
        stored = self._stored(round_, min(most, self._most_stored(1)))
        return stored.table, stored.owners

    def trial_seconds(self, rounds: int) -> float:
        trained = self._system.sampler.size if self.from_start else self.unit.trains_in_replays
        return self.costs.trial_seconds(rounds, trained)

    def loss_seconds(self) -> float:
        return self.costs.loss_seconds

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
        return self._stored(round_, self._most_stored(rounds))

    def _most_stored(self, rounds: int) -> int:
        return self.costs.most_stored(rounds, self._system.sampler.size, self.plan.reference_size)

    def _stored(self, round_: int, most: int) -> StoredUpdates:
        state, wanted = self.state_after(round_ - 1), self.unit.stored_updates
        return StoredUpdates.of(self._system, state, self._clients, wanted, most, self._threads, self._stage)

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
        return SimulatorRun(
            self.federation, self._inputs, states.__getitem__, plan, self.costs, self._threads, self._stage
        )

    def _mocks(self, pool: Rows, count: int, purpose: str) -> Shards:
        """On a copy of the pool's rows, so that whoever is handed them cannot reach a client's."""
        dealt = self.unit.mocks(self._split, pool, count, numpy_rng(self._system.seed, "mocks", purpose))
        pool = np.sort(pool)
        table = Shards.single(*self._clients.gather(torch.as_tensor(pool, device=self._system.device)))
        return table.dealt(np.searchsorted(pool, dealt.rows), dealt.offsets)

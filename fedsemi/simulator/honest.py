"""Where the honest clients' updates come from in a replay: fresh training, earlier training, or nothing."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fedsemi.core.rng import Rng
from fedsemi.core.sampling import Cohort
from fedsemi.core.shards import Shards
from fedsemi.core.threads import in_threads
from fedsemi.core.updates import Updates, norms_of
from fedsemi.simulator.batches import ExtraRecord
from fedsemi.simulator.local import LocalTraining
from fedsemi.simulator.stages import Stage, if_long, unshown
from fedsemi.simulator.system import State, System

# Fewer clients to a thread's task, and it is mostly overhead; but a longer task would leave threads idle.
_TASK_CLIENTS, _TASK_SECONDS = 16, 1.0
# A task holds its updates twice over: 64 MiB each time.
_TASK_VALUES = 2**24


class HonestClients(Protocol):
    def updates(self, state: State, cohort: Cohort, rng: Rng) -> Updates: ...


@dataclass(frozen=True)
class FreshTraining:
    local: LocalTraining
    clients: Shards

    def updates(self, state: State, cohort: Cohort, rng: Rng, extra: ExtraRecord | None = None) -> Updates:
        shards, trials = self.clients, cohort.replied.nonzero()[:, 0]
        table = self.local.updates(state.parameters, shards, cohort.clients[cohort.replied], rng, trials, extra)
        return Updates.packed(table, cohort.replied, shards.sizes[cohort.clients])


@dataclass(frozen=True)
class NullUpdates:
    """Clients that keep their seats and weights and send nothing, which hides a canary least."""

    rows: Tensor

    def updates(self, state: State, cohort: Cohort, rng: Rng) -> Updates:
        return Updates.null(cohort.replied, self.rows[cohort.clients])


@dataclass(frozen=True)
class StoredUpdates:
    """Unclipped updates from one state of the training run. Clipping and all that follows run afresh in each trial."""

    table: Tensor
    norms: Tensor
    rows: Tensor
    first: Tensor
    """For each client, where its `draws` updates start in the table."""
    draws: int
    owners: Tensor

    @classmethod
    def of(
        cls, system: System, state: State, shards: Shards, wanted: int, most: int, threads: int, stage: Stage = unshown
    ) -> "StoredUpdates":
        """At least `wanted` and at most `most`. Where the round can draw more clients, a sample stands in for all."""
        rng = system.rng("stored clients", state.round)
        clients = system.sampler.possible(state.round + 1, system.device)
        clients = clients[rng.uniform(len(clients)).argsort()]
        stored = clients[:most]
        draws = max(min(math.ceil(wanted / len(stored)), most // len(stored)), 1)
        first = clients.new_zeros(len(shards))
        first[clients] = torch.arange(len(clients), device=clients.device) % len(stored) * draws
        owners = stored.repeat_interleave(draws)
        rng = system.rng("stored updates", state.round)
        table = train_many(system.local, state.parameters, shards, owners, threads, rng, stage)
        return cls(table, norms_of(table), shards.sizes[owners], first, draws, owners)

    def updates(self, state: State, cohort: Cohort, rng: Rng) -> Updates:
        index = self.first[cohort.clients]
        if self.draws > 1:
            index += rng.integers(self.draws, *index.shape)
        return Updates(self.table, index, cohort.replied, self.norms[index], self.rows[index])


def train_many(
    local: LocalTraining,
    model: Tensor,
    shards: Shards,
    clients: Tensor,
    threads: int,
    rng: Rng | None = None,
    stage: Stage = unshown,
) -> Tensor:
    """The updates of many clients from one model. Without `rng`, they take their rows in the stored order."""
    table = model.new_empty(len(clients), model.shape[1])
    batch_values = min(local.schedule.batch_size, int(shards.sizes.max())) * shards.features[0].numel()
    rows = max(round(int(shards.sizes.sum()) / len(shards)), 1)
    seconds = local.schedule.steps(rows) * local.trainer.step_seconds(
        min(local.schedule.batch_size, rows), local.privacy is not None
    )
    share = min(_TASK_CLIENTS, math.ceil(_TASK_SECONDS / seconds), max(_TASK_VALUES // model.shape[1], 1))
    share = max(share, local.trainer.clients_at_once(batch_values, model.device.type))
    tasks = shards.sizes[clients].argsort(stable=True).split(share)

    def train(task: int) -> None:
        table[tasks[task]] = local.updates(model, shards, clients[tasks[task]], rng and rng.child(task))

    with if_long(stage, f"Computing {len(clients):,} updates", len(tasks), len(clients) * seconds) as advance:
        for _ in in_threads(train, range(len(tasks)), threads):
            advance(1)
    return table

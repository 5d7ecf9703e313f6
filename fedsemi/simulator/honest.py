"""Where the honest clients' updates come from in a trial: fresh training, or a bank of earlier training."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fedsemi.simulator.batches import ExtraRecord, Shards
from fedsemi.simulator.local import LocalTraining
from fedsemi.core.rng import Rng
from fedsemi.core.sampling import Cohort
from fedsemi.simulator.system import State, System
from fedsemi.core.threads import in_threads
from fedsemi.core.updates import Updates, in_tiles, norms_of

BANK_VALUES = 2**27
_BANK_UPDATES = 100
# Under DP-SGD the honest clients' noise is most of what they send, and a larger bank pins its variance down.
_BANK_UPDATES_WITH_NOISE = 500
_TASK_CLIENTS = 16
_CACHE_BYTES = 2**22


class HonestClients(Protocol):
    def updates(self, state: State, cohort: Cohort, rng: Rng) -> Updates: ...


@dataclass(frozen=True)
class FreshTraining:
    system: System

    def updates(self, state: State, cohort: Cohort, rng: Rng, extra: ExtraRecord | None = None) -> Updates:
        shards, trials = self.system.clients, cohort.replied.nonzero()[:, 0]
        table = self.system.local.updates(state.parameters, shards, cohort.clients[cohort.replied], rng, trials, extra)
        return Updates.packed(table, cohort.replied, shards.sizes[cohort.clients])


@dataclass(frozen=True)
class Bank:
    """Unclipped updates from one state of the trunk. Clipping and all that follows run afresh in each trial."""

    table: Tensor
    norms: Tensor
    rows: Tensor
    first: Tensor
    """For each client, where its `draws` updates start in the table."""
    draws: int
    tiles: int

    @classmethod
    def of(cls, system: System, state: State, clients: Tensor, most: int, threads: int) -> "Bank":
        """A bank of at most `most` updates. Where `clients` are more than that, a sample stands in for all."""
        rng = system.rng("bank", state.round)
        wanted = _BANK_UPDATES_WITH_NOISE if system.local.privacy else _BANK_UPDATES
        clients = clients[rng.uniform(len(clients)).argsort()]
        banked = clients[:most]
        draws = max(min(math.ceil(wanted / len(banked)), most // len(banked)), 1)
        first = clients.new_zeros(len(system.clients))
        first[clients] = torch.arange(len(clients), device=clients.device) % len(banked) * draws
        owners = banked.repeat_interleave(draws)
        table = train_many(system, system.local, state, system.clients, owners, threads, "bank")
        norms, tiles = norms_of(table), 1
        if _may_halve(system, state, table, float(norms.max())):
            table, tiles = in_tiles(table, torch.float16)
        return cls(table, norms, system.clients.sizes[owners], first, draws, tiles)

    def updates(self, state: State, cohort: Cohort, rng: Rng) -> Updates:
        index = self.first[cohort.clients]
        if self.draws > 1:
            index += rng.integers(self.draws, *index.shape)
        return Updates(self.table, index, cohort.replied, self.norms[index], self.rows[index], self.tiles)


def _may_halve(system: System, state: State, table: Tensor, largest_norm: float) -> bool:
    """A bank past a CPU's cache is read at the speed of memory, and twice as fast in half precision.

    That rounds honest updates alone, by a thousandth, and is done only where the noise dwarfs it.
    """
    noise = system.mechanism.noise_variance(state.mechanism) ** 0.5
    in_range = noise > max(1e-2, largest_norm / 100) and largest_norm * system.sampler.size < 1e4
    # Under `replace`, the absent auditing client sends a banked update too.
    honest_only = not system.scenario.replaces
    return table.device.type == "cpu" and table.nbytes > _CACHE_BYTES and in_range and honest_only


def train_many(
    system: System,
    local: LocalTraining,
    state: State,
    shards: Shards,
    clients: Tensor,
    threads: int,
    purpose: str | None,
) -> Tensor:
    """The updates of many clients from one state. Without a `purpose` to draw for, in the rows' stored order."""
    table = state.parameters.new_empty(len(clients), system.model.size)
    batch_values = min(local.schedule.batch_size, int(shards.sizes.max())) * shards.features[0].numel()
    share = max(_TASK_CLIENTS, local.trainer.clients_at_once(batch_values, system.device.type))
    tasks = shards.sizes[clients].argsort(stable=True).split(share)

    def train(task: int) -> None:
        rng = system.rng(purpose, state.round, task) if purpose else None
        table[tasks[task]] = local.updates(state.parameters, shards, clients[tasks[task]], rng)

    for _ in in_threads(train, range(len(tasks)), threads):
        pass
    return table

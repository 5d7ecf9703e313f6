"""The simulator's steps for aimed pairs: what each kind of observer sees of one round.

A claim must hold whatever the other clients hold, so theirs are null updates, which hide the canary least.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedsemi.core.auditor import Contribution, StepSums
from fedsemi.core.releases import Releases, weighted_sum
from fedsemi.core.rng import Rng
from fedsemi.core.sampling import Cohort
from fedsemi.core.shards import Shards
from fedsemi.core.workspace import batch_size_for
from fedsemi.simulator.batches import Batch
from fedsemi.simulator.replay import RoundsReplay


@dataclass(frozen=True)
class RoundStep:
    replay: RoundsReplay
    length: float
    """Of the canary."""
    seconds: float

    @property
    def sizes(self) -> Sequence[int]:
        return [shape.numel() for shape in self.replay.system.model.shapes.values()]

    def batch_size(self, device_type: str) -> int:
        # A pair keeps several vectors of its own, which should stay in a CPU's cache beside the replay's.
        return batch_size_for(4 * sum(self.sizes), device_type, self.replay.tensors)

    def aimed(self, directions: Tensor | None) -> RoundsReplay:
        if directions is None:
            return self.replay
        canary = Contribution(update=directions * self.length)
        return replace(self.replay, auditing=replace(self.replay.auditing, canary=canary))


@dataclass(frozen=True)
class ModelsStep(RoundStep):
    """The released models, with the server's optimiser undone and correlated noise combined."""

    sums_of: Callable[[Releases], StepSums]
    weights: dict[int, float]
    centre: Tensor | None = None

    def views(self, directions: Tensor | None, pairs: int, rng: Rng) -> Tensor:
        seen, _ = self.aimed(directions).run(directions is not None, pairs, rng)
        views = weighted_sum(self.sums_of(seen), self.weights)
        return views if self.centre is None else views.sub_(self.centre)

    def centred(self, rng: Rng) -> "ModelsStep":
        """On what a replay gives with no fresh noise: that which earlier releases have already shown."""
        return replace(self, centre=self.views(None, 1, _Silent(rng.device, 0)))


class _Silent(Rng):
    def normal(self, *shape: int) -> Tensor:
        return torch.zeros(shape, device=self.device)


class MessageStep(RoundStep):
    """What the auditing client sends."""

    def views(self, directions: Tensor | None, pairs: int, rng: Rng) -> Tensor:
        replay, system, auditing = self.replay, self.replay.system, self.aimed(directions).auditing
        start, own = system.with_fresh_secrets(replay.start, pairs, replay.earlier, rng), rng.child("auditing")
        hosts = auditing.hosts[:1].expand(pairs, 1)
        seat = Cohort(hosts, torch.ones_like(hosts, dtype=torch.bool))
        updates = auditing.updates(start, seat, directions is not None, replay.honest[start.round + 1], own)
        return system.mechanism.contribute([updates], system.model.size, start.mechanism, [own]).vector


@dataclass(frozen=True)
class OptimiserStep(RoundStep):
    """One step of DP-SGD, in whose batch the canary is the only record."""

    padding: Shards
    """One row, which is masked out: a batch cannot be empty."""
    divisor: int

    def views(self, directions: Tensor | None, pairs: int, rng: Rng) -> Tensor:
        local, start, noise = self.replay.system.local, self.replay.start.parameters, rng.child("auditing")
        gradients = (
            start.new_zeros(1, 1).expand(pairs, start.shape[1]) if directions is None else directions * -self.length
        )
        views = []
        for part in gradients.split(local.trainer.clients_at_once(self.padding.features.numel(), rng.device.type)):
            rows = self.padding.rows.new_zeros(len(part), 1)
            planted = (part, torch.ones_like(rows[:, 0], dtype=torch.bool))
            batch = Batch(*self.padding.gather(rows), rows.bool(), rows[:, 0] + self.divisor, rows.float(), planted)
            models = start.expand(len(part), -1)
            views.append(local.trainer.descend(models, [batch], local.learning_rate, local.privacy, noise).sub_(start))
        return torch.cat(views) if len(views) > 1 else views[0]

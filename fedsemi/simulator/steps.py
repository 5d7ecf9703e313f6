"""The simulator's steps for aimed pairs: what each kind of observer sees of one round.

A claim must hold whatever the other clients hold, so theirs are null updates, which hide the canary least.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from fedsemi.core.auditor import Contribution
from fedsemi.core.mechanism import Memory
from fedsemi.core.rng import Rng
from fedsemi.core.sampling import Cohort
from fedsemi.core.shards import Shards
from fedsemi.core.workspace import batch_size_for, cached_columns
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
        # A pair keeps a few vectors, however many rounds it plays.
        return batch_size_for(sum(self.sizes), device_type)

    def aimed(self, directions: Tensor | None) -> RoundsReplay:
        if directions is None:
            return self.replay
        canary = Contribution(update=directions * self.length)
        return replace(self.replay, auditing=replace(self.replay.auditing, canary=canary))


@dataclass(frozen=True)
class ModelsStep(RoundStep):
    """The released models, with the server's optimiser undone and correlated noise combined."""

    weights: dict[int, float]
    """By step, from one release to the next."""
    memory: Memory
    """The optimiser's at the first release. Empty where it has none, or the releases do not show it."""
    centre: Tensor | None = None

    def views(self, directions: Tensor | None, pairs: int, rng: Rng) -> Tensor:
        """The steps are added up as they come, so that the rounds' models are never held at once."""
        models, _ = self.aimed(directions).one_by_one(directions is not None, pairs, rng)
        optimiser, memory, last, views = self.replay.system.optimiser, self.memory, max(self.weights), None
        rate = optimiser.settings.learning_rate
        for step, (before, after) in enumerate(pairwise(models)):
            mean = after.sub_(before) if step == last else after - before
            if rate != 1:
                mean.div_(rate)
            if memory:
                for columns in cached_columns(mean):
                    own = {name: part[:, columns] for name, part in memory.items()}
                    mean[:, columns] = optimiser.undo(mean[:, columns], own)
                memory = optimiser.direction(mean, memory)[1] if step < last else memory
            if views is not None:
                views.add_(mean, alpha=self.weights.get(step, 0.0))
            elif step in self.weights:
                views = mean if self.weights[step] == 1 else mean.mul_(self.weights[step])
        assert views is not None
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

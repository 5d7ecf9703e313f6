"""Local training: from global models and clients' rows to updates."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from fedsemi.core.mechanism import StepPrivacy
from fedsemi.core.rng import Rng
from fedsemi.core.shards import Shards
from fedsemi.core.training import Schedule
from fedsemi.models.language import LanguageModel
from fedsemi.models.model import Model
from fedsemi.simulator.batches import ExtraRecord, poisson_batches, shuffled_batches
from fedsemi.simulator.cnn_trainer import CnnTrainer
from fedsemi.simulator.language_trainer import LanguageTrainer
from fedsemi.simulator.loop_trainer import LoopTrainer
from fedsemi.simulator.stack_trainer import StackTrainer
from fedsemi.simulator.trainer import Trainer


def fastest_trainer(model: Model, private: bool = False, device_type: str = "cpu") -> Trainer:
    if isinstance(model, LanguageModel):
        return LanguageTrainer(model)
    if StackTrainer.handles(model):
        return StackTrainer(model)
    # On a CPU, autograd's convolutions are the faster while no row needs a gradient of its own.
    return CnnTrainer(model) if CnnTrainer.handles(model) and (private or device_type != "cpu") else LoopTrainer(model)


@dataclass(frozen=True)
class LocalTraining:
    trainer: Trainer
    schedule: Schedule
    learning_rate: float
    privacy: StepPrivacy | None = None
    proximal_mu: float = 0.0

    @property
    def gradient_step(self) -> "LocalTraining":
        """Training whose update, for a client of one row, is that row's negative gradient."""
        return replace(self, schedule=Schedule(1), learning_rate=1.0, privacy=None)

    def updates(
        self,
        models: Tensor,
        shards: Shards,
        clients: Tensor,
        rng: Rng | None,
        model_of: Tensor | None = None,
        extra: ExtraRecord | None = None,
    ) -> Tensor:
        """The update of each of `clients`, from row `model_of[i]` of `models` or from its only row.

        Without `rng`, clients take their rows in the stored order.
        """
        updates = models.new_empty(len(clients), models.shape[1])
        for members, rows in self._groups(shards, clients):
            shared = model_of is None or len(models) == 1
            start = models.expand(len(members), -1) if shared else models.index_select(0, model_of[members])  # type: ignore[index]
            plan = (shards, clients[members], self.schedule.batch_size, self.schedule.steps(rows))
            if self.privacy:
                assert rng is not None
                batches = poisson_batches(*plan, rng, extra and extra.for_clients(members))
            else:
                batches = shuffled_batches(*plan, rng)
            trained = self.trainer.descend(start, batches, self.learning_rate, self.privacy, rng, self.proximal_mu)
            updates.index_copy_(0, members, trained.sub_(start))
        return updates

    def _groups(self, shards: Shards, clients: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Positions in `clients` that can train together, and the most rows among them.

        Clients of a group need equally many batches a pass, so only a pass's last batch is padded.
        """
        sizes, order = shards.sizes[clients].sort(stable=True)
        size = self.schedule.batch_size
        counts = ((sizes - 1) // size).unique_consecutive(return_counts=True)[1].tolist()
        for alike, rows in zip(order.split(counts), sizes.split(counts), strict=True):
            longest = int(rows[-1])
            batch_values = min(size, longest) * shards.features[0].numel()
            at_once = self.trainer.clients_at_once(batch_values, clients.device.type)
            # Equal groups: a small remainder would pay a whole group's overhead.
            for members in alike.tensor_split(max(round(len(alike) / at_once), 1)):
                yield members, longest


def losses(model: Model, trainer: Trainer, parameters: Tensor, features: Tensor, labels: Tensor) -> Tensor:
    """Models × rows, in double precision: a confident model's loss is below float32's resolution."""
    outputs = trainer.outputs(parameters, features).double()
    repeated = labels.expand(len(outputs), *labels.shape).flatten(0, 1)
    return model.loss(outputs.flatten(0, 1), repeated).view(len(outputs), -1)

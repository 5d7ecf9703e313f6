"""What the parts of an audit cost, and how many vectors they may keep.

All follows from the scenario alone, since defaults and blocks rest on it: a timing would change the results.
"""

from dataclasses import dataclass
from functools import cached_property

from fedsemi.core.training import Schedule
from fedsemi.core.workspace import SECONDS_PER_CALL, SECONDS_PER_VALUE
from fedsemi.models.language import LanguageModel
from fedsemi.models.model import Model
from fedsemi.simulator.language_trainer import LanguageTrainer
from fedsemi.simulator.local import fastest_trainer
from fedsemi.simulator.trainer import Trainer

# 1 GiB of reference updates, and 512 MiB of stored updates for one insertion.
REFERENCE_VALUES, _STORED_VALUES = 2**28, 2**27
# With fewer reference updates the covariance is poor, and a model that leaves no room for them counts as large.
FULL_REFERENCE = 300
# Fewer updates have no spread to speak of.
_LEAST_REFERENCE, _LEAST_STORED = 4, 2
# A shorter task is mostly Python, which threads cannot share.
_THREADED_SECONDS = 0.05
# A client in training holds about six vectors, so the clients on all threads train no more parameters than these.
_TRAINED_AT_ONCE = 200_000_000
# As many trials as share a pass over a language model's frozen weights on a CPU.
_TRIALS_IN_A_PASS = 4


@dataclass(frozen=True)
class Costs:
    model: Model
    schedule: Schedule
    client_rows: int
    """Of an average client."""
    record_level: bool

    @property
    def is_large(self) -> bool:
        return FULL_REFERENCE * self.model.size > REFERENCE_VALUES

    @property
    def is_dear(self) -> bool:
        """Whether the usual numbers of trials and of mock clients could take hours."""
        return self.is_large or isinstance(self.model, LanguageModel)

    @property
    def vector_seconds(self) -> float:
        return SECONDS_PER_VALUE * self.model.size + SECONDS_PER_CALL

    @cached_property
    def client_seconds(self) -> float:
        rows = min(self.schedule.batch_size, self.client_rows)
        return self.schedule.steps(self.client_rows) * self._trainer.step_seconds(rows, self.record_level)

    @cached_property
    def _trainer(self) -> Trainer:
        return fastest_trainer(self.model, self.record_level)

    @property
    def unit_seconds(self) -> float:
        """For the update of one client, or at record level of one record."""
        return self._trainer.step_seconds(1, False) if self.record_level else self.client_seconds

    @property
    def loss_seconds(self) -> float:
        """For the loss of one row on one model. Other models' is small beside a replay."""
        if not isinstance(self.model, LanguageModel):
            return 0.0
        return LanguageTrainer(self.model).forward_seconds(self.model.row_tokens, _TRIALS_IN_A_PASS)

    def trial_seconds(self, rounds: int, trained_clients: int) -> float:
        return rounds * (self.vector_seconds + trained_clients * self.client_seconds)

    def references(self, wanted: int) -> int:
        return min(wanted, max(REFERENCE_VALUES // self.model.size, _LEAST_REFERENCE))

    def candidates(self, usual: int, references: int) -> int:
        """Those that an outlier is chosen among."""
        return min(usual, references) if self.is_dear else usual

    def most_stored(self, rounds: int, cohort: int, references: int) -> int:
        """The honest updates for each of so many rounds. Where they are dear, they take as long as the reference."""
        room = _STORED_VALUES // (rounds * self.model.size)
        if not self.is_dear:
            return max(room, min(2 * cohort, _STORED_VALUES // self.model.size))
        return max(min(room, round(references * self.unit_seconds / self.client_seconds)), _LEAST_STORED)

    def training_threads(self, threads: int) -> int:
        """For the clients of the training run."""
        if self.model.stochastic or self.client_seconds < _THREADED_SECONDS:
            return 1
        return max(min(threads, _TRAINED_AT_ONCE // self.model.size), 1)

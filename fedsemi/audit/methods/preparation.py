"""Making one insertion ready for independent trials: its canary, its attacks and the subject's replay."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedsemi.audit.attacks.semi import predicted_distance
from fedsemi.audit.scoring import ChosenAttack, Scoring
from fedsemi.core.attack import Observer
from fedsemi.core.auditor import Contribution
from fedsemi.core.canary import Canary
from fedsemi.core.errors import AuditError
from fedsemi.core.insertion import Insertion
from fedsemi.core.records import Finding
from fedsemi.core.rng import Rng
from fedsemi.core.shards import Shards
from fedsemi.core.subject import Replay, TrainingRun
from fedsemi.core.usercode import users_code_in

# As many as fit across the report's page.
_PICTURES = 8


class Trials(Protocol):
    """It is pickled for Ray's actors."""

    def batch_size(self, device_type: str) -> int: ...

    def run(self, present: bool, trials: int, rng: Rng) -> dict[str, Tensor]:
        """By attack, one score for each trial, or trials × features to which a score is to be fitted."""


@dataclass(frozen=True)
class Prepared:
    trials: Trials
    predicted_distance: float | None = None
    """The squared Mahalanobis distance expected between the two worlds."""
    canary: NDArray[np.float32] | None = None
    """Some of the canary's rows, if they are images."""
    findings: list[Finding] = field(default_factory=list)


@runtime_checkable
class Preparation(Protocol):
    @property
    def seconds(self) -> float:
        """See `Job`."""

    def predicted_distances(self, advance: Callable[[], None]) -> dict[int, float]:
        """By round, what `rounds = "auto"` chooses by. `advance` is called at most once for each round."""

    def prepare(self, insertion: Insertion) -> Prepared: ...


@dataclass(frozen=True)
class ScoredReplay:
    replay: Replay
    scoring: Scoring

    def batch_size(self, device_type: str) -> int:
        return self.replay.batch_size(device_type)

    def run(self, present: bool, trials: int, rng: Rng) -> dict[str, Tensor]:
        return self.scoring(*self.replay.run(present, trials, rng))


@dataclass(frozen=True)
class AuditorsPreparation:
    run: TrainingRun
    canary: Canary
    attacks: list[ChosenAttack]
    horizon: int | None
    """None where it is to follow the mechanism."""
    sampled: bool

    @property
    def seconds(self) -> float:
        whole_run = self.run.from_start or self.sampled
        rounds = self.run.auditor.rounds if whole_run else len(self._released(Insertion((1,)))) - 1
        losses = any(view.observes == "losses" for _, _, view in self.attacks)
        return self.run.trial_seconds(rounds) + losses * rounds * self.run.loss_seconds()

    def predicted_distances(self, advance: Callable[[], None]) -> dict[int, float]:
        distances = {}
        for round_ in range(1, self.run.auditor.rounds + 1):
            distances[round_] = predicted_distance(self._observer(Insertion((round_,))), round_)
            advance()
        return distances

    def prepare(self, insertion: Insertion) -> Prepared:
        observer = self._observer(insertion)
        scoring, data = Scoring(observer, insertion, self.attacks), observer.canary.data
        distances = [predicted_distance(observer, round_) for round_ in insertion.spaced()]
        return Prepared(
            ScoredReplay(self.run.replay(insertion, observer.canary, observer.released), scoring),
            None if self.sampled else sum(distances) / len(distances),
            data.features[:_PICTURES].cpu().numpy() if data and data.features.dim() == 4 else None,
        )

    def _observer(self, insertion: Insertion) -> Observer:
        run = self.run
        with users_code_in(self.canary):
            drawn = self.canary.draw(run.auditor, run.candidates, insertion.spaced())
        self._check(drawn)
        return Observer(run.auditor, drawn, self._released(insertion), run.from_start, self.sampled)

    def _check(self, drawn: Contribution) -> None:
        shape, name = (1, self.run.auditor.dimensions), type(self.canary).__name__
        if not isinstance(drawn, Contribution) or (drawn.update is None) == (drawn.data is None):
            raise AuditError(f"{name}.draw should return a Contribution with either an update or data.")
        if drawn.update is not None and drawn.update.shape != shape:
            raise AuditError(f"{name}.draw gave an update of shape {list(drawn.update.shape)}, not {list(shape)}.")
        if drawn.data is not None and len(drawn.data) != 1:
            raise AuditError(f"{name}.draw gave the data of {len(drawn.data)} clients. Choose one, with `only`.")
        if drawn.data is not None and (own := _form(drawn.data)) != (usual := _form(self.run.candidates(1))):
            raise AuditError(f"{name}.draw gave {own}, and the clients have {usual}.")

    def _released(self, insertion: Insertion) -> list[int]:
        auditor = self.run.auditor
        told = all(view.knows_round for _, _, view in self.attacks)
        last = auditor.last_round(insertion.rounds[-1], self.horizon) if told else auditor.rounds
        return auditor.released(1 if self.run.from_start else insertion.rounds[0], last)


def _form(data: Shards) -> str:
    return f"{data.features.dtype} rows of shape {list(data.features.shape[1:])} with {data.labels.dtype} labels"

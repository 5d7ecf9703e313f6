"""The rounds that an audit's methods insert their canaries in."""

from collections.abc import Callable
from dataclasses import dataclass

from fedsemi.audit.methods.preparation import Preparation
from fedsemi.core.insertion import Insertion
from fedsemi.core.subject import TrainingRun
from fedsemi.core.workspace import Workspace


@dataclass(frozen=True)
class Insertions:
    planned: list[Insertion] | None
    """None where the round that is predicted to leak most is to be chosen."""
    preparation_for: Callable[[TrainingRun], Preparation]
    rounds: int

    def __len__(self) -> int:
        return 1 if self.planned is None else len(self.planned)

    def chosen(self, run: TrainingRun, workspace: Workspace) -> list[Insertion]:
        if self.planned is not None:
            return self.planned
        distances = self.predicted_distances(run, workspace)
        return [Insertion((max(distances, key=distances.__getitem__),))]

    def predicted_distances(self, run: TrainingRun, workspace: Workspace) -> dict[int, float]:
        """By round. They take no trials, and are made once for a run folder."""

        def predict() -> list[tuple[int, float]]:
            with workspace.stage("Predicting each round's leakage", self.rounds) as advance:
                return list(self.preparation_for(run).predicted_distances(lambda: advance(1)).items())

        return dict(workspace.chosen_once("predicted_distances", predict))

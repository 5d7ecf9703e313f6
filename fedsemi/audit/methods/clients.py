"""Independent trials on one of the data's own clients: one that is named, or the one predicted to leak most.

The choice rests on the training run and the reference share, so it spends no trial and needs no correction.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedsemi.audit.canaries.client import OwnClient
from fedsemi.audit.methods.insertions import Insertions
from fedsemi.audit.methods.preparation import AuditorsPreparation
from fedsemi.audit.methods.trials import IndependentTrials
from fedsemi.audit.predicted_leakage import PredictedLeakage, predicted_epsilons, predicted_leakage
from fedsemi.audit.scoring import ChosenAttack
from fedsemi.core.insertion import Insertion, round_name
from fedsemi.core.method import Evidence, MayStop
from fedsemi.core.records import ExposedClient
from fedsemi.core.settings import Table
from fedsemi.core.subject import TrainingRun
from fedsemi.core.workspace import Arrays, Workspace
from fedsemi.stats import Floats

# As many as a reader takes in. `clients.csv` has all.
_LISTED = 10


@dataclass(frozen=True)
class ClientTrials:
    trials: IndependentTrials
    attacks: list[ChosenAttack]
    client: int | None
    """None for the most exposed."""
    rounds: Sequence[int]
    horizon: int | None
    sampled: bool
    tests_run = False

    @property
    def rows(self) -> int:
        return self.trials.rows

    @property
    def work(self) -> dict[str, Any]:
        return self.trials.work

    def evidence(self, run: TrainingRun, workspace: Workspace, may_stop: MayStop) -> Iterator[list[Evidence]]:
        found = workspace.remembered(
            round_name(None), "clients", PredictedLeakage, lambda: self._predict(run, workspace)
        )
        distances = np.array(found.distance)
        epsilons, order = predicted_epsilons(distances, self.trials.delta), self._order(run, found, distances)
        # Another device may round the predictions otherwise, and the saved trials are of one client.
        place, best = workspace.chosen_once("client", lambda: [order[0], int(distances[order[0]].argmax())])
        listed = [
            ExposedClient(
                position=found.clients[at],
                round=found.rounds[epsilons[at].argmax()],
                epsilon_predicted=epsilons[at].max(),
            )
            for at in list(dict.fromkeys([place, *order[:_LISTED]]))[:_LISTED]
        ]
        by_round = dict(zip(found.rounds, epsilons[place].tolist(), strict=True))
        table: Arrays = {f"clients.{name}": np.array(values) for name, values in found if name != "distance"}
        table["clients.epsilon_predicted"] = epsilons

        planned, canary = self.trials.insertions.planned, OwnClient(Table(), run.clients, found.clients[place])
        preparation = AuditorsPreparation(run, canary, self.attacks, self.horizon, self.sampled)
        insertions = Insertions(planned or [Insertion((found.rounds[best],))], lambda _: preparation, len(found.rounds))
        for evidence in replace(self.trials, insertions=insertions).evidence(run, workspace, may_stop):
            for one in evidence:
                one.figures["epsilon_predicted"] = by_round.get(one.round or 0)
            evidence[0].result.update(clients=listed, predicted_by_round=None if planned else by_round)
            evidence[0].stored.update(table)
            table = {}
            yield evidence

    def _predict(self, run: TrainingRun, workspace: Workspace) -> PredictedLeakage:
        everyone = run.clients.everyone
        clients = everyone if self.client is None else everyone[self.client : self.client + 1]
        with workspace.stage("Predicting each client's leakage", len(self.rounds)) as advance:
            return predicted_leakage(run, clients, self.rounds, self.horizon, advance)

    def _order(self, run: TrainingRun, found: PredictedLeakage, distances: Floats) -> list[int]:
        """By a client's worst round, or where it is sampled, by all of its turns."""
        exposed = distances.max(1)
        if self.sampled:
            chances = [[run.auditor.chance(round_, client) for round_ in found.rounds] for client in found.clients]
            exposed = (distances * chances).sum(1)
        return list(np.argsort(-exposed, kind="stable").tolist())

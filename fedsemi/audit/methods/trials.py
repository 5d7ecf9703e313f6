"""The method of independent trials: replays with the canary and without, each scored by every attack."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from fedsemi.audit.methods.preparation import Preparation, Prepared, Trials
from fedsemi.audit.methods.scores import SIDES, refuse_if_blind, roc_figures, tie_seed
from fedsemi.audit.scoring import HIT_SUFFIX
from fedsemi.audit.settings import Audit
from fedsemi.core.insertion import Insertion, round_name
from fedsemi.core.method import Evidence, MayStop
from fedsemi.core.records import Finding, Record
from fedsemi.core.rng import Rng
from fedsemi.core.subject import TrainingRun
from fedsemi.core.workspace import Arrays, Job, Workspace
from fedsemi.core.errors import AuditError, DivergedError
from fedsemi.stats.bound import TrialScores
from fedsemi.stats.curves import Gaussian
from fedsemi.stats.fitted import fit_score
from fedsemi.stats.looks import stopping_points


class About(Record):
    """What preparing found out. It is saved, so that a finished insertion need not be prepared again."""

    predicted_distance: float | None
    findings: list[Finding]
    canary: list[list[list[list[float]]]] | None

    @classmethod
    def of(cls, prepared: Prepared) -> "About":
        canary = None if prepared.canary is None else prepared.canary.tolist()
        return cls(predicted_distance=prepared.predicted_distance, findings=prepared.findings, canary=canary)


@dataclass(frozen=True)
class BothWorlds:
    """Both are run together, so that neither can outrun the other."""

    trials: Trials

    def batch_size(self, device_type: str) -> int:
        return self.trials.batch_size(device_type)

    def run(self, first: int, count: int, rng: Rng) -> dict[str, Tensor]:
        arrays = {}
        for side in SIDES:
            for name, scores in self.trials.run(side == "present", count, rng.child(side)).items():
                if not scores.isfinite().all():
                    raise DivergedError.at(f"a trial's {name} score")
                arrays[f"{name}.{side}"] = scores
        return arrays


@dataclass(frozen=True)
class IndependentTrials:
    audit: Audit
    attacks: list[str]
    insertions: list[Insertion] | None
    """None where the round that is predicted to leak most is to be chosen."""
    preparation_for: Callable[[TrainingRun], Preparation]
    rounds: int
    delta: float
    seed: int
    stop_early: bool

    @property
    def rows(self) -> int:
        return self._insertion_count * len(self.attacks)

    @property
    def work(self) -> dict[str, Any]:
        trials, calibration = self.audit.trials, self.audit.calibration_trials
        total = 2 * self._insertion_count * (trials + calibration)
        return {"trials": trials, "calibration_trials": calibration, "total_trials": total}

    def evidence(self, run: TrainingRun, workspace: Workspace, may_stop: MayStop) -> Iterator[Evidence]:
        preparation, insertions, predicted = self.preparation_for(run), self.insertions, None
        if insertions is None:
            distances = dict(workspace.chosen_once("predicted_distances", lambda: self._predict(preparation, workspace)))
            predicted = {round_: self._predicted_epsilon(distances[round_]) for round_ in sorted(distances)}
            insertions = [Insertion((max(distances, key=distances.__getitem__),))]
        for place, insertion in enumerate(insertions, 1):
            later = 0 if self.stop_early else len(insertions) - place
            found = self._insertion(insertion, preparation, run, workspace, may_stop, later, predicted)
            yield from found
            if may_stop(found):
                return

    @property
    def _insertion_count(self) -> int:
        return 1 if self.insertions is None else len(self.insertions)

    def _predict(self, preparation: Preparation, workspace: Workspace) -> list[tuple[int, float]]:
        with workspace.stage("Predicting each round's leakage", self.rounds) as advance:
            return list(preparation.predicted_distances(lambda: advance(1)).items())

    def _predicted_epsilon(self, distance: float) -> float:
        return Gaussian(max(distance, 0.0) ** 0.5).epsilon(self.delta)

    def _insertion(
        self,
        insertion: Insertion,
        preparation: Preparation,
        run: TrainingRun,
        workspace: Workspace,
        may_stop: MayStop,
        later: int,
        predicted: dict[int, float] | None,
    ) -> list[Evidence]:
        audit, folder = self.audit, round_name(insertion.round)

        @cache
        def prepared() -> Prepared:
            with workspace.stage(f"Preparing {insertion.title}"):
                return preparation.prepare(insertion)

        def complete(purpose: str, count: int, ahead: int) -> Arrays:
            job = Job(folder, purpose, lambda: BothWorlds(prepared().trials), preparation.block_size, run.threadsafe)
            return workspace.complete(job, count, f"{count:,} {purpose} trials a side for {insertion.title}", ahead)

        about = workspace.remembered(folder, "about", About, lambda: About.of(prepared()))
        distance, counts = about.predicted_distance, stopping_points(audit.trials, self.stop_early)
        ahead = later * (audit.trials + audit.calibration_trials)
        aside = complete("calibration", audit.calibration_trials, ahead + counts[0])
        for count in counts:
            counted = complete("counted", count, ahead)
            scored = {name: self._scores(name, insertion.round, counted, aside) for name in self.attacks}
            found = [
                Evidence(name, insertion.round, scores, stored, looks=len(counts), findings=about.findings)
                for name, (scores, stored) in scored.items()
            ]
            if count < audit.trials and may_stop(found):
                break
        refuse_if_blind({key: values for one in found for key, values in one.stored.items()}, insertion.title)
        for one, (scores, _) in zip(found, scored.values(), strict=True):
            hits = counted.get(f"{one.attack}{HIT_SUFFIX}.present")
            one.figures.update(
                roc_figures(scores.absent, scores.present),
                epsilon_predicted=None if distance is None else self._predicted_epsilon(distance),
                tau_hit_rate=None if hits is None else float(np.count_nonzero(hits) / len(hits)),
            )
            one.result.update(predicted_by_round=predicted)
            if about.canary is not None:
                one.stored["canary"] = np.array(about.canary, np.float32)
        return found

    def _scores(self, name: str, round_: int | None, counted: Arrays, calibration: Arrays) -> tuple[TrialScores, Arrays]:
        """An attack's scores, for the statistics and, in the order of their trials, for storing."""
        sides, aside = (
            [trials[f"{name}.{side}"].astype(np.float64) for side in SIDES if trials]
            for trials in (counted, calibration)
        )
        if sides[0].ndim > 1:
            if not aside:
                raise AuditError(f'The attack "{name}" gave several numbers for each trial, but its view is not fitted.')
            score = fit_score(*aside)
            sides, aside = [score(side) for side in sides], [score(side) for side in aside]
        pooled = np.concatenate(aside) if aside else None
        scores = TrialScores(sides[0], sides[1], self.audit.estimator, pooled, tie_seed(self.seed, name, round_))
        return scores, {f"{name}.{side}": values for side, values in zip(SIDES, sides, strict=True)}

"""The method of independent trials: replays with the canary and without, each scored by every attack."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from fedsemi.audit.methods.insertions import Insertions
from fedsemi.audit.methods.preparation import Prepared, Trials
from fedsemi.audit.methods.scores import SIDES, refuse_if_blind, roc_figures, tie_seed
from fedsemi.audit.scoring import HIT_SUFFIX
from fedsemi.audit.settings import Audit
from fedsemi.core.errors import AuditError, DivergedError
from fedsemi.core.insertion import Insertion, round_name
from fedsemi.core.method import Evidence, MayStop
from fedsemi.core.records import Finding, Record
from fedsemi.core.rng import Rng
from fedsemi.core.subject import TrainingRun
from fedsemi.core.workspace import Arrays, Job, Workspace
from fedsemi.stats.bound import TrialScores
from fedsemi.stats.curves import Gaussian
from fedsemi.stats.fitted import fit_score
from fedsemi.stats.intervals import auc_interval, tpr_intervals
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
    insertions: Insertions
    delta: float
    seed: int
    stop_early: bool
    tests_run = False

    @property
    def rows(self) -> int:
        return len(self.insertions) * len(self.attacks)

    @property
    def work(self) -> dict[str, Any]:
        trials, calibration = self.audit.trials, self.audit.calibration_trials
        total = 2 * len(self.insertions) * (trials + calibration)
        return {"trials": trials, "calibration_trials": calibration, "total_trials": total}

    def evidence(self, run: TrainingRun, workspace: Workspace, may_stop: MayStop) -> Iterator[list[Evidence]]:
        insertions, predicted = self.insertions.chosen(run, workspace), None
        if self.insertions.planned is None:
            distances = self.insertions.predicted_distances(run, workspace)
            predicted = {round_: self._predicted_epsilon(distances[round_]) for round_ in sorted(distances)}
        for place, insertion in enumerate(insertions, 1):
            found = self._insertion(
                insertion, run, workspace, may_stop, 0 if self.stop_early else len(insertions) - place
            )
            found[0].result.update(predicted_by_round=predicted)
            yield found

    def _predicted_epsilon(self, distance: float) -> float:
        return Gaussian(max(distance, 0.0) ** 0.5).epsilon(self.delta)

    def _insertion(
        self,
        insertion: Insertion,
        run: TrainingRun,
        workspace: Workspace,
        may_stop: MayStop,
        later: int,
    ) -> list[Evidence]:
        """`later` is the number of insertions still to come."""
        audit, folder, preparation = self.audit, round_name(insertion.round), self.insertions.preparation_for(run)

        @cache
        def prepared() -> Prepared:
            with workspace.stage(f"Preparing {insertion.title}"):
                return preparation.prepare(insertion)

        def complete(purpose: str, count: int, ahead: int) -> Arrays:
            job = Job(
                folder, purpose, lambda: BothWorlds(prepared().trials), preparation.seconds, run.threadsafe, run.heavy
            )
            return workspace.complete(job, count, f"{count:,} {purpose} trials a side for {insertion.title}", ahead)

        about = workspace.remembered(folder, "about", About, lambda: About.of(prepared()))
        distance, counts = about.predicted_distance, stopping_points(audit.trials, self.stop_early)
        ahead = later * (audit.trials + audit.calibration_trials)
        aside = complete("calibration", audit.calibration_trials, ahead + counts[0])
        for count in counts:
            counted = complete("counted", count, ahead)
            scored = {name: self._scores(name, insertion.round, counted, aside) for name in self.attacks}
            found = [
                Evidence(
                    name,
                    insertion.round,
                    scores,
                    stored,
                    looks=len(counts),
                    cut_short=count < audit.trials,
                    findings=about.findings,
                )
                for name, (scores, stored) in scored.items()
            ]
            if count < audit.trials and may_stop(found):
                break
        refuse_if_blind({key: values for one in found for key, values in one.stored.items()}, insertion.title)
        level = (1 - audit.confidence) / len(counts)
        for one, (scores, _) in zip(found, scored.values(), strict=True):
            hits = counted.get(f"{one.attack}{HIT_SUFFIX}.present")
            one.figures.update(
                roc_figures(scores.absent, scores.present),
                auc_interval=auc_interval(scores.absent, scores.present, level),
                tpr_intervals=tpr_intervals(scores.absent, scores.present, level),
                epsilon_predicted=None if distance is None else self._predicted_epsilon(distance),
                tau_hit_rate=None if hits is None else float(np.count_nonzero(hits) / len(hits)),
            )
            if about.canary is not None:
                one.stored["canary"] = np.array(about.canary, np.float32)
        return found

    def _scores(
        self, name: str, round_: int | None, counted: Arrays, calibration: Arrays
    ) -> tuple[TrialScores, Arrays]:
        """An attack's scores, for the statistics and, in the order of their trials, for storing."""
        sides, aside = (
            [trials[f"{name}.{side}"].astype(np.float64) for side in SIDES if trials]
            for trials in (counted, calibration)
        )
        if sides[0].ndim > 1:
            if not aside:
                raise AuditError(
                    f'The attack "{name}" gave several numbers for each trial, but its view is not fitted.'
                )
            score = fit_score(*aside)
            sides, aside = [score(side) for side in sides], [score(side) for side in aside]
        pooled = np.concatenate(aside) if aside else None
        scores = TrialScores(sides[0], sides[1], self.audit.estimator, pooled, tie_seed(self.seed, name, round_))
        return scores, {f"{name}.{side}": values for side, values in zip(SIDES, sides, strict=True)}

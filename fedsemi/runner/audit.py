"""One audit from start to finish: trunk, trials, bounds, run folder."""

import time
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np

from fedsemi import __version__
from fedsemi.audit.games.base import Game
from fedsemi.audit.games.federated import FederatedGame
from fedsemi.audit.methods.one_run import play_one_run
from fedsemi.core.insertion import Insertion, planned_insertions
from fedsemi.core.errors import InputError
from fedsemi.core.notes import Note
from fedsemi.report.write import has_report, withdraw_report, write_run_report
from fedsemi.results.result import Finding, Private, Result, Timing, scores_path
from fedsemi.runner.analysis import Analyst, Reading, predicted_epsilon, refuse_if_blind, refuse_if_blown_up
from fedsemi.runner.blocks import SIDES, Arrays, save_arrays
from fedsemi.runner.folder import RunFolder, identity_of
from fedsemi.runner.notes import outcome_notes
from fedsemi.runner.plan import insertion_count
from fedsemi.runner.progress import Progress
from fedsemi.runner.subject import Description, Site, Subject
from fedsemi.runner.trials import InsertionTrials
from fedsemi.runner.workers import Workers
from fedsemi.scenario.schema import Scenario
from fedsemi.stats.looks import Looks, verdict_of
from fedsemi.stats.one_run import CanaryScores

_CURVE_FPRS = np.unique(np.concatenate([np.logspace(-9, 0, 200), np.linspace(0, 1, 101)]))


@dataclass(frozen=True)
class Command:
    """What the audits of one command share."""

    workers: Workers
    progress: Progress
    cells: int = 1
    trunks: dict[str, Path] = field(default_factory=dict)


def audit_identity(description: Description) -> dict[str, Any]:
    fingerprints = {f"fingerprint.{name}": digest for name, digest in description.fingerprints.items()}
    return identity_of(description.scenario, fingerprints)


def run_audit(subject: Subject, calibration_stated: bool, path: Path, command: Command, began: float) -> Result:
    description = subject.description
    with RunFolder.opened(path, audit_identity(description)) as folder:
        scenario = _with_frozen_calibration(description.scenario, calibration_stated, folder)
        result = folder.finished_result(scenario.audit.trials)
        # A sweep that has grown asks more of a refutation than the one for which this cell stopped.
        if result and not (result.stopped_early and verdict_of(result.p_value, command.cells) != "refuted"):
            command.progress.say("This audit is already finished.")
            if result.show_data != scenario.report.show_data:
                result = result.worded(scenario.report.show_data)
                withdraw_report(path)
                folder.finish(scenario, result)
            folder.restore_scenario(scenario)
            if not has_report(path):
                write_run_report(result)
            return result
        folder.begin(scenario)
        if scenario.audit.game != "one-run":
            command.workers.warm_up()
        site = Site(path, command.workers.device, command.workers.threads(True), command.progress, command.trunks)
        result = _Audit(description, scenario, subject.train(site), folder, command).run(began)
        withdraw_report(path)
        folder.finish(scenario, result)
        with command.progress.stage("Writing the report"):
            write_run_report(result)
        return result


def _with_frozen_calibration(scenario: Scenario, stated: bool, folder: RunFolder) -> Scenario:
    """More calibration would change the scores of trials that are already counted."""
    asked = scenario.audit.calibration_trials
    frozen = folder.chosen_once("calibration_trials", lambda: asked)
    if stated and frozen != asked:
        raise InputError(
            f"{folder.path} belongs to another audit: audit.calibration_trials was {frozen}, and is now {asked}. "
            "Nothing was changed. Choose another --out."
        )
    return scenario.model_copy(update={"audit": scenario.audit.model_copy(update={"calibration_trials": frozen})})


class _Audit:
    def __init__(
        self, description: Description, scenario: Scenario, game: Game, folder: RunFolder, command: Command
    ) -> None:
        self.description, self.scenario, self.game, self.folder = description, scenario, game, folder
        self.workers, self.progress, self.cells = command.workers, command.progress, command.cells
        audit = scenario.audit
        extension = 1 if audit.game == "one-run" else folder.look_number(audit.trials)
        self.looks = Looks.planned(audit.trials, audit.stop_early and description.guarantee is not None, extension)
        rows = insertion_count(scenario) * len(audit.attacks)
        self.analyst = Analyst(scenario, description.guarantee, rows, self.looks.share)
        self.findings: dict[Finding, None] = {}
        self.training: dict[str, float | None] = {}

    def run(self, began: float) -> Result:
        scenario, guarantee, trials_before = self.scenario, self.description.guarantee, self.workers.trials_s
        first, last = self.game.quality(0), self.game.quality(scenario.training.rounds)
        if last:
            self.training = {"accuracy": last.accuracy, "loss": last.loss}
        insertions, predicted = self._insertions()
        readings: list[Reading] = []
        for place, insertion in enumerate(insertions):
            if scenario.audit.game == "one-run":
                readings += self._one_run(insertion)
            else:
                readings += self._trials(insertion, later=len(insertions) - place - 1)
            if self._may_stop([reading.p_value for reading in readings]):
                break
        if guarantee:
            save_arrays(
                self.folder.path / "scores" / "claim.npz",
                {"fpr": _CURVE_FPRS, "tpr": guarantee.curve.power(_CURVE_FPRS)},
            )
        p_value = min((reading.p_value for reading in readings if reading.p_value is not None), default=None)
        headline, verdict = max(reading.corrected_epsilon for reading in readings), verdict_of(p_value)
        if headline == 0 and first and last:
            refuse_if_blown_up(first, last, noised=guarantee is not None)
        cut_short = len(readings) < self.analyst.rows or readings[-1].row.trials < scenario.audit.trials
        stopped_early = scenario.audit.stop_early and cut_short
        rows = [reading.row for reading in readings]
        exceeded = guarantee is not None and headline > guarantee.epsilon
        notes = outcome_notes(scenario, self.description.claim, rows, self.looks, stopped_early, first, last)
        private = Private(
            notes=[*map(Note, (*notes, *self.description.notes)), *self.description.data_notes],
            findings=list(self.findings),
        )
        return Result(
            verdict=verdict,
            exceeded=None if verdict != "refuted" else "epsilon" if exceeded else "curve",
            p_value=p_value,
            confidence=scenario.audit.confidence,
            epsilon_lower=headline,
            epsilon_gaussian=max(reading.corrected_gaussian for reading in readings),
            claim=self.description.claim,
            training=self.description.training.model_copy(update=self.training),
            rows=rows,
            findings=[],
            notes=[],
            stopped_early=stopped_early,
            predicted_by_round=predicted,
            timing=Timing(total_s=time.perf_counter() - began, trials_s=self.workers.trials_s - trials_before),
            versions=_versions(),
            folder=self.folder.path.resolve(),
            private=private,
        ).worded(scenario.report.show_data)

    def _insertions(self) -> tuple[list[Insertion], dict[int, float] | None]:
        scenario = self.scenario
        if scenario.audit.rounds != "auto":
            return planned_insertions(scenario), None

        def predict() -> list[tuple[int, float]]:
            with self.progress.stage("Predicting each round's leakage", scenario.training.rounds) as advance:
                return list(self.game.predicted_distances(lambda: advance(1)).items())

        distances = dict(self.folder.chosen_once("predicted_distances", predict))
        predicted = {at: predicted_epsilon(distances[at], scenario.privacy.delta) for at in sorted(distances)}
        return [Insertion((max(distances, key=distances.__getitem__),))], predicted

    def _may_stop(self, p_values: list[float | None]) -> bool:
        return self.scenario.audit.stop_early and any(verdict_of(p, self.cells) == "refuted" for p in p_values)

    def _trials(self, insertion: Insertion, later: int) -> list[Reading]:
        audit, round_ = self.scenario.audit, insertion.round
        trials = InsertionTrials(
            self.game, insertion, self.folder.path, self.scenario.seed, self.workers, self.progress
        )
        ahead = 0 if audit.stop_early else later * (audit.trials + audit.calibration_trials)
        aside = trials.complete("calibration", audit.calibration_trials, ahead + self.looks.counts[0])
        for count in self.looks.counts:
            arrays = trials.complete("counted", count, ahead)
            scored = {attack: self.analyst.trial_scores(attack, round_, arrays, aside) for attack in audit.attacks}
            if count < audit.trials and self._may_stop([self.analyst.p_value(scores) for scores, _ in scored.values()]):
                break
        stored = {key: values for _, sides in scored.values() for key, values in sides.items()}
        refuse_if_blind(stored, trials.title)
        about = trials.about()
        self.findings |= dict.fromkeys(about.findings)
        save_arrays(scores_path(self.folder.path, round_), stored | about.picture)
        quality = self.game.quality(round_) if round_ else None
        accuracy = quality.accuracy if quality else self.training.get("accuracy")
        return [
            self.analyst.read(scores, attack, round_, accuracy, about.predicted_distance, arrays)
            for attack, (scores, _) in scored.items()
        ]

    def _one_run(self, insertion: Insertion) -> list[Reading]:
        assert isinstance(self.game, FederatedGame)
        title, began = f"One run with {self.scenario.audit.canaries:,} canaries", time.perf_counter()
        with self.progress.stage(title, 2 * self.scenario.training.rounds) as advance:
            run = play_one_run(self.game.study, insertion, lambda: advance(1))
        self.workers.trials_s += time.perf_counter() - began
        self.training["accuracy_with_canaries"] = run.quality.accuracy
        stored: Arrays = {f"semi.{side}": run.scores[run.included == (side == "present")] for side in SIDES}
        refuse_if_blind(stored, "the run")
        save_arrays(scores_path(self.folder.path, None), stored)
        scores = CanaryScores(run.scores, run.included, self.analyst.tie_seed("semi", None))
        return [self.analyst.read(scores, "semi", None, run.quality.accuracy, None, {})]


def _versions() -> dict[str, str]:
    versions = {"fedsemi": __version__}
    for package in ("torch", "numpy", "scipy", "flwr", "ray", "opacus", "dp-accounting"):
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    return versions

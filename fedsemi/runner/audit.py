"""One audit from start to finish: training, evidence, bounds, run folder."""

import time
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from fedsemi import __version__
from fedsemi.core.claims import Covers
from fedsemi.core.errors import InputError
from fedsemi.core.method import Evidence
from fedsemi.core.notes import Note
from fedsemi.core.records import Finding
from fedsemi.core.subject import Quality, TrainingRun
from fedsemi.core.workspace import Arrays
from fedsemi.report.write import has_report, withdraw_report, write_run_report
from fedsemi.results.folders import UNCHANGED
from fedsemi.results.result import Private, Result, Timing, scores_path
from fedsemi.runner.analysis import Analyst, Reading, refuse_if_blown_up
from fedsemi.runner.blocks import save_arrays
from fedsemi.runner.folder import RunFolder, identity_of
from fedsemi.runner.notes import outcome_notes
from fedsemi.runner.parts import Parts
from fedsemi.runner.workspace import Command, FolderWorkspace
from fedsemi.scenario.games import game_of
from fedsemi.scenario.schema import Scenario
from fedsemi.stats.looks import look_share, verdict_of

# Fine enough for a plot on log axes, and on plain ones.
_CURVE_FPRS = np.unique(np.concatenate([np.logspace(-9, 0, 200), np.linspace(0, 1, 101)]))


def audit_identity(parts: Parts) -> dict[str, Any]:
    fingerprints = {f"fingerprint.{name}": digest for name, digest in parts.description.fingerprints.items()}
    return identity_of(parts.scenario, fingerprints)


def run_audit(parts: Parts, calibration_stated: bool, path: Path, command: Command, began: float) -> Result:
    with RunFolder.opened(path, audit_identity(parts)) as folder:
        if changed := parts.description.changed_since(path):
            raise InputError(
                f"{path} belongs to another audit: of what your code read, {changed[0]} has changed. {UNCHANGED}"
            )
        scenario = _with_frozen_calibration(parts.scenario, calibration_stated, folder)
        result = folder.finished_result(scenario)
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
        result = _Audit(replace(parts, scenario=scenario), folder, command).run(began)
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
    def __init__(self, parts: Parts, folder: RunFolder, command: Command) -> None:
        self.scenario, self.subject, self.description = parts.scenario, parts.subject, parts.description
        self.methods, self.command, self.client_names = parts.methods, command, parts.client_names
        self.workspace, self.look = (
            FolderWorkspace(folder, command, self.scenario.seed),
            folder.look_number(self.scenario),
        )
        claim, rows = self.description.claim, sum(method.rows for method in self.methods)
        tests_run, confidence = any(method.tests_run for method in self.methods), self.scenario.audit.confidence
        self.analyst = Analyst(self.description.curve, claim, confidence, rows, tests_run, look_share(self.look))
        self.whole_run: list[Reading] = []
        self.evidence: list[Evidence] = []
        self.notes: dict[str, None] = {}
        self.readings: dict[int, list[Reading]] = {place: [] for place in range(len(self.methods))}
        self.findings: dict[Finding, None] = {}
        self.training: dict[str, Any] = {}
        self.fields: dict[str, Any] = {}
        self.looks, self.cut_short = 1, False
        self.last_quality: Quality | None = None
        self.saved: set[Path] = set()

    def run(self, began: float) -> Result:
        scenario, description, workers = self.scenario, self.description, self.command.workers
        if game_of(scenario).budget == "trials":
            workers.warm_up()
        run, trials_before = self.subject.train(self.workspace), workers.trials_s
        first, last = run.quality(0), run.quality(scenario.training.rounds)
        self.last_quality = last
        if last:
            self.training = {"accuracy": last.accuracy, "loss": last.loss, "perplexity": last.perplexity}
            self.training["initial_perplexity"] = first and first.perplexity
        # The last rows are the quickest to refute, and an audit that may stop early then has few trials to run.
        for place, method in reversed(list(enumerate(self.methods))):
            for found in method.evidence(run, self.workspace, self._may_stop):
                self._take(found, run, self.readings[place])
                if self._may_stop([]):
                    break
        if description.curve:
            claimed: Arrays = {"fpr": _CURVE_FPRS, "tpr": description.curve.power(_CURVE_FPRS)}
            save_arrays(self.workspace.folder / "scores" / "claim.npz", claimed)
        readings = list(chain(*self.readings.values()))
        claim = description.claim
        tested: dict[Covers, list[Reading]] = {"run": self.whole_run, claim.covers: readings}
        p_values = {
            covers: min((one.p_value for one in found if one.p_value is not None), default=None)
            for covers, found in tested.items()
        }
        p_value = min((value for value in p_values.values() if value is not None), default=None)
        refutes = sorted(covers for covers, value in p_values.items() if verdict_of(value) == "refuted")
        headline, verdict = max(reading.corrected_epsilon for reading in readings), verdict_of(p_value)
        audited = sorted({reading.row.round for reading in readings if reading.row.round})
        if (assessment := run.assessment(verdict == "refuted", audited, headline)) is not None:
            self.findings |= dict.fromkeys(assessment.findings)
            self.notes |= dict.fromkeys(assessment.notes)
            if verdict == "not-refuted" and (doubt := assessment.doubt or self._doubt()):
                verdict, self.fields["doubt"] = "inconclusive", doubt
        if headline == 0 and first and last:
            refuse_if_blown_up(first, last, noised=description.curve is not None)
        stopped_early, rows = self.cut_short or len(readings) < self.analyst.rows, [one.row for one in readings]
        exceeded = "run" in set(refutes) - {claim.covers} or (claim.epsilon is not None and headline > claim.epsilon)
        training = description.training.model_copy(update=self.training)
        notes = outcome_notes(scenario, claim, rows, training, self.looks, self.look, stopped_early, first, last)
        gaussian = [reading.corrected_gaussian for reading in readings if reading.corrected_gaussian is not None]
        return Result(
            verdict=verdict,
            exceeded=None if verdict != "refuted" else "epsilon" if exceeded else "curve",
            refutes=refutes,
            p_value=p_value,
            confidence=scenario.audit.confidence,
            epsilon_lower=headline,
            epsilon_gaussian=max(gaussian, default=None),
            claim=claim,
            training=training,
            rows=rows,
            findings=[],
            notes=[],
            stopped_early=stopped_early,
            timing=Timing(total_s=time.perf_counter() - began, trials_s=workers.trials_s - trials_before),
            versions=_versions(),
            folder=self.workspace.folder.resolve(),
            private=Private(
                notes=[*map(Note, (*notes, *self.notes)), *description.notes],
                findings=list(self.findings),
                client_names=list(self.client_names),
            ),
            **self.fields,
        ).worded(scenario.report.show_data)

    def _doubt(self) -> str | None:
        """Why "not refuted" would say nothing of a user's code."""
        if kinds := sorted({finding.kind for finding in self.findings} & {"accounting", "sampling"}):
            return f"The claim rests on {' and '.join(kinds)} that the code does not follow. See the findings."
        if any(map(self.analyst.could_refute, self.evidence)):
            return None
        return (
            "This audit could not have refuted the claim even if your code added no noise. Raise audit.pairs or "
            'audit.trials, with "aimed" among audit.attacks.'
        )

    def _may_stop(self, found: Sequence[Evidence]) -> bool:
        if not self.scenario.audit.stop_early:
            return False
        p_values = [
            *(reading.p_value for reading in chain(*self.readings.values(), self.whole_run)),
            *map(self.analyst.p_value, found),
        ]
        return any(verdict_of(p_value, self.command.cells) == "refuted" for p_value in p_values)

    def _take(self, found: list[Evidence], run: TrainingRun, readings: list[Reading]) -> None:
        """The evidence on one insertion."""
        round_ = found[0].round
        quality = run.quality(round_) if round_ else self.last_quality
        path, stored = scores_path(self.workspace.folder, round_), {}
        if path in self.saved:
            with np.load(path) as earlier:
                stored = dict(earlier)
        self.evidence += found
        for evidence in found:
            reading = self.analyst.read(evidence, quality)
            (readings if self.analyst.is_row(evidence) else self.whole_run).append(reading)
            if evidence.bounds_run:
                self.training["epsilon_lower"] = reading.row.epsilon_lower
            stored |= evidence.stored | (evidence.plotted(self.analyst.level(evidence)) if evidence.plotted else {})
            self.notes |= dict.fromkeys(evidence.notes)
            self.findings |= dict.fromkeys(evidence.findings)
            self.training |= evidence.training
            self.fields |= evidence.result
            self.looks, self.cut_short = max(self.looks, evidence.looks), self.cut_short or evidence.cut_short
        save_arrays(path, stored)
        self.saved.add(path)


def _versions() -> dict[str, str]:
    versions = {"fedsemi": __version__}
    for package in ("torch", "numpy", "scipy", "flwr", "ray", "opacus", "dp-accounting"):
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    return versions

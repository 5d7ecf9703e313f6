"""Running or checking a scenario, which may be a sweep."""

import logging
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from fedsemi.core.errors import AuditError, InputError
from fedsemi.core.grouping import grouped
from fedsemi.core.threads import one_thread_per_task
from fedsemi.core.visible import visible
from fedsemi.report.write import write_sweep_report
from fedsemi.results.folders import claimed, default_folder, refuse_if_other_sweep, short_hash, write_marker
from fedsemi.results.result import Plan, Result, SweepCell, SweepPlan, SweepResult, Timing
from fedsemi.results.stored import SWEEP_MANIFEST, write_result
from fedsemi.runner.audit import audit_identity, run_audit
from fedsemi.runner.estimate import expected_seconds
from fedsemi.runner.folder import for_json, refuse_if_other
from fedsemi.runner.inputs import InputCache
from fedsemi.runner.parts import Parts
from fedsemi.runner.progress import Progress
from fedsemi.runner.workers import Workers
from fedsemi.runner.workspace import Command
from fedsemi.scenario.load import Draft
from fedsemi.scenario.schema import Scenario
from fedsemi.scenario.sweep import Cell
from fedsemi.stats.looks import verdict_of


def check_one(draft: Draft, scenario: Scenario) -> Plan:
    began = time.perf_counter()
    parts = Parts.of(scenario, draft.origin, InputCache())
    plan = parts.plan
    seconds = expected_seconds(parts, time.perf_counter() - began)
    return plan if seconds is None else plan.model_copy(update={"facts": plan.facts | {"time_seconds": seconds}})


def check_sweep(draft: Draft, cells: list[Cell]) -> SweepPlan:
    plans = _of_each(draft, _sharing_data(cells), InputCache(), lambda parts: parts.plan)
    return SweepPlan(cells={cell.label: plans[cell.folder_name] for cell in cells})


def run_one(draft: Draft, scenario: Scenario, out: Path | None, progress: Progress, began: float) -> Result:
    with _command(scenario, progress, cells=1) as command:
        with progress.stage("Reading the data and sizing the claim"):
            parts = Parts.of(scenario, draft.origin, InputCache())
            identity = audit_identity(parts)
        # What a user's code reads as it trains is known only from an earlier run's record.
        folders = (default_folder(draft.name, [identity, turn] if turn else identity) for turn in count())
        path = out or next(folder for folder in folders if not parts.description.changed_since(folder))
        return run_audit(parts, scenario.audit.states("calibration_trials"), path, command, began)


def run_sweep(draft: Draft, cells: list[Cell], out: Path | None, progress: Progress, began: float) -> SweepResult:
    cache, order = InputCache(), _sharing_data(cells)
    with _command(cells[0].scenario, progress, len(cells)) as command:
        with progress.stage(f"Checking {len(cells)} cells"):
            identities = _of_each(draft, order, cache, audit_identity)
        path = out or default_folder(draft.name, _grid_identity(draft))
        grid = short_hash(_grid_identity(draft))

        def refuse() -> None:
            for name, identity in identities.items():
                refuse_if_other(path / name, identity)
            refuse_if_other_sweep(path, grid, identities)

        with claimed(path, SWEEP_MANIFEST, refuse):
            write_marker(path / SWEEP_MANIFEST, grid=grid)
            outcomes = {}
            for place, cell in enumerate(order, 1):
                progress.say(f"Cell {place} of {len(cells)}: {cell.label}")
                outcomes[cell.folder_name] = _run_cell(draft, cell, cache, path, command)
            timing = Timing(total_s=time.perf_counter() - began, trials_s=command.workers.trials_s)
            sweep = _sweep_result([outcomes[cell.folder_name] for cell in cells], timing, path)
            sweep = sweep.worded(all(cell.scenario.report.show_data for cell in cells))
            write_result(sweep)
            write_sweep_report(sweep)
    return sweep


@contextmanager
def _command(scenario: Scenario, progress: Progress, cells: int) -> Iterator[Command]:
    with one_thread_per_task() as cores:
        workers = Workers(scenario.compute, cores, progress, scenario.flower.in_use)
        try:
            yield Command(workers, progress, cells)
        except OSError as error:
            raise AuditError(f"{error}. Finished work is saved: repeat the command to resume.") from error
        finally:
            workers.close()


def _sharing_data(cells: list[Cell]) -> list[Cell]:
    """Cells with the same data run one after another, so that it is read once."""
    groups = grouped(cells, lambda cell: f"{cell.scenario.seed} {cell.scenario.data!r}")
    return [cell for group in groups.values() for cell in group]


def _of_each[Found](
    draft: Draft, cells: list[Cell], cache: InputCache, find: Callable[[Parts], Found]
) -> dict[str, Found]:
    """Faults that only the data or the model can show are found for every cell before any runs.

    The parts are not kept, since each may hold a data set and a model of its own.
    """
    found, faults = {}, {}
    # Backwards, so that the first cell's data is the one left in the cache.
    for cell in reversed(cells):
        try:
            found[cell.folder_name] = find(Parts.of(cell.scenario, draft.origin, cache))
        except InputError as error:
            faults[str(error)] = cell.label
    if faults:
        raise InputError("\n".join(f"At {label}: {fault}" for fault, label in reversed(faults.items())))
    return found


def _run_cell(draft: Draft, cell: Cell, cache: InputCache, path: Path, command: Command) -> SweepCell:
    result, failure, began = None, None, time.perf_counter()
    try:
        parts = Parts.of(cell.scenario, draft.origin, cache)
        stated = cell.scenario.audit.states("calibration_trials")
        result = run_audit(parts, stated, path / cell.folder_name, command, began)
    except (InputError, AuditError) as error:
        failure = visible(error) or type(error).__name__
    except OSError:
        raise
    except Exception:
        failure = visible(traceback.format_exc())
    if failure:
        command.progress.say(f"This cell failed, and the others go on. {failure}", logging.ERROR)
    return SweepCell(name=cell.folder_name, settings=for_json(cell.settings), result=result, error=failure)


def _sweep_result(cells: list[SweepCell], timing: Timing, path: Path) -> SweepResult:
    p_values = [cell.result.p_value for cell in cells if cell.result and cell.result.p_value is not None]
    p_value = min(min(p_values) * len(cells), 1.0) if p_values else None
    verdict = verdict_of(p_value)
    if verdict == "not-refuted" and any(cell.result and cell.result.verdict == "inconclusive" for cell in cells):
        verdict = "inconclusive"
    incomplete = verdict != "refuted" and any(cell.error for cell in cells)
    return SweepResult(
        verdict=None if incomplete else verdict,
        p_value=p_value,
        cells=cells,
        timing=timing,
        folder=path.resolve(),
    )


def _grid_identity(draft: Draft) -> object:
    """All but the values on the axes, the budgets, `[compute]` and `[report]`, so that changing those resumes."""
    fixed = draft.overridden({"audit.trials": 0, "audit.pairs": 0, "compute": {}, "sweep": {}}).values
    fixed.pop("report", None)
    return [fixed, sorted(draft.values["sweep"])]

"""The Python API. The engine is imported only once a scenario has passed its checks."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsemi.scenario.load import ScenarioLike, read_draft
from fedsemi.scenario.sweep import expand

if TYPE_CHECKING:
    from fedsemi.results.result import Plan, Result, SweepPlan, SweepResult, Trace


def run(
    scenario: ScenarioLike,
    out: str | os.PathLike[str] | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> "Result | SweepResult":
    """Audit a scenario: a path, the name of a shipped one, a dict or a `Scenario`. Or the folder of a Flower app.

    The run is saved in `out`, by default a folder under `runs/` that is named after its settings. Running it
    again resumes. `overrides` has dotted keys, like `{"audit.trials": 1000}`.
    """
    began, draft = time.perf_counter(), read_draft(scenario).overridden(overrides or {})
    checked = expand(draft) if draft.values.get("sweep") else draft.validated()
    from fedsemi.runner.app_start import app_processes

    with app_processes(checked[0].scenario if isinstance(checked, list) else checked):
        from fedsemi.runner.command import run_one, run_sweep
        from fedsemi.runner.progress import Progress

        _lend_reports()
        path = None if out is None else Path(out).expanduser()
        if isinstance(checked, list):
            return run_sweep(draft, checked, path, Progress(progress), began)
        return run_one(draft, checked, path, Progress(progress), began)


def check(scenario: ScenarioLike, *, overrides: Mapping[str, Any] | None = None) -> "Plan | SweepPlan":
    """Validate a scenario against its data, and work out its claim and its work. Trains nothing."""
    draft = read_draft(scenario).overridden(overrides or {})
    checked = expand(draft) if draft.values.get("sweep") else draft.validated()
    from fedsemi.runner.app_start import app_processes

    with app_processes(checked[0].scenario if isinstance(checked, list) else checked):
        from fedsemi.runner.command import check_one, check_sweep

        return check_sweep(draft, checked) if isinstance(checked, list) else check_one(draft, checked)


def trace(folder: str | os.PathLike[str], scenario: ScenarioLike, target: int, *, progress: bool = False) -> "Trace":
    """Score row `target` of the scenario's data, counted from 0, against a folder of saved global models."""
    from fedsemi.tracing.snapshots import snapshot_files

    draft = read_draft(scenario).overridden({"sweep": {}, "flower": {}, "audit": {}, "canary": {}})
    # Only the data and the model matter here, and the clip norm if records' gradients were clipped.
    privacy = draft.values.get("privacy")
    if not (isinstance(privacy, dict) and "mechanism" in privacy and draft.examined()[0].record_level):
        draft = draft.overridden({"privacy": {"mechanism": "none"}})
    checked, files = draft.validated(), snapshot_files(Path(folder).expanduser())
    from fedsemi.runner.progress import Progress
    from fedsemi.tracing.trace import trace_record

    return trace_record(files, checked, draft.origin, target, Progress(progress))


def load(folder: str | os.PathLike[str]) -> "Result | SweepResult":
    """Open a finished run folder or sweep."""
    from fedsemi.results.stored import read_folder

    _lend_reports()
    return read_folder(Path(folder).expanduser())


def _lend_reports() -> None:
    from fedsemi.results.result import Outcome

    def as_html(result: "Result | SweepResult") -> str:
        from fedsemi.report.page import notebook_html

        return notebook_html(result)

    def as_frame(result: "Result | SweepResult") -> Any:
        from fedsemi.report.tables import frame_of

        return frame_of(result)

    Outcome.as_html, Outcome.as_frame = as_html, as_frame

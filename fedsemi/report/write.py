"""Writing a run's tables and report."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from fedsemi.files import write_atomically
from fedsemi.result import Result, SweepResult


def write_run_report(result: Result) -> None:
    rows = [row.model_dump() for row in result.rows]
    for row in rows:
        row |= {f"tpr_at_fpr_{fpr}": tpr for fpr, tpr in row.pop("tpr_at_fpr").items()}
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(result.folder / "rounds.csv", text.getvalue())


def write_sweep_report(sweep: SweepResult) -> None:
    pass


def rebuild_report(folders: Sequence[Path], out: Path | None) -> Path:
    raise NotImplementedError

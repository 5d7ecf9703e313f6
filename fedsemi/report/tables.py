"""`rounds.csv` and `summary.csv`."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

from fedsemi.report.comparison import Entry
from fedsemi.report.wording import printable, setting_text
from fedsemi.results.result import Result, Row
from fedsemi.stats.roc import REPORTED_FPRS

# New columns go at the end, since a spreadsheet may name a column by its place.
_ROW_COLUMNS = (
    *("round", "attack", "trials", "epsilon_lower", "epsilon_gaussian", "epsilon_ceiling", "auc"),
    *("accuracy", "epsilon_predicted", "tau_hit_rate"),
)
_LATER_ROW_COLUMNS = ("observer", "composed_steps")
_SUMMARY_COLUMNS = (
    *("verdict", "exceeded", "p_value", "epsilon_lower", "confidence", "epsilon_gaussian", "epsilon_ceiling"),
    *("claim_epsilon", "claim_delta", "claim_unit", "claim_neighbours", "claim_covers"),
    *("training_epsilon", "noise_multiplier", "accuracy", "loss"),
    *("best_round", "best_attack", "trials", "findings", "error"),
    *("refutes", "epsilon_aimed", "epsilon_canary", "training_epsilon_lower", "training_composed_steps"),
    *("claim_observer", "best_observer", "best_composed_steps"),
)
_FORMULA_STARTS = ("=", "+", "-", "@")


def rounds_csv(result: Result) -> str:
    rates = {f"tpr_at_fpr_{rate}": str(rate) for rate in REPORTED_FPRS}

    def figure(row: Row, column: str) -> Any:
        return (row.tpr_at_fpr or {}).get(rates[column]) if column in rates else getattr(row, column)

    columns = [*_ROW_COLUMNS, *rates, *_LATER_ROW_COLUMNS]
    return _csv(columns, ([figure(row, column) for column in columns] for row in result.rows))


def summary_csv(entries: Sequence[Entry]) -> str:
    keys = list(entries[0].settings)
    return _csv(
        ["cell", *keys, *_SUMMARY_COLUMNS],
        ([entry.name, *map(entry.settings.get, keys), *map(entry.figures.get, _SUMMARY_COLUMNS)] for entry in entries),
    )


def _csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_field, row) for row in (columns, *rows))
    return text.getvalue()


def _field(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula; a leading apostrophe keeps it text."""
    if value is None or type(value) in (int, float):
        return value
    text = printable(setting_text(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r")) else text

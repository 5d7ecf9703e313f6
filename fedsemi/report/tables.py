"""`rounds.csv` and `summary.csv`."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

from fedsemi.report.comparison import Entry
from fedsemi.report.wording import printable, setting_text
from fedsemi.results.result import Result, Row
from fedsemi.stats.roc import REPORTED_FPRS

_SUMMARY_COLUMNS = (
    *("verdict", "exceeded", "p_value", "epsilon_lower", "confidence", "epsilon_gaussian", "epsilon_ceiling"),
    *("claim_epsilon", "claim_delta", "claim_unit", "claim_neighbours", "claim_covers"),
    *("training_epsilon", "noise_multiplier", "accuracy", "loss"),
    *("best_round", "best_attack", "trials", "findings", "error"),
)
_FORMULA_STARTS = ("=", "+", "-", "@")


def rounds_csv(result: Result) -> str:
    fields, rates = [name for name in Row.model_fields if name != "tpr_at_fpr"], list(map(str, REPORTED_FPRS))
    return _csv(
        [*fields, *(f"tpr_at_fpr_{rate}" for rate in rates)],
        ([*(getattr(row, name) for name in fields), *map(row.tpr_at_fpr.get, rates)] for row in result.rows),
    )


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

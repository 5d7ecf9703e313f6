"""`rounds.csv`, `clients.csv` and `summary.csv`."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fedsemi.core.grouping import grouped
from fedsemi.report.comparison import Entry, sweep_entries
from fedsemi.report.questions import roc_columns, strongest
from fedsemi.report.wording import printable, setting_text
from fedsemi.results.result import AIMED, ClientTable, Result, Row, SweepResult
from fedsemi.stats.roc import REPORTED_FPRS

# New columns go at the end, since a spreadsheet may name a column by its place.
_ROW_COLUMNS = (
    *("round", "attack", "trials", "epsilon_lower", "epsilon_gaussian", "epsilon_ceiling", "auc"),
    *("accuracy", "epsilon_predicted", "tau_hit_rate"),
)
_LATER_ROW_COLUMNS = ("observer", "composed_steps")
_RATES = tuple(f"tpr_at_fpr_{rate}" for rate in REPORTED_FPRS)
_ROC_COLUMNS = tuple(name + end for name in ("auc", *_RATES) for end in ("", "_low", "_high"))
_AUDITED_COLUMNS = ("attack", "trials", "epsilon_lower", "epsilon_gaussian", *_ROC_COLUMNS)
_SUMMARY_COLUMNS = (
    *("verdict", "exceeded", "p_value", "epsilon_lower", "confidence", "epsilon_gaussian", "epsilon_ceiling"),
    *("claim_epsilon", "claim_delta", "claim_unit", "claim_neighbours", "claim_covers"),
    *("training_epsilon", "noise_multiplier", "accuracy", "loss"),
    *("best_round", "best_attack", "trials", "findings", "error"),
    *("refutes", "epsilon_aimed", "epsilon_canary", "training_epsilon_lower", "training_composed_steps"),
    *("claim_observer", "best_observer", "best_composed_steps"),
    *_ROC_COLUMNS,
    "perplexity",
)
_FORMULA_STARTS = ("=", "+", "-", "@")


def rounds_csv(result: Result) -> str:
    columns = list(dict.fromkeys([*_ROW_COLUMNS, *_RATES, *_LATER_ROW_COLUMNS, *_ROC_COLUMNS, "perplexity"]))
    return _csv(columns, (list(map(_figures(row).get, columns)) for row in result.rows))


def clients_csv(result: Result, table: ClientTable, names: Sequence[str]) -> str:
    """The most exposed first. The audited client's lines have the figures of each round's strongest attack."""
    rows = grouped((row for row in result.rows if row.attack != AIMED), lambda row: row.round)
    audited = {round_: _figures(strongest(found)) for round_, found in rows.items()}
    by_client = zip(*(column.tolist() for name, column in table._asdict().items() if name != "rounds"), strict=True)

    def lines() -> Iterator[list[Any]]:
        for client, size, skew, norms, predicted in sorted(by_client, key=lambda columns: -max(columns[-1])):
            own = audited if client == result.clients[0].position else {}
            # A client that is sampled, or whose round is drawn, is audited over the whole run.
            cells = [*zip(table.rounds.tolist(), norms, predicted, strict=True), *[(None, None, None)] * (None in own)]
            for round_, norm, epsilon in cells:
                figures = map(own.get(round_, {}).get, _AUDITED_COLUMNS)
                yield [names[client] if names else client, round_, size, norm, epsilon, *figures, client, skew]

    predicted = ("client", "round", "rows", "update_norm", "epsilon_predicted")
    return _csv([*predicted, *_AUDITED_COLUMNS, "position", "skew"], lines())


def frame_of(result: Result | SweepResult) -> Any:
    import pandas as pd

    text = rounds_csv(result) if isinstance(result, Result) else summary_csv(sweep_entries(result))
    return pd.read_csv(io.StringIO(text), keep_default_na=False, na_values=[""])


def summary_csv(entries: Sequence[Entry]) -> str:
    keys = list(entries[0].settings)
    return _csv(
        ["cell", *keys, *_SUMMARY_COLUMNS],
        ([entry.name, *map(entry.settings.get, keys), *map(entry.figures.get, _SUMMARY_COLUMNS)] for entry in entries),
    )


def _figures(row: Row) -> dict[str, Any]:
    return dict(row) | roc_columns(row)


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

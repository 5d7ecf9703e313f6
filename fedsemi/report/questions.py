"""The two questions that rows answer: what the worst client could leak, and what this canary leaks."""

from collections.abc import Iterable
from dataclasses import dataclass

from fedsemi.core.grouping import grouped
from fedsemi.report.numbers import floored, interval_text
from fedsemi.report.wording import OBSERVERS
from fedsemi.results.result import AIMED, Result, Row
from fedsemi.scenario.catalog import ATTACKS
from fedsemi.stats.roc import REPORTED_FPRS

_SEEN_IN = {"weights": "In the weights,", "losses": "In its loss alone,", "plug-ins": "To your own attacks,"}
# An interval that starts below this may clear 0.5 only because it is the best of many.
_CLEAR_AUC = 0.55


@dataclass(frozen=True)
class Question:
    title: str
    rows: list[Row]
    epsilon_lower: float
    """Of its strongest row, but no more than the headline, which is corrected for the choice."""

    @property
    def best(self) -> Row:
        return strongest(self.rows)

    @property
    def by_attack(self) -> dict[str, list[Row]]:
        return grouped(self.rows, lambda row: row.attack)

    @property
    def best_of_each(self) -> list[Row]:
        return [strongest(rows) for rows in self.by_attack.values()]


def strongest(rows: Iterable[Row]) -> Row:
    return max(rows, key=lambda row: (row.epsilon_lower, row.epsilon_gaussian or 0, row.auc or 0))


def roc_columns(row: Row) -> dict[str, float | None]:
    """Its AUC and TPRs, each followed by the ends of its interval, under their names in the tables."""
    figures = {"auc": (row.auc, row.auc_interval)}
    for rate in map(str, REPORTED_FPRS):
        figures[f"tpr_at_fpr_{rate}"] = (row.tpr_at_fpr or {}).get(rate), (row.tpr_intervals or {}).get(rate)
    return {
        name + end: value
        for name, (estimate, interval) in figures.items()
        for end, value in zip(("", "_low", "_high"), (estimate, *(interval or (None, None))), strict=True)
    }


def worst_case(result: Result) -> Question | None:
    rows = [row for row in result.rows if row.attack == AIMED]
    return _question(f"What the worst {result.claim.unit} could leak", rows, result)


def this_canary(result: Result) -> Question | None:
    return _question("What this canary leaks", [row for row in result.rows if row.attack != AIMED], result)


def unseen(result: Result) -> str | None:
    """What the claim lets an observer see, if no row saw as much."""
    claim = result.claim
    if claim.epsilon is None or any(row.observer == claim.observer for row in result.rows):
        return None
    return OBSERVERS[claim.observer]


def observer_sentence(result: Result) -> str | None:
    """Where the claim covers more than the global models."""
    claim, worst, canary = result.claim, worst_case(result), this_canary(result)
    if claim.epsilon is None or claim.observer == "models":
        return None
    covered = f"The claim covers someone who sees {OBSERVERS[claim.observer]}."
    if not worst or unseen(result):
        seen = OBSERVERS[(worst.best if worst else result.rows[0]).observer]
        return (
            f"{covered} This audit saw no more than {seen}, so a gap to the claim does not show that less noise "
            f'would do. The attack "{AIMED}" with audit.observer = "auto" sees all that the claim covers.'
        )
    covered += f" Seeing that, {AIMED} certifies ε ≥ {floored(worst.epsilon_lower)}."
    models = f'audit.observer = "models" shows what the worst {claim.unit} leaks through global models'
    own = result.scenario.audits_own_records
    if not canary:
        return covered if own else f"{covered} Setting {models}."
    rest = f"the attack's: {models}"
    if own:
        rest = f"what federation hides, and part is the attack's, with one round and {canary.best.trials:,} trials"
    return (
        f"{covered} Seeing global models alone, {canary.best.attack} certifies ε ≥ {floored(canary.epsilon_lower)} "
        f"for this canary. Part of that gap is {rest}."
    )


def secret_sentence(result: Result) -> str:
    """Whether a text canary shows, and in which round: in the weights, and in its loss alone."""
    canary, views = this_canary(result), {name: listed.view.observes for name, listed in ATTACKS.items()}
    by_view = grouped(canary.rows if canary else (), lambda row: views.get(row.attack, "plug-ins"))
    return " ".join(_shown(_SEEN_IN[view], rows) for view, rows in by_view.items())


def _shown(where: str, rows: list[Row]) -> str:
    """By the AUC, which few trials show far sooner than a bound on ε."""
    measured = [(row.auc_interval, row.auc or 0, row) for row in rows if row.auc_interval]
    if not measured:
        return ""
    (low, high), auc, row = max(measured, key=lambda found: found[1])
    when = "over the run" if row.round is None else f"in round {row.round}"
    figures = f"AUC {auc:.2f}, within {interval_text((low, high), 2)}, by {row.attack}"
    if low > 0.5:
        doubt = " That is the best of several rows, so a small excess over 0.5 may be chance." * (len(rows) > 1)
        alike = sorted({other.round or 0 for (_, top), _, other in measured if top >= low})
        shows = f"most {when}" if len({other.round for other in rows}) > 1 else when
        if len(alike) > 1:
            shows = f"about equally in rounds {', '.join(map(str, alike))}, as far as these trials tell"
        return f"{where} the sentence shows {shows} ({figures}).{doubt * (low < _CLEAR_AUC)}"
    return f"{where} these trials cannot tell whether it is there (at best {figures}, {when})."


def _question(title: str, rows: list[Row], result: Result) -> Question | None:
    return Question(title, rows, min(strongest(rows).epsilon_lower, result.epsilon_lower)) if rows else None

"""Results and plans on a terminal."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedsemi.core.visible import visible
from fedsemi.report import wording
from fedsemi.report.choice import picks
from fedsemi.report.comparison import Entry, caveats_of, configurations, sweep_entries
from fedsemi.report.lead import Lead, headline_sentence
from fedsemi.report.numbers import apart, digits_apart, duration, floored, interval_text, number, p_text, percent
from fedsemi.report.questions import observer_sentence, secret_sentence, strongest, this_canary, unseen, worst_case
from fedsemi.results.result import Plan, Result, Row, SweepPlan, SweepResult, Trace

if TYPE_CHECKING:
    from fedsemi.stats.bound import Bound

_COLOURS = {"refuted": "bold red", "inconclusive": "bold yellow", "not-refuted": "bold"}
_UNLIMITED_WIDTH = 1000
# Of a sweep's table, with what each needs said.
_CELL_HEADINGS = {
    "verdict": "",
    "claimed\nε": 'The claimed ε is for one round, unless it is marked "run".',
    "worst\nε ≥": "Worst: what the worst client or record could leak, by the aimed attack.",
    "aimed\nsees": "",
    "canary\nε ≥": "Canary: what this canary leaks, to someone who sees the global models.",
    "run's\nclaim": "",
    "run's\nε ≥": "",
    "test\nacc.": "",
    "test\nperpl.": "",
}


def print_result(result: Result | SweepResult) -> None:
    console, result = _console(), result.worded(show_data=True)
    title = (f"{wording.verdict_title(result.verdict)}. ", _COLOURS.get(result.verdict or "", "bold"))
    if isinstance(result, Result):
        lead = Lead(result)
        console.print(Text.assemble("\n", title, _one_line(lead.sentence)))
        _print_run(console, lead)
    else:
        console.print(Text.assemble("\n", title, wording.sweep_sentence(result)))
        _print_cells(console, result)
    console.print(f"\nReport: {_one_line(_nearby(result.folder / 'report.html'))}", soft_wrap=True)


def print_plan(plan: Plan | SweepPlan) -> None:
    console = _console()
    if isinstance(plan, SweepPlan):
        console.print(f"All {len(plan.cells)} cells are valid.")
        rows = [
            [
                label,
                number(cell.claim.epsilon),
                wording.scope(cell.claim),
                number(cell.training.epsilon),
                _value(cell.work.get("total_trials")),
            ]
            for label, cell in plan.cells.items()
        ]
        _print_table(console, ["cell", "claim.epsilon", "for", "training.epsilon", "trials"], rows)
        return
    console.print(f"The scenario is valid. {wording.claim_sentence(plan.claim)}\n")
    figures: dict[str, Any] = {
        "claim.epsilon": plan.claim.epsilon,
        "training.epsilon": plan.training.epsilon,
        "noise multiplier": plan.training.noise_multiplier,
    }
    grid = Table.grid(padding=(0, 2))
    for name, value in (figures | plan.facts | plan.work).items():
        if name.endswith("_bytes"):
            name, value = name.removesuffix("_bytes"), f"about {max(value / 2**30, 0.1):.1f} GiB"
        elif name.endswith("_seconds"):
            name, value = name.removesuffix("_seconds"), f"about {duration(value)}"
        grid.add_row(Text(name.replace("_", " ")), Text(_one_line(_value(value))))
    console.print(grid)
    for note in plan.notes:
        console.print(f"\n{visible(note)}")


def print_bound(bound: "Bound") -> None:
    console = _console()
    console.print(
        f"ε ≥ {floored(bound.epsilon)} at δ = {bound.delta:g} and {percent(bound.confidence)} confidence, "
        f"by {bound.estimator}, from {bound.absent:,} non-members and {bound.present:,} members."
    )
    figures = [floored(bound.epsilon_gaussian), floored(bound.epsilon_ceiling), number(bound.auc, 3)]
    rates = [number(rate, 4) for rate in bound.tpr_at_fpr.values()]
    _print_table(console, ["Gaussian\nreading", "ceiling", "AUC", *_rate_headings(bound.tpr_at_fpr)], [figures + rates])
    console.print(f"{wording.GAUSSIAN_CAVEAT} {wording.CEILING_MEANING} Each row must be an independent trial.")
    if bound.auc < 0.5 and bound.epsilon == 0:
        console.print("Members score lower on the whole. If low means member, as for a loss, negate the scores.")


def print_trace(trace: Trace) -> None:
    console = _console()
    seen = "stands out from" if trace.p_value <= 0.05 else "does not stand out from"
    console.print(
        f"Row {trace.target} {seen} {trace.reference_records:,} reference records ({p_text(trace.p_value)}). "
        f"If it was trained on, the likeliest round is {trace.likeliest_round}."
    )
    rows = [
        [str(step.round), number(step.semi), number(step.loss, 4), number(step.loss_diff, 4)] for step in trace.rounds
    ]
    _print_table(console, ["round", "SeMI (σ)", "loss", "fall in loss"], rows)
    for note in trace.notes:
        console.print(visible(note))


def _console() -> Console:
    """Users' text is never read as markup."""
    return Console(markup=False, highlight=False, emoji=False)


def _one_line(text: str) -> str:
    return visible(text).replace("\n", "\\n")


def _print_table(console: Console, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    console.print(_table(console, headings, rows), crop=False, width=None)


def _table(console: Console, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=0)
    for heading in headings:
        table.add_column(Text(visible(heading)), justify="right")
    for row in rows:
        table.add_row(*(Text(_one_line(text)) for text in row))
    # A figure that is cut to fit would be misread, so a wide table runs over.
    table.width = console.measure(table, options=console.options.update_width(_UNLIMITED_WIDTH)).maximum
    return table


def _print_run(console: Console, lead: Lead) -> None:
    result, training = lead.result, lead.result.training
    for detail in lead.details:
        console.print(visible(detail))
    for standing in lead.standings[1:]:
        console.print(f"\n{standing.sentence} {standing.remark}".rstrip())
    for finding in result.findings:
        console.print(Text.assemble((f"\nFinding ({finding.kind}): ", "bold yellow"), visible(finding.message)))
    for sentence in filter(None, (*lead.caveats, observer_sentence(result))):
        console.print(f"\n{visible(sentence)}")
    console.print()
    _print_questions(console, lead)
    console.print(wording.claim_sentence(result.claim, result.claim.covers in result.refutes))
    whole_run = {
        "ε by the accountant": training.epsilon if training.epsilon_lower is None else None,
        "test accuracy": training.accuracy,
        "with the canaries": training.accuracy_with_canaries,
        "test loss": training.loss if training.accuracy is None else None,
        "test perplexity": training.perplexity,
        "before training": training.initial_perplexity,
    }
    if figures := [f"{name} {number(value, 3)}" for name, value in whole_run.items() if value is not None]:
        console.print(f"The whole run: {', '.join(figures)}.")
    for note in lead.notes:
        console.print(visible(note), style="dim")
    if this_canary(result):
        console.print(f"{wording.GAUSSIAN_CAVEAT} {wording.CEILING_MEANING}", style="dim")


def _print_questions(console: Console, lead: Lead) -> None:
    result, best, headline = lead.result, strongest(lead.result.rows), headline_sentence(lead.result)

    def start(row: Row) -> list[str]:
        mark = "*" if headline and row is best else ""
        return [wording.round_label(row), mark + row.attack, floored(row.epsilon_lower, lead.digits)]

    if worst := worst_case(result):
        console.print(f"{worst.title}, seeing {wording.OBSERVERS[worst.best.observer]}:", style="bold")
        steps = any(row.composed_steps for row in worst.rows)
        rows = [[*start(row), f"{row.trials:,}", *[_value(row.composed_steps)] * steps] for row in worst.rows]
        _print_table(console, ["round", "attack", "ε ≥", "pairs", *["composed steps"] * steps], rows)
    if canary := this_canary(result):
        console.print(f"{canary.title}, seeing {wording.OBSERVERS[canary.best.observer]}:", style="bold")
        console.print(wording.canary_sentence(result.scenario, result.claim), style="dim")
        if result.scenario.canary.kind == "text":
            console.print(secret_sentence(result))
        if result.clients:
            console.print(_one_line(wording.clients_sentence(result)))
        language = result.training.perplexity is not None
        rates, hits = list(canary.best.tpr_at_fpr or ()), any(row.tau_hit_rate is not None for row in canary.rows)
        rows = [
            [
                *start(row),
                *map(floored, (row.epsilon_gaussian, row.epsilon_ceiling)),
                number(row.auc, 3),
                *(number((row.tpr_at_fpr or {}).get(rate), 4) for rate in rates),
                number(row.perplexity, 1) if language else number(row.accuracy, 3),
                *[number(row.tau_hit_rate, 3)] * hits,
            ]
            for row in canary.rows
        ]
        headings = ["round", "attack", "ε ≥", "Gaussian\nreading", "ceiling", "AUC", *_rate_headings(rates)]
        _print_table(console, [*headings, "test\nperpl." if language else "test\nacc.", *["names\nτ"] * hits], rows)
        if interval := interval_text(canary.best.auc_interval, 3):
            title = _one_line(wording.row_title(canary.best))
            console.print(f"The AUC of {title} is within {interval}, at {percent(result.confidence)} confidence.")
    if headline:
        console.print(f"* {_one_line(headline)}")


def _print_cells(console: Console, sweep: SweepResult) -> None:
    results = [cell.result for cell in sweep.cells if cell.result]
    figures = [_cell_figures(cell.result) if cell.result else {"verdict": "failed"} for cell in sweep.cells]
    headings = [name for name in _CELL_HEADINGS if any(each.get(name, "–") != "–" for each in figures)]
    keys = [key.replace(".", ".\n").replace("_", "_\n") for key in sweep.cells[0].settings]
    settings = [[str(cell.settings[key]) for key in sweep.cells[0].settings] for cell in sweep.cells]
    rows = [[each.get(name, "–") for name in headings] for each in figures]
    joined = _table(console, [*keys, *headings], map(list.__add__, settings, rows))
    if (joined.width or 0) <= console.width:
        console.print(joined)
    else:
        for names, part in ((keys, settings), (headings, rows)):
            _print_table(console, ["#", *names], ([str(place), *row] for place, row in enumerate(part, 1)))
    for cell in sweep.failed:
        console.print(visible(f"{cell.name} failed: {cell.error}"))
    for name, meaning in _CELL_HEADINGS.items():
        if meaning and name in headings:
            console.print(meaning, style="dim")
    if any(result.refutes for result in results):
        console.print(f"✗ marks a refuted claim. {wording.REFUTED_BY}")
    for hidden in dict.fromkeys(filter(None, map(unseen, results))):
        console.print(f"Some claims cover someone who sees {hidden}. Their audits saw less, so expect a gap.")
    for caveat in ("Each cell's verdict and bounds hold by themselves.", *caveats_of(results)):
        console.print(caveat, style="dim")
    for budget, chosen in picks(configurations(sweep_entries(sweep))).items():
        console.print(f"\n{_one_line(budget)}:", style="bold")
        for pick in chosen:
            console.print(_one_line(pick.sentence))


def _cell_figures(result: Result) -> dict[str, str]:
    figures, training = Entry("", {}, result, None, None).figures, result.training
    digits = digits_apart(result.epsilon_lower, result.claim.epsilon)
    whole = result.claim.covers == "run"
    run_lower, run_claim = ("–", "–") if whole else apart(training.epsilon_lower, training.epsilon)
    texts = (
        f"refuted: {'+'.join(wording.refuted_by(result))}" if result.refutes else result.verdict,
        "✗" * (result.claim.covers in result.refutes) + number(result.claim.epsilon, digits) + " run" * whole,
        floored(figures["epsilon_aimed"], digits),
        figures["aimed_observer"] or "–",
        floored(figures["epsilon_canary"], digits),
        "✗" * ("run" in result.refutes and not whole) + run_claim,
        run_lower,
        number(training.accuracy, 3),
        number(training.perplexity, 1),
    )
    return dict(zip(_CELL_HEADINGS, texts, strict=True))


def _rate_headings(rates: Iterable[str]) -> list[str]:
    return [f"TPR at\n{percent(float(rate))} FPR" for rate in rates]


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_value(item)}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_value, value))
    if type(value) is int:
        return f"{value:,}"
    return number(value, 3) if value is None or isinstance(value, float) else str(value)


def _nearby(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)

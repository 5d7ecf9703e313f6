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
from fedsemi.report.wording import number
from fedsemi.results.result import Plan, Result, SweepPlan, SweepResult, Trace

if TYPE_CHECKING:
    from fedsemi.stats.bound import Bound

_COLOURS = {"refuted": "bold red", "not-refuted": "bold"}
_UNLIMITED_WIDTH = 1000


def print_result(result: Result | SweepResult) -> None:
    console, result = _console(), result.worded(show_data=True)
    sentence = wording.verdict_sentence(result) if isinstance(result, Result) else wording.sweep_sentence(result)
    title = (f"{wording.verdict_title(result.verdict)}. ", _COLOURS.get(result.verdict or "", "bold"))
    console.print(Text.assemble("\n", title, sentence))
    if isinstance(result, Result):
        _print_run(console, result)
    else:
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
            name, value = name.removesuffix("_bytes"), f"about {value / 2**30:.1f} GiB"
        grid.add_row(Text(name.replace("_", " ")), Text(_one_line(_value(value))))
    console.print(grid)
    for note in plan.notes:
        console.print(f"\n{visible(note)}")


def print_bound(bound: "Bound") -> None:
    console = _console()
    console.print(
        f"ε ≥ {number(bound.epsilon)} at δ = {bound.delta:g} and {wording.percent(bound.confidence)} confidence, "
        f"by {bound.estimator}, from {bound.absent:,} non-members and {bound.present:,} members."
    )
    figures = [number(bound.epsilon_gaussian), number(bound.epsilon_ceiling), number(bound.auc, 3)]
    rates = [number(rate, 4) for rate in bound.tpr_at_fpr.values()]
    _print_table(console, ["Gaussian\nreading", "ceiling", "AUC", *_rate_headings(bound.tpr_at_fpr)], [figures + rates])
    console.print(f"{wording.GAUSSIAN_CAVEAT} {wording.CEILING_MEANING} Each row must be an independent trial.")
    if bound.auc < 0.5 and bound.epsilon == 0:
        console.print("Members score lower on the whole. If low means member, as for a loss, negate the scores.")


def print_trace(trace: Trace) -> None:
    console = _console()
    seen = "stands out from" if trace.p_value <= 0.05 else "does not stand out from"
    console.print(
        f"Row {trace.target} {seen} {trace.reference_records:,} reference records ({wording.p_text(trace.p_value)}). "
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
    table = Table(box=box.SIMPLE_HEAD, padding=0)
    for heading in headings:
        table.add_column(Text(visible(heading)), justify="right")
    for row in rows:
        table.add_row(*(Text(_one_line(text)) for text in row))
    # A figure that is cut to fit would be misread, so a wide table runs over.
    table.width = console.measure(table, options=console.options.update_width(_UNLIMITED_WIDTH)).maximum
    console.print(table, crop=False, width=None)


def _print_run(console: Console, result: Result) -> None:
    training, hits = result.training, any(row.tau_hit_rate is not None for row in result.rows)
    headings = ["round", "attack", "claimed\nε", "audited\nε ≥", "Gaussian\nreading", "ceiling", "AUC"]
    rates = list(result.rows[0].tpr_at_fpr or ())
    rows = [
        [
            wording.round_label(row),
            row.attack,
            *map(number, (result.claim.epsilon, row.epsilon_lower, row.epsilon_gaussian, row.epsilon_ceiling)),
            number(row.auc, 3),
            *(number((row.tpr_at_fpr or {}).get(rate), 4) for rate in rates),
            number(row.accuracy, 3),
            *[number(row.tau_hit_rate, 3)] * hits,
        ]
        for row in result.rows
    ]
    _print_table(console, [*headings, *_rate_headings(rates), "model\naccuracy", *["names\nτ"] * hits], rows)
    for finding in result.findings:
        console.print(Text.assemble((f"Finding ({finding.kind}): ", "bold yellow"), visible(finding.message), "\n"))
    console.print(wording.claim_sentence(result.claim))
    whole_run = {
        "ε by the accountant": training.epsilon,
        "test accuracy": training.accuracy,
        "with the canaries": training.accuracy_with_canaries,
        "test loss": training.loss if training.accuracy is None else None,
    }
    if figures := [f"{name} {number(value, 3)}" for name, value in whole_run.items() if value is not None]:
        console.print(f"The whole run: {', '.join(figures)}.")
    if observer := wording.stronger_observer(result, result.scenario):
        console.print(f"The claim also covers {observer}. This audit sees global models alone, so expect a gap.")
    for note in (*result.notes, f"{wording.GAUSSIAN_CAVEAT} {wording.CEILING_MEANING}"):
        console.print(visible(note), style="dim")


def _print_cells(console: Console, sweep: SweepResult) -> None:
    keys = list(sweep.cells[0].settings)
    rows = []
    for cell in sweep.cells:
        figures = ["failed", *["–"] * 6]
        if result := cell.result:
            epsilons = (result.claim.epsilon, result.epsilon_lower, result.epsilon_gaussian, result.training.epsilon)
            figures = [
                result.verdict,
                result.claim.covers,
                *map(number, epsilons),
                number(result.training.accuracy, 3),
            ]
        rows.append([*(str(cell.settings[key]) for key in keys), *figures])
    headings = [
        "verdict",
        "covers",
        "claimed\nε",
        "audited\nε ≥",
        "Gaussian\nreading",
        "whole\nrun's ε",
        "model\naccuracy",
    ]
    _print_table(console, [*(key.replace(".", ".\n") for key in keys), *headings], rows)
    for cell in sweep.failed:
        console.print(visible(f"{cell.name} failed: {cell.error}"))
    console.print(f"Each cell's verdict and bounds hold by themselves. {wording.GAUSSIAN_CAVEAT}", style="dim")


def _rate_headings(rates: Iterable[str]) -> list[str]:
    return [f"TPR at\n{wording.percent(float(rate))} FPR" for rate in rates]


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

"""Runs side by side: what tells them apart, their spread over seeds, and which of them may share an axis."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from fedsemi.core.grouping import grouped
from fedsemi.report import wording
from fedsemi.report.numbers import digits_apart
from fedsemi.report.questions import roc_columns, strongest, this_canary, unseen, worst_case
from fedsemi.results.result import Claim, Result, SweepResult
from fedsemi.scenario.schema import Scenario

# Noise that is sized for one target ε misses it by a little, and differently for each mechanism.
_SAME_EPSILON = 1.002


@dataclass(frozen=True)
class Entry:
    """A cell of a sweep, or a run among others. One that failed has an error and no result."""

    name: str
    settings: dict[str, Any]
    result: Result | None
    error: str | None
    scenario: Scenario | None

    @cached_property
    def figures(self) -> dict[str, Any]:
        """Those in `summary.csv` go by their columns there."""
        if not (result := self.result):
            return {"verdict": "failed", "error": self.error}
        best, worst, canary = strongest(result.rows), worst_case(result), this_canary(result)
        return {
            "verdict": result.verdict,
            "exceeded": result.exceeded,
            "refutes": " ".join(result.refutes),
            "epsilon_aimed": worst and worst.epsilon_lower,
            "epsilon_canary": canary and canary.epsilon_lower,
            "p_value": result.p_value,
            "epsilon_lower": result.epsilon_lower,
            "confidence": result.confidence,
            "epsilon_gaussian": result.epsilon_gaussian,
            "epsilon_ceiling": best.epsilon_ceiling,
            **{f"claim_{name}": value for name, value in result.claim},
            "training_epsilon": result.training.epsilon,
            "training_epsilon_lower": result.training.epsilon_lower,
            "training_composed_steps": result.training.composed_steps,
            "noise_multiplier": result.training.noise_multiplier,
            "accuracy": result.training.accuracy,
            "loss": result.training.loss,
            "perplexity": result.training.perplexity,
            "best_round": best.round,
            "best_attack": best.attack,
            "best_observer": best.observer,
            "best_composed_steps": best.composed_steps,
            "trials": best.trials,
            "canary_ceiling": canary and canary.best.epsilon_ceiling,
            "aimed_observer": worst and worst.best.observer,
            **(roc_columns(canary.best) if canary else {}),
            "findings": " ".join(dict.fromkeys(finding.kind for finding in result.findings)),
        }


class Spread(NamedTuple):
    mean: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Configuration:
    """Finished runs that differ in their seed alone."""

    number: int
    settings: dict[str, Any]
    entries: list[Entry]
    claim: Claim
    unseen: str | None
    """What the claim lets an observer see, if the audit saw less."""

    def spread(self, figure: str) -> Spread | None:
        values = [entry.figures[figure] for entry in self.entries if entry.figures[figure] is not None]
        return Spread(fmean(values), min(values), max(values)) if values else None

    def refutes(self, covers: str) -> bool:
        return any(covers in entry.result.refutes for entry in self.entries if entry.result)

    def digits(self, lower: str, claimed: str) -> int:
        low, high = self.spread(lower), self.spread(claimed)
        return digits_apart(low.mean if low else None, high.mean if high else None)

    @property
    def utility(self) -> str | None:
        return next((figure for figure in ("accuracy", "perplexity", "loss") if self.spread(figure)), None)

    @property
    def refuted(self) -> int:
        return sum(entry.figures["verdict"] == "refuted" for entry in self.entries)

    @property
    def refuted_by(self) -> list[str]:
        return sorted({test for entry in self.entries if entry.result for test in wording.refuted_by(entry.result)})


class Point(NamedTuple):
    configuration: Configuration
    x: Spread
    y: Spread


def sweep_entries(sweep: SweepResult) -> list[Entry]:
    return [
        Entry(
            cell.name, cell.settings, cell.result, cell.error, cell.result.scenario_to_pass_on if cell.result else None
        )
        for cell in sweep.to_pass_on().cells
    ]


def compared_entries(sources: Sequence[Result | SweepResult]) -> list[Entry]:
    """Every run and cell once, labelled by the settings in which they differ."""
    found: dict[Path, Entry] = {}
    for source in sources:
        if isinstance(source, Result):
            found[source.folder] = Entry("", {}, source.to_pass_on(), None, source.scenario_to_pass_on)
        else:
            found |= {source.folder / entry.name: entry for entry in sweep_entries(source)}
    short = len({path.name for path in found}) == len(found)
    full = [entry.scenario.settings() for entry in found.values() if entry.scenario]
    swept = {key for entry in found.values() if not entry.scenario for key in entry.settings}
    keys = [
        key
        for key in dict.fromkeys([*(key for settings in full for key in settings), *sorted(swept)])
        if key in swept or any(settings.get(key) != full[0].get(key) for settings in full)
    ]
    entries = []
    for path, entry in found.items():
        settings = entry.scenario.settings() if entry.scenario else entry.settings
        name = path.name if short else str(path)
        entries.append(replace(entry, name=name, settings={key: settings.get(key) for key in keys}))
    # Equal settings can name other data or code, so such runs are not pooled as if they were seeds.
    twins = Counter(repr(entry.settings) for entry in entries)
    if max(twins.values()) == 1:
        return entries
    return [
        replace(entry, settings=entry.settings | {"folder": entry.name if twins[repr(entry.settings)] > 1 else None})
        for entry in entries
    ]


def configurations(entries: Sequence[Entry]) -> list[Configuration]:
    def unseeded(entry: Entry) -> dict[str, Any]:
        return {key: value for key, value in entry.settings.items() if key != "seed"}

    groups = grouped((entry for entry in entries if entry.result), lambda entry: repr(unseeded(entry)))
    found = []
    for number, group in enumerate(groups.values(), 1):
        result = group[0].result
        assert result
        found.append(Configuration(number, unseeded(group[0]), group, result.claim, unseen(result)))
    return found


def points_of(group: Iterable[Configuration], x: str, y: str) -> list[Point]:
    spreads = ((each, each.spread(x), each.spread(y)) for each in group)
    return [Point(each, across, up) for each, across, up in spreads if across and up]


def epsilon_levels(epsilons: Iterable[float]) -> dict[float, float]:
    """For each, the lowest that counts as equal to it."""
    levels, level = {}, -math.inf
    for epsilon in sorted(epsilons):
        levels[epsilon] = level = level if epsilon <= level * _SAME_EPSILON else epsilon
    return levels


def pareto_front(points: Sequence[Point], utility: str) -> list[Point]:
    """By rising ε, the points that no other beats on one count and at least equals on the other."""
    sign = -1 if utility == "accuracy" else 1
    levels = epsilon_levels(point.x.mean for point in points)

    def costs(point: Point) -> tuple[float, float]:
        return levels[point.x.mean], sign * point.y.mean

    front: list[Point] = []
    for point in sorted(points, key=costs):
        if not front or costs(point)[1] < costs(front[-1])[1] or costs(point) == costs(front[-1]):
            front.append(point)
    return front


def caveats_of(results: Iterable[Result | None]) -> list[str]:
    return sorted({text for result in results if result for text in wording.caveats(result.rows, result.training)})


def cautions(entries: Sequence[Entry]) -> Iterator[str]:
    """Differences between the runs that make their figures mean different things."""
    scenarios = [entry.scenario for entry in entries if entry.scenario]
    meanings: dict[str, Callable[[Scenario], object]] = {
        "δ, so their ε are not on one scale": lambda scenario: scenario.privacy.delta,
        "their neighbouring relation, so their ε are not on one scale": lambda scenario: scenario.privacy.neighbours,
        "their data, so their models solve different tasks": lambda scenario: scenario.data.source,
        "their canary, attacks, trials or statistics, which move the audited ε even where the leakage is the same": (
            lambda scenario: (scenario.canary.kind, scenario.audit.model_dump_json(warnings=False))
        ),
    }
    for meaning, value in meanings.items():
        if len(set(map(value, scenarios))) > 1:
            yield f"These runs differ in {meaning}."

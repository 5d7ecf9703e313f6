"""Which configuration to pick: the most useful at each whole-run ε.

A bound is no ground for the choice, since a weak attack would look like good privacy. It only rules a claim out.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fedsemi.core.grouping import grouped
from fedsemi.report import wording
from fedsemi.report.comparison import Configuration, Entry, Spread, epsilon_levels
from fedsemi.report.numbers import number, share_text
from fedsemi.scenario.catalog import MECHANISMS
from fedsemi.scenario.schema import Scenario


def _noised_by_clients(scenario: Scenario) -> bool:
    """No plug-in's code is run for a report, so it counts as trusting the server."""
    kind = MECHANISMS.get(scenario.privacy.mechanism)
    return kind is not None and not kind.trusts_server


# An equal ε is not an equal promise: each of these asks for less trust than the one before.
_DEMANDS: dict[str, Callable[[Scenario], bool]] = {
    "": lambda scenario: True,
    "If cohorts are not secret": lambda scenario: (
        scenario.training.sampling != "poisson" or _noised_by_clients(scenario)
    ),
    "If the server is not trusted with the noise": _noised_by_clients,
}


@dataclass(frozen=True)
class Pick:
    condition: str
    best: Configuration
    level_with: list[Configuration]
    """Those whose seeds reach into the range of its own."""
    keys: list[str]
    """The settings in which the rivals differ."""

    @property
    def sentence(self) -> str:
        best, utility, lower = self.best, _utility(self.best), self.best.spread("training_epsilon_lower")
        settings = ", ".join(
            f"{key} = {wording.setting_text(best.settings[key])}" for key in self.keys if best.settings[key] is not None
        )
        opening = f"{self.condition}, pick" if self.condition else "Pick"
        share = f"{share_text(lower.mean, _epsilon(best))} of its ε is" if lower and _epsilon(best) else "its ε is not"
        text = f"{opening} configuration {best.number}" + f" ({settings})" * bool(settings)
        text += f": test {best.utility} {number(utility.mean, 3)}; {share} certified."
        if self.level_with:
            text += f" Its seeds overlap with those of {', '.join(str(each.number) for each in self.level_with)}."
        return text + " That rests on one seed." * (len(best.entries) == 1)


def picks(configurations: Sequence[Configuration]) -> dict[str, list[Pick]]:
    """By a title for each budget that several configurations share."""
    claiming = [each for each in configurations if each.utility and each.spread("training_epsilon")]
    levels, found = epsilon_levels(map(_epsilon, claiming)), {}

    def title(each: Configuration) -> str:
        claim = each.claim
        return (
            f"At a whole-run ε of {levels[_epsilon(each)]:.3g} (δ = {claim.delta:g}, {claim.unit} level, "
            f"{claim.neighbours})"
        )

    def task(each: Configuration) -> tuple[str, str | None]:
        return _scenario(each).data.source, each.utility

    tasks = grouped(sorted(claiming, key=_epsilon), task)
    for (source, _), alike in tasks.items():
        for budget, rivals in grouped(alike, title).items():
            if len(rivals) > 1 and (chosen := list(_among(sorted(rivals, key=lambda each: each.number)))):
                found[budget + f", on {source}" * (len(tasks) > 1)] = chosen
    return found


def setting_sentence(entries: Sequence[Entry]) -> str:
    """What was compared: the data, the model and the budgets."""
    scenarios = [entry.scenario for entry in entries if entry.scenario and entry.scenario.audit.game != "mean"]
    built_in = [scenario for scenario in scenarios if not scenario.flower.app]
    targets = (scenario.privacy.target_epsilon for scenario in scenarios)
    facts: dict[str, Sequence[object]] = {
        "Data": [scenario.data.source for scenario in built_in],
        "Model": [scenario.model.kind for scenario in built_in],
        "Clients": [scenario.data.clients for scenario in scenarios],
        "Rounds": [scenario.training.rounds for scenario in scenarios],
        "Target ε for the whole run": [f"{target:g}" for target in targets if target is not None],
    }
    return " ".join(
        f"{name}: {', '.join(map(str, dict.fromkeys(values)))}." for name, values in facts.items() if values
    )


def _among(rivals: list[Configuration]) -> Iterator[Pick]:
    keys = [key for key in rivals[0].settings if any(each.settings[key] != rivals[0].settings[key] for each in rivals)]
    sound = [each for each in rivals if all(entry.figures["verdict"] == "not-refuted" for entry in each.entries)]
    sign, last = -1 if rivals[0].utility == "accuracy" else 1, None
    for condition, allows in _DEMANDS.items():
        ranked = sorted(
            (each for each in sound if allows(_scenario(each))), key=lambda each: sign * _utility(each).mean
        )
        if ranked and ranked[0] is not last:
            last, own = ranked[0], _utility(ranked[0])
            level = [each for each in ranked[1:] if _utility(each).high >= own.low and _utility(each).low <= own.high]
            yield Pick(condition, last, level, keys)


def _scenario(configuration: Configuration) -> Scenario:
    scenario = configuration.entries[0].scenario
    assert scenario
    return scenario


def _epsilon(configuration: Configuration) -> float:
    spread = configuration.spread("training_epsilon")
    assert spread
    return spread.mean


def _utility(configuration: Configuration) -> Spread:
    spread = configuration.spread(configuration.utility or "")
    assert spread
    return spread

"""When the canary is inserted. Each insertion gives one row of results for each attack."""

from dataclasses import dataclass
from typing import Literal

from fedsemi.scenario.schema import Scenario


@dataclass(frozen=True)
class Insertion:
    rounds: tuple[int, ...]
    """The rounds that the canary can be in."""
    kind: Literal["fixed", "uniform", "sampled"] = "fixed"

    @property
    def round(self) -> int | None:
        """None for a row on the whole run."""
        return self.rounds[0] if self.kind == "fixed" else None

    def spaced(self, most: int = 3) -> list[int]:
        """A few rounds that stand for all, where one canary must serve them all."""
        return sorted({self.rounds[(2 * part + 1) * len(self.rounds) // (2 * most)] for part in range(most)})


def planned_insertions(scenario: Scenario) -> list[Insertion]:
    """Under "auto", every round: the game then keeps one."""
    stated, every = scenario.audit.rounds, tuple(range(1, scenario.training.rounds + 1))
    rounds = tuple(stated) if isinstance(stated, list) else every
    if scenario.sampled:
        return [Insertion(every, "sampled")]
    if stated == "uniform" or scenario.audit.game == "one-run":
        return [Insertion(rounds, "uniform")]
    return [Insertion((round_,)) for round_ in rounds]


def released_rounds(scenario: Scenario, first: int, last: int) -> list[int]:
    """From the last release before round `first` to the first one that covers round `last`."""
    every, end = scenario.audit.release_every, scenario.training.rounds
    return [min(round_, end) for round_ in range((first - 1) // every * every, min(last, end) + every, every)]

"""The turns in which a client's train function sends nothing, as it does once a budget of its own is spent."""

from collections import defaultdict

from fedsemi.apps.protocol import Idleness


class Turns:
    """A client that never sends an update has no budget to spend: its data may give none."""

    def __init__(self) -> None:
        self._idle: defaultdict[int, set[int]] = defaultdict(set)
        self._active: defaultdict[int, set[int]] = defaultdict(set)

    def note(self, partition: int, round_: int, idle: bool) -> None:
        (self._idle if idle else self._active)[partition].add(round_)

    def most(self) -> int:
        """That any client has had."""
        return max((len(rounds | self._idle[one]) for one, rounds in self._active.items()), default=0)

    def idleness(self, budget: int | None) -> Idleness:
        """`budget` is what further calls have shown."""
        idle = {one: rest for one, rounds in self._active.items() if (rest := self._idle[one] - rounds)}
        budgets = [sum(round_ < min(rounds) for round_ in self._active[one]) for one, rounds in idle.items()]
        least = min([*budgets, *([] if budget is None else [budget])], default=None)
        most_active = max(1, budget or 0, *map(len, self._active.values()))
        return Idleness(idle, None if least is None else max(least, 1), most_active)

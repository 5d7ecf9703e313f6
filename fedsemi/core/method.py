"""The `Method` interface: it spends replays, and gives evidence."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from fedsemi.core.claims import Curve, Sees
from fedsemi.core.records import Finding
from fedsemi.core.subject import TrainingRun
from fedsemi.core.workspace import Arrays, Workspace


class Statistics(Protocol):
    """What one row's replays prove. `level` is the chance of error that a bound may spend."""

    @property
    def trials(self) -> int: ...

    def epsilon(self, delta: float, level: float) -> float: ...

    def gaussian_epsilon(self, delta: float, level: float) -> float | None: ...

    def ceiling(self, delta: float, level: float) -> float | None: ...

    def p_value(self, curve: Curve) -> float: ...

    def noiseless(self) -> "Statistics":
        """What as many replays would show of a system with no noise."""


@dataclass(frozen=True)
class Evidence:
    """One attack on one insertion."""

    attack: str
    round: int | None
    statistics: Statistics
    stored: Arrays
    """What the run folder keeps of it."""
    observer: Sees = "models"
    looks: int = 1
    """The counts, fixed in advance, at which it could have been read."""
    cut_short: bool = False
    """Whether it stopped before its last count."""
    figures: dict[str, Any] = field(default_factory=dict)
    """Further fields of its row."""
    training: dict[str, Any] = field(default_factory=dict)
    """Fields of the result's `training`."""
    result: dict[str, Any] = field(default_factory=dict)
    """Fields of the result itself."""
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    plotted: Callable[[float], Arrays] | None = None
    """More to keep, which depends on the level of its bound."""
    bounds_run: bool = False
    """Whether it is the certified bound for the whole run. Beside a claim on one round, that is no row."""


# Whether the audit may stop, given this evidence and all before it.
MayStop = Callable[[Sequence[Evidence]], bool]


class Method(Protocol):
    @property
    def rows(self) -> int:
        """All that it plans, whether or not the audit stops early."""

    @property
    def tests_run(self) -> bool:
        """Whether it tests the whole run's ε too, beside a claim on one round."""

    @property
    def work(self) -> dict[str, Any]:
        """What `check` shows of it."""

    def evidence(self, run: TrainingRun, workspace: Workspace, may_stop: MayStop) -> Iterator[list[Evidence]]:
        """Insertion by insertion."""

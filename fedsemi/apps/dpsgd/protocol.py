"""What is learnt in an app's processes about its training with Opacus."""

from dataclasses import dataclass, field
from typing import Any, Literal

from fedsemi.diagnosis.replayed import Vector

# In place of a partition, for what is worked out on the server or on import.
NO_CLIENT = -1
# An optimiser's at one step, by name, but for those that Opacus's adaptive clipping works out with noise.
Settings = frozenset[tuple[str, float]]


@dataclass(frozen=True)
class Reported:
    """An ε that the app got from an accountant, or calibrated its noise for."""

    epsilon: float
    delta: float
    steps: int
    """That it is for."""
    is_target: bool
    round: int = 0


@dataclass
class Training:
    """One client's, in the real run."""

    rounds: list[int] = field(default_factory=list)
    """Of each step."""
    settings: list[float] = field(default_factory=list)
    """The noise multiplier that each step is set to. It is compared, and never trusted."""
    rate: float = 0.0
    """The largest share of its records that a batch is meant to hold."""
    leak: dict[int, float] = field(default_factory=dict)
    """By round, a rough measure that adds up over steps. It only chooses the client to audit."""


@dataclass
class Watched:
    """The real run."""

    clients: dict[int, Training] = field(default_factory=dict)
    reported: dict[int, list[Reported]] = field(default_factory=dict)
    """By partition, in order."""
    unprotected: dict[str, int] = field(default_factory=dict)
    """Arrays of a reply that changed, though not by Opacus's steps alone, each with the first round that they did."""
    answers: dict[str, Any] = field(default_factory=dict)
    """Of Opacus's accountants, by question, which take longer than a replay."""


@dataclass(frozen=True)
class FirstTraining:
    """The first call of a train function."""

    steps: int
    values: int
    """That it trains."""
    cohort: int


@dataclass(frozen=True, eq=False)
class Fit:
    """How the canary enters the steps of one kind of optimiser."""

    sizes: list[int]
    """Of the tensors that a direction spans."""
    values: int
    """That a step noises."""
    length: float
    clipped: bool
    """If not, `length` is that of the longest real gradient seen."""
    rows: int
    """Of a replay's batch: 1, unless the batch's size matters."""
    own_code: bool
    """Whether a step runs any, whose traces only a fork is sure to undo."""
    backward: bool = False
    """Whether a replay takes backward passes, as under ghost clipping."""
    leaves_traces: bool = False
    """Whether it does, so that each replay needs a fork of its own."""
    probe: int = 0
    """The stream on which steps are probed: one on which the first is not skipped."""
    weights: Vector | None = None
    """Of a release's coordinates, where clipping lets more through in some tensors than in others."""


@dataclass(frozen=True)
class Draws:
    """How a sampler draws the record that it favours most, or any record where it favours none."""

    independent: Literal["batches", "epochs", "nothing"]
    """What is drawn afresh."""
    hits: list[int]
    """For `batches`, those that hold the record. Otherwise, by place, the epochs that have held it by then."""
    draws: int
    exact: bool
    """Whether every epoch is the same, so that the hits are no sample."""
    copies: int
    """Of the record, that a batch needs to count."""
    places: int
    """The batches of an epoch, less a last one that is always smaller."""
    favoured: int | None
    rate: float
    """The mean number of its copies in a batch."""
    fault: Literal["favours", "repeats", "fixed-size", "scheduled"] | None
    """How it departs from Poisson sampling."""


@dataclass(frozen=True, eq=False)
class Records:
    """A data set, known by its contents."""

    key: str
    """The same in any order."""
    digests: frozenset[bytes]
    size: int


@dataclass(frozen=True, eq=False)
class Source:
    """Where the batch of a step came from."""

    records: Records
    draws: Draws
    epoch: int
    places: tuple[int, ...]
    first: tuple[int, ...]
    """The indices of its first records."""
    declared: bool
    """Whether the data set is one that `make_private` was given."""


@dataclass(frozen=True, eq=False)
class Probed:
    """Two replays of a step with one seed: with the canary, and without."""

    shifts: Vector
    """In standard deviations of the noise: over all tensors, and then in each."""
    sensitivity: float
    """The length of the canary after clipping."""
    noise: bytes | None = None
    """Tells apart the draws that steps themselves go on to make."""


@dataclass(frozen=True, eq=False)
class ScannedStep:
    round: int
    fit: Fit
    probed: Probed | None
    source: Source | None
    setting: float
    clip_setting: float
    accounted_rate: float | None
    """The rate of sampling that its accountant is told."""
    sized_by: tuple[int, int | None, bool] | None
    """Where `make_private` derived settings from the data's size: that size, the batch size from which it derived the
    steps of an epoch, and whether the sum's divisor is derived too."""
    settings: Settings = frozenset()


@dataclass(frozen=True)
class Opening:
    """A client's first step in a fresh start."""

    noise: bytes | None
    records: Records | None
    batch: tuple[int, ...] = ()


@dataclass(frozen=True)
class RealRecord:
    """The canary of trials. All other records' gradients are null."""

    index: int
    presence: Literal["absent", "sampled", "always"]
    cut: bool
    """Whether batches may be cut down to it."""

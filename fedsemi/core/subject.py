"""The `Subject` interface: the system under audit. It states its claim, trains once, and replays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from fedsemi.core.auditor import Auditor, Contribution
from fedsemi.core.claims import Curve, Sees
from fedsemi.core.insertion import Insertion
from fedsemi.core.notes import Note
from fedsemi.core.records import Claim, Finding, TrainingSummary
from fedsemi.core.releases import Releases
from fedsemi.core.rng import Rng
from fedsemi.core.shards import Shards
from fedsemi.core.workspace import Workspace

# A test loss that has grown by this factor is no longer that of a model that learns.
DIVERGED_FACTOR = 20
# Heavy noise alone makes the loss large, so under noise it may grow by this factor.
NOISY_DIVERGED_FACTOR = 1e4
# So that a model that starts out near a loss of 0 may still get worse.
_LEAST_FIRST_LOSS = 0.1


@dataclass(frozen=True)
class Description:
    """What is known of a subject before it trains."""

    claim: Claim
    curve: Curve | None = None
    """What the claim allows any test. None where nothing is claimed."""
    training: TrainingSummary = field(default_factory=TrainingSummary)
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Hashes of the data and code, under names fit for a message."""
    facts: dict[str, Any] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    changed_since: Callable[[Path], list[str]] = lambda folder: []
    """Of what the subject read for the run in a folder, all that is now different."""


@dataclass(frozen=True)
class Assessment:
    """What probes found in a user's code."""

    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    doubt: str | None = None
    """Why the audit could have missed even a gross violation."""


@dataclass(frozen=True)
class Quality:
    loss: float
    accuracy: float | None
    """None for a continuous label."""
    perplexity: float | None = None
    """Of a language model."""

    def has_diverged_from(self, first: "Quality", factor: float = DIVERGED_FACTOR) -> bool:
        return self.loss > factor * max(first.loss, _LEAST_FIRST_LOSS)


class Replay(Protocol):
    """Rounds that run again and again from one state. It is pickled for Ray's actors."""

    def batch_size(self, device_type: str) -> int:
        """The trials that run at once: a power of two that depends on the scenario alone."""

    def run(self, present: bool, trials: int, rng: Rng) -> tuple[Releases, Tensor | None]:
        """The released models, as a function of `rng`.

        With them, each trial's position among the insertion's rounds, unless the auditing client is sampled.
        """


class Step(Protocol):
    """One release that the canary may enter, for pairs of replays. It is pickled for Ray's actors."""

    @property
    def sizes(self) -> Sequence[int]:
        """Of the tensors that a direction spans."""

    @property
    def seconds(self) -> float:
        """What one replay costs, estimated from the scenario alone: a timing would change the results."""

    def batch_size(self, device_type: str) -> int: ...

    def views(self, directions: Tensor | None, pairs: int, rng: Rng) -> Tensor:
        """What the observer makes of each replay, centred, as pairs × dimensions.

        The canary is each unit direction at a length that clipping cuts, or absent for None. Equally named
        streams give the same noise. Nothing but the replay itself may see the directions.
        """


@dataclass(frozen=True)
class Rate:
    """How often something was seen to happen in independent draws."""

    hits: int
    draws: int


@dataclass(frozen=True)
class Participation:
    """How the auditing client takes part in a run, as measured on the subject's own samplers."""

    rounds: list[int]
    """Those that it can be in."""
    rate: Rate | None = None
    """At which it is drawn, afresh in each of them. None if it is in all for certain."""
    seen: bool = False
    """Whether the observer sees who takes part."""
    steps: int = 1
    """The releases that the observer sees of one participation."""
    step_rate: Rate | None = None
    """At which the canary is drawn for each of those, unseen. None if it is in all for certain."""

    @property
    def in_one_step(self) -> bool:
        return self.steps == 1 and self.step_rate is None


# From a round and the model before it to further clients' updates and their rows, if there are any.
ExtraClients = Callable[[int, Tensor], tuple[Tensor, Tensor] | None]


class TrainingRun:
    """A subject that has trained. It overrides what the methods that it takes ask of it."""

    auditor: Auditor
    threadsafe: bool = True
    """Whether replays may run side by side in one process."""
    heavy: bool = False
    """Whether each process would need gigabytes for its replays, so that Ray starts only if it is asked for."""
    from_start: bool = False
    """Whether each independent trial is a run of its own."""
    remembers_canary: bool = True
    """Whether a step may protect better once the canary has been taking part, as under a budget for each client."""
    finds_weakest: bool = False
    """Whether the round that is predicted to leak most is already the result of a scan."""

    def quality(self, round_: int) -> Quality | None:
        """Of the model after this round."""
        return None

    def assessment(self, refuted: bool, rounds: list[int], bound: float) -> Assessment | None:
        """Of the audited rounds, whose ε is at least `bound`. None where the mechanism runs no code of the user's."""
        return None

    def candidates(self, count: int) -> Shards:
        """See `Candidates`."""
        raise NotImplementedError

    @property
    def clients(self) -> Shards:
        """The data's own, for an audit of one of them. No attack is handed another's rows."""
        raise NotImplementedError

    def honest_updates(self, round_: int, most: int) -> tuple[Tensor, Tensor]:
        """Unclipped ones that replays of this round draw from, and whose they are. No attack is handed these."""
        raise NotImplementedError

    def trial_seconds(self, rounds: int) -> float:
        """What a trial of so many rounds costs, estimated from the scenario alone."""
        raise NotImplementedError

    def loss_seconds(self) -> float:
        """The same for the canary's loss on one model, where that is dear."""
        return 0.0

    def replay(self, insertion: Insertion, canary: Contribution, released: Sequence[int]) -> Replay:
        """For independent trials."""
        raise NotImplementedError

    def step(self, round_: int, observer: Sees, returning: bool) -> Step:
        """For aimed pairs. If `returning`, from a state in which the canary has been taking part."""
        raise NotImplementedError

    def default_pairs(self, seconds: float, composes: bool) -> int | None:
        """For pairs that cost so much each, where the method's own default does not suit the subject."""
        return None

    def participation(self, observer: Sees) -> Participation:
        raise NotImplementedError

    def whole_run(self, observer: Sees) -> Step | None:
        """Where rounds share noise, the run as one step, with the same canary in each of its turns."""
        return None

    def claimed_epsilon(self, rounds: int) -> float | None:
        """Roughly, what would be claimed had the run ended after so many rounds. It is only plotted."""
        return None

    def with_clients(self, extra: ExtraClients) -> "TrainingRun":
        """Another run from the same start, in which these clients join the cohorts."""
        raise NotImplementedError


class Subject(Protocol):
    @property
    def description(self) -> Description: ...

    def train(self, workspace: Workspace) -> TrainingRun:
        """Train into `workspace.folder`, or resume from there."""

"""What fedsemi and an app's processes say to each other.

The root process imports the app's libraries, and never runs the app. It forks one process for each start of the app.
A start that is paused before a round forks one process for each replay of that round.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from numpy.typing import NDArray

from fedsemi.apps.dpsgd.protocol import FirstTraining, Fit, RealRecord, Watched
from fedsemi.apps.scratch import Contents
from fedsemi.diagnosis.replayed import Layout, Sending, Vector

Model = dict[str, NDArray[Any]]
# A seed, and what its stream is for.
Name = tuple[Any, ...]
# How the canary enters: in place of the train function's reply, as its gradient, or added to its reply.
Entry = Literal["reply", "gradient", "added"]


@dataclass(frozen=True)
class Code:
    """The first thing that the root process is told."""

    contents: Contents
    key: str
    """The scenario's key that names the server."""
    server: str
    client: str | None = None
    """None for fedsemi's own clients."""
    mods: tuple[str, ...] = ()
    pickled: dict[str, bytes] = field(default_factory=dict)
    """By name, what was defined in a script or notebook that no other process can import."""
    confined: bool = True

    @property
    def specs(self) -> list[str]:
        return [spec for spec in (self.server, self.client, *self.mods) if spec]


@dataclass(frozen=True)
class Federation:
    nodes: int
    rounds: int | None = None
    """None leaves it to the app."""
    dropout: float = 0.0
    run_config: dict[str, Any] = field(default_factory=dict)
    initial: Model | None = None
    """With fedsemi's own clients."""


@dataclass(frozen=True)
class Inspect:
    """Run the app until it has shown its claim and its number of rounds. The answer is an `Inspection`."""

    federation: Federation
    name: Name
    records: bool = False
    """Whether to see if it trains with Opacus, which takes one call of its train function where it imports that."""


@dataclass(frozen=True)
class StatedClaim:
    source: str
    """The class of Flower's that states it."""
    clip_norm: float
    noise_multiplier: float | None = None
    epsilon: float | None = None
    delta: float | None = None
    cohort: int | None = None


@dataclass(frozen=True)
class Inspection:
    rounds: int
    parameters: int
    strategy: str
    claim: StatedClaim | None
    nodes: int | None
    """The number that the strategy's settings imply."""
    dear: bool
    """Whether a replay takes a fork, secure aggregation or a large model."""
    reads: dict[str, str]
    imports_opacus: bool = False
    with_opacus: FirstTraining | None = None


@dataclass(frozen=True)
class TooFewNodes:
    nodes: int | None
    """For which the app waits, if it says."""


@dataclass(frozen=True)
class Train:
    """Run the whole app. Each `Released` model is sent as it appears, and last a `Survey`."""

    federation: Federation
    name: Name
    records: bool = False
    """Whether to watch its training with Opacus, in place of examining its train function."""


@dataclass(frozen=True)
class Released:
    round: int
    model: Model


@dataclass(frozen=True)
class Ask:
    """From the app's process to fedsemi's own clients. The answer is the trained model, if any, and the metrics."""

    partition: int
    model: Model
    trains: bool
    seed: int
    proximal_mu: float | None
    """FedProx's, where the strategy sends one."""


@dataclass(frozen=True)
class TrainFunction:
    """What the app's train function does with its data, as measured after the run."""

    entered: frozenset[str] = frozenset()
    """The tensors that a gradient reaches. None do without torch training."""
    gain: float = 1.0
    """From a small gradient to the update."""
    bound: float = float("inf")
    """The longest update that any gradient gives."""
    longest: float = 0.0
    """Of the updates that its own data gives, less their noise."""
    variance: float = 0.0
    """Of a reply's coordinate between two runs; with a gradient, that which no gradient causes."""
    steps: int = 1
    may_cut: bool = False
    """Whether with null gradients it gives the same reply after one batch as after all."""


@dataclass(frozen=True)
class Idleness:
    """Where train functions send nothing, no canary could have been sent."""

    rounds: dict[int, set[int]]
    """By partition, in the real run."""
    budget: int | None
    """The fewest turns after which a client was seen to send nothing."""
    most_active: int
    """The most turns in which one was seen to send an update. A client that only skips some has no budget."""


@dataclass(frozen=True)
class Survey:
    rounds: int
    layout: Layout
    stored: bytes
    """The clients' replies, pickled. Only the app's processes read it."""
    weights: dict[int, float]
    """What each partition with a stored reply reports."""
    updates: dict[int, Vector]
    sends_weights: bool
    """Whether replies lie nearer to the received model than to zero."""
    function: TrainFunction
    idleness: Idleness
    looped: bool
    """Whether a loop of Flower's runs each round, and sends on the model that it aggregates."""
    evaluates_another: bool
    """Whether such a loop sends clients another model to evaluate."""
    claims: list[StatedClaim]
    messages: float
    """That clients answer in a round's training."""
    cohort: float
    parameters: int
    rounding: float
    libraries: list[str]
    clients_libraries: list[str]
    """The modules that only the clients' functions import."""
    writes: bool
    reads_back: bool
    """Whether it reads a file that it wrote in an earlier round, which a fork does not hold."""
    reads: dict[str, str]
    downloads: dict[Path, Path]
    seconds: float
    """Of the processor, for the whole run. They only limit a replay that never ends."""
    watched: Watched | None = None


@dataclass(frozen=True)
class Install:
    """Makes the root process ready for replays."""

    federation: Federation
    survey: Survey


@dataclass(frozen=True)
class Way:
    """How clients answer in a replay."""

    entry: Entry = "reply"
    live: bool = False
    """Whether honest clients run their train function, and not only their mods."""
    sends_weights: bool = True
    """Whether a reply holds the trained weights, or else only their change."""
    weight: int | None = None
    """What the auditing client reports in place of its host's `num-examples`."""
    message: bool = False
    """Whether the release is the auditing client's reply, as it leaves its mods."""
    evaluated: bool = False
    """Whether it is the model that clients are sent for evaluation, where that is another."""
    record: RealRecord | None = None
    """At record level, what the auditing client trains on."""


@dataclass(frozen=True, eq=False)
class Start:
    """A run of the app from its beginning, with stored replies."""

    name: Name
    way: Way = Way()
    returning: Sending | None = None
    """What the auditing client sends whenever its node is drawn, before the round that is replayed."""
    seeds_count: bool = False
    """Whether the seeds that the app sets before its first round take effect."""


@dataclass(frozen=True)
class Pause:
    """Fork a paused run before this round. At round 0 the app is not yet imported."""

    round: int
    start: Start | None = None
    """For the root process."""


@dataclass(frozen=True, eq=False)
class Replay:
    round: int
    name: Name | None
    """Of the random streams from that round on. None carries on with the start's."""
    sending: Sending
    way: Way
    rounds: int = 1
    metrics: bool = False
    start: Start | None = None
    """For a paused run at round 0."""


@dataclass(frozen=True)
class Attend:
    """For a paused run at round 0: a whole run, whose cohorts are the answer. Each round has streams of its own."""

    start: Start
    names: list[Name]


@dataclass(frozen=True)
class Batch:
    """Each gets one answer."""

    jobs: list[Replay] | list[Attend]
    in_place: bool = False
    """On a copy of the strategy in the paused run itself, without a fork."""


@dataclass(frozen=True)
class Follow:
    """A start of the app in which one client trains with Opacus. The answer is a list of `ScannedStep`."""

    start: Start
    host: int
    steps: int
    """Those that it took in the real run."""


@dataclass(frozen=True)
class Open(Follow):
    """The client takes the first seat, and the answer is an `Opening`."""


@dataclass(frozen=True)
class Redraw(Follow):
    """The clients draw other randomness, and the server the same. The answer is each step's round and `Settings`."""


@dataclass(frozen=True)
class PauseAtStep:
    """Fork a paused run before this step of the followed client, counted from 0."""

    step: int
    follow: Follow


@dataclass(frozen=True, eq=False)
class StepReplays:
    """For a run that is paused at a step. The answer is replays × coordinates."""

    fit: Fit
    copies: int
    names: list[Name]
    directions: Vector | None


@dataclass(frozen=True)
class Failure:
    text: str
    bad_input: bool = False

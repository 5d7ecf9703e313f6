"""The keys of a scenario. Defaults that follow their context are in `defaults`, cross-checks in `checks`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainValidator

from fedsemi.scenario.catalog import ATTACKS, CANARIES, MECHANISMS, Estimator
from fedsemi.scenario.inputs import Data, Model
from fedsemi.scenario.own_code import Flower
from fedsemi.core.settings import MAX_CANARIES, MAX_CLIENTS, MAX_ROUNDS, MAX_TRIALS, Count, Positive, Table, Whole

Share = Annotated[float, Field(ge=0, lt=1)]
Probability = Annotated[float, Field(gt=0, lt=1)]
Trials = Annotated[Whole, Field(ge=4, le=MAX_TRIALS)]


def _one_of(names: dict[str, Any]) -> AfterValidator:
    def validate(name: str) -> str:
        if name not in names:
            raise ValueError(f"should be one of: {', '.join(names)}")
        return name

    return AfterValidator(validate)


def _auto_or_whole(least: int, most: int) -> PlainValidator:
    def validate(value: Any) -> Any:
        if value != "auto" and not (type(value) is int and least <= value <= most):
            raise ValueError(f'should be "auto" or a whole number from {least} to {most:,}')
        return value

    return PlainValidator(validate)


def _insertion_rounds(value: Any) -> Any:
    if value in ("all", "auto", "uniform"):
        return value
    rounds = value if isinstance(value, list) else [value]
    if not rounds or not all(type(number) is int and number >= 1 for number in rounds):
        raise ValueError('should be "all", "auto", "uniform" or a list of rounds counted from 1, like [1, 10]')
    return sorted(set(rounds))


class Training(Table):
    """Rounds, cohorts and the clients' local SGD."""

    rounds: Annotated[Count, Field(le=MAX_ROUNDS)] = 30
    """Aggregation rounds."""
    clients_per_round: Annotated[Count, Field(le=MAX_CLIENTS)] = 10
    """The cohort's size, or its expected size under `poisson`. By default at most the population."""
    sampling: Literal["poisson", "fixed", "cyclic"] = "poisson"
    """How a cohort is drawn. By default `fixed` under `distributed` and `cyclic` under `ftrl`."""
    local_epochs: Annotated[Count, Field(le=10_000)] | None = None
    """Passes over a client's data in each round: 1 unless `local_steps` is given."""
    local_steps: Annotated[Count, Field(le=1_000_000)] | None = None
    """SGD steps of a client in each round, in place of `local_epochs`."""
    batch_size: Annotated[Count, Field(le=10_000_000)] = 50
    """Rows in a step; under `dp-sgd`, the expected size of a Poisson sample."""
    learning_rate: Positive = 0.1
    """The clients' learning rate."""
    dropout: Share = 0.0
    """The share of sampled clients that fail to reply."""


class Server(Table):
    """The server's optimiser, applied after the noise (Reddi et al. 2021, without bias correction)."""

    optimizer: Literal["fedavg", "fedavgm", "fedadam", "fedyogi", "fedadagrad"] = "fedavg"
    """The update rule."""
    learning_rate: Positive = 1.0
    """By default 0.2 for `fedavgm`, 0.03 for `fedadam` and `fedyogi`, and 0.1 for `fedadagrad`."""
    momentum: Share = 0.9
    """β₁. By default 0 for `fedadagrad`."""
    beta2: Probability = 0.99
    """β₂ of `fedadam` and `fedyogi`."""
    adaptivity: Positive = 1e-3
    """Added to the root of the second moment, which starts at its square."""


class Privacy(Table):
    """The mechanism, and with it the claim."""

    mechanism: Annotated[str, _one_of(MECHANISMS)] = "central"
    """`none`, `central`, `adaptive`, `local`, `distributed`, `ftrl`, or `dp-sgd` (record level)."""
    clip_norm: Positive = 0.5
    """The bound on an update's norm, or on a gradient's under `dp-sgd`. Where `adaptive` starts."""
    noise_multiplier: Annotated[float, Field(ge=0, le=1e6)] | None = None
    """Noise over clip norm: 1 unless `target_epsilon` is given. 0 clips and claims nothing."""
    target_epsilon: Annotated[float, Field(ge=1e-3, allow_inf_nan=True)] | None = None
    """The whole run's ε, from which the noise multiplier is found. `inf` means no noise."""
    delta: Annotated[float, Field(ge=1e-12, lt=1)] = 1e-5
    """The δ at which every ε is stated."""
    neighbours: Literal["add-remove", "replace"] = "add-remove"
    """The neighbouring relation."""
    epsilon: Positive | None = None
    """A bare (ε, δ) claim on your own Flower code, in place of a noise multiplier."""
    covers: Literal["run", "round"] = "run"
    """What a bare `epsilon` covers."""
    target_quantile: Probability = 0.5
    """`adaptive`: the share of updates to leave unclipped."""
    clip_learning_rate: Positive = 0.2
    """`adaptive`: the rate at which the clip norm moves."""
    count_noise: Positive | None = None
    """`adaptive`: the noise on the count. By default the larger of cohort / 20 and twice the multiplier."""
    min_survivors: Annotated[Count, Field(le=MAX_CLIENTS)] | None = None
    """`distributed`: a round with fewer replies is aborted. By default what 99% of rounds reach."""


class Canary(Table):
    """What the auditing client brings."""

    kind: Annotated[str, _one_of(CANARIES)] = "update"
    """`update`, `natural`, `mislabelled`, `outlier` or `crafted`. By default `outlier` under `dp-sgd` and
    with loss attacks."""
    participation: Literal["once", "sampled"] = "once"
    """`once`: certainly in round τ and in no other. `sampled`: eligible in every round, like any client."""


class Audit(Table):
    """The game, the attacks and the statistics."""

    game: Literal["replay", "full", "one-run", "mean"] = "replay"
    """How trials are produced."""
    rounds: Annotated[list[int] | Literal["all", "auto", "uniform"], PlainValidator(_insertion_rounds)] = [10]
    """Insertion rounds τ, from 1; `"all"`; `"auto"`, the round predicted to leak most; or `"uniform"`, drawn
    anew in each trial. By default never past the last round, `"all"` with `sampled` or `one-run`, and `"auto"` for
    your own Flower code."""
    horizon: Annotated[int | Literal["auto"], _auto_or_whole(1, MAX_ROUNDS)] = "auto"
    """Rounds replayed from τ on. `"auto"` is 1, unless later models tell more about round τ."""
    release_every: Count = 1
    """The observer sees every n-th global model, and the last."""
    attacks: list[Annotated[str, _one_of(ATTACKS)]] = Field(default=["semi"], min_length=1)
    """The attacks. All score the same trials."""
    trials: Trials = 100_000
    """Counted trials for each side and insertion round. By default 2,000 where each trial trains or goes
    through Flower messages."""
    calibration_trials: Annotated[Whole, Field(ge=0, le=MAX_TRIALS)] = 0
    """Further trials a side, on which thresholds and scores are fitted. By default none where nothing is
    fitted, else a quarter of `trials`, from 100 to 10,000."""
    canaries: Annotated[Whole, Field(ge=10, le=MAX_CANARIES)] = 10_000
    """Canaries of the `one-run` game."""
    reference_size: Annotated[Whole, Field(ge=10, le=20_000)] = 300
    """Mock clients from which the observer estimates the honest updates. Under `dp-sgd` these are records,
    by default 2,000."""
    estimator: Estimator = "rank"
    """How scores become `epsilon_lower`."""
    confidence: Annotated[float, Field(ge=0.5, le=0.999999)] = 0.95
    """The confidence of every bound."""
    stop_early: bool = False
    """Stop once the claim is refuted."""


class Mean(Table):
    """The `mean` game: a running mean of standard Gaussian batches, released `training.rounds` times."""

    dimension: Annotated[Count, Field(le=100_000)] = 10
    """d."""
    batch_size: Annotated[Whole, Field(ge=2, le=100_000)] = 10
    """n, the draws in each round."""
    mahalanobis: Annotated[float, Field(ge=0, le=1e9)] = 25.0
    """m, the target's squared Mahalanobis distance from the mean."""


class Report(Table):
    """What `result.json` and the report hold. It never changes what is measured."""

    show_data: bool = False
    """Let them quote cells, categories and client names, and picture the canary, which may be real rows."""


class Compute(Table):
    """Where trials run. It never changes what is measured."""

    workers: Annotated[int | Literal["auto"], _auto_or_whole(0, 10_000)] = "auto"
    """0: in this process. n: n Ray actors. `"auto"` starts Ray only where the work pays for its start."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`"auto"` takes a GPU where there is one."""
    address: str | None = None
    """An existing Ray cluster, as `host:port`, `ray://host:port` or `"auto"`. By default `RAY_ADDRESS`."""
    gpus_per_worker: Annotated[float, Field(ge=0.001, le=1)] | None = None
    """Each actor's share of a GPU. By default the GPUs are divided evenly."""


class Scenario(Table):
    """An audit: the system, the claim, the canary and the game."""

    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = 0
    """All randomness derives from it."""
    base: str = "."
    """The folder from which paths and modules are looked up, relative to the scenario file."""
    data: Data = Data()
    model: Model = Model()
    training: Training = Training()
    server: Server = Server()
    privacy: Privacy = Privacy()
    canary: Canary = Canary()
    audit: Audit = Audit()
    mean: Mean = Mean()
    flower: Flower = Flower()
    sweep: dict[str, Any] = {}
    """A grid: each key, such as `"privacy.noise_multiplier"`, with a list of its values. Keys that move
    together share an axis: `"training.rounds, data.clients" = [[2, 2], [5, 5]]`."""
    report: Report = Report()
    compute: Compute = Compute()

    @property
    def base_folder(self) -> Path:
        return Path(self.base)

    @property
    def record_level(self) -> bool:
        return self.privacy.mechanism == "dp-sgd"

    @property
    def replaces(self) -> bool:
        return self.privacy.neighbours == "replace"

    @property
    def sampled(self) -> bool:
        return self.canary.participation == "sampled"

    @property
    def weighs_every_round(self) -> bool:
        """Whether one trial's score rests on evidence about every round."""
        untold = not all(ATTACKS[name].knows_round for name in self.audit.attacks)
        return untold or self.sampled or self.audit.rounds == "uniform"

    @property
    def hides_server_state(self) -> bool:
        """Whether the server carries something over that the released models are too sparse to recover."""
        remembers = self.server.optimizer != "fedavg" or self.privacy.mechanism == "ftrl"
        return remembers and self.audit.release_every > 1

    def as_dict(self) -> dict[str, Any]:
        """Every key that has a value, as TOML would hold it."""
        return self.model_dump(exclude_none=True, warnings=False)

    def settings(self) -> dict[str, Any]:
        """By dotted key, every value that can change what is measured."""
        settings: dict[str, Any] = {}
        for name, value in self.model_dump(
            exclude={"base", "compute", "report", "sweep"}, exclude_none=True, warnings=False
        ).items():
            settings |= {f"{name}.{key}": item for key, item in value.items()} if type(value) is dict else {name: value}
        return settings

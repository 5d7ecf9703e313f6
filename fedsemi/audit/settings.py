"""The `[canary]` and `[audit]` tables."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from fedsemi.core.settings import (
    MAX_CANARIES,
    MAX_PAIRS,
    MAX_ROUNDS,
    MAX_TRIALS,
    Count,
    Estimator,
    Table,
    Whole,
    auto_or_whole,
)

Trials = Annotated[Whole, Field(ge=4, le=MAX_TRIALS)]


def _insertion_rounds(value: Any) -> Any:
    if value in ("all", "auto", "uniform"):
        return value
    rounds = value if isinstance(value, list) else [value]
    if not rounds or not all(type(number) is int and number >= 1 for number in rounds):
        raise ValueError('should be "all", "auto", "uniform" or a list of rounds counted from 1, like [1, 10]')
    return sorted(set(rounds))


def _client(value: Any) -> Any:
    if not (value is None or isinstance(value, str) or (type(value) is int and value >= 0)):
        raise ValueError('should be a position counted from 0, a name in quotes, or "all"')
    return value


class CanarySettings(Table):
    """What the auditing client brings."""

    kind: str = "update"
    """`update`, `natural`, `mislabelled`, `outlier`, `crafted`, `text`, or a [plug-in](plugins.md) as
    `module:name`. By default `outlier` under `dp-sgd` and with loss attacks, and `text` with a `text`."""
    text: str | None = None
    """A [secret sentence](language-models.md#a-secret-sentence), for a language model. By default `semi`, `loss-diff`,
    `loss-ratio` and `aimed` then run in up to five rounds from the first to the last."""
    client: Annotated[int | str | None, PlainValidator(_client)] = None
    """Audit one of the data's [own clients](clients.md): a position from 0, or a name in quotes. `"all"` predicts what
    each leaks, and audits the most exposed."""
    participation: Literal["once", "sampled"] = "once"
    """`once`: certainly in round τ and in no other. `sampled`: eligible in every round, like any client."""
    options: dict[str, Any] = Field(default={})
    """A plug-in canary's own settings."""

    @property
    def names_client(self) -> bool:
        return isinstance(self.client, str) and self.client != "all"


class Audit(Table):
    """The game, the attacks and the statistics."""

    game: Literal["replay", "full", "one-run", "mean"] = "replay"
    """How trials are produced."""
    rounds: Annotated[list[int] | Literal["all", "auto", "uniform"], PlainValidator(_insertion_rounds)] = Field(
        default=[10]
    )
    """Insertion rounds τ, from 1; `"all"`; `"auto"`, the round predicted to leak most; or `"uniform"`, drawn
    anew in each trial. By default never past the last round, `"all"` with `sampled` or `one-run`, and `"auto"` for
    your own Flower code."""
    horizon: Annotated[int | Literal["auto"], auto_or_whole(1, MAX_ROUNDS)] = "auto"
    """Rounds replayed from τ on. `"auto"` is 1, unless later models tell more about round τ."""
    release_every: Count = 1
    """The observer sees every n-th global model, and the last."""
    attacks: list[str] = Field(default=["semi"], min_length=1)
    """[Built-in attacks](#attacks), or [plug-ins](plugins.md) as `module:name`. All but `aimed` score the same
    trials. By default `semi` alone in any game but `replay`, or with a canary other than `update`; and
    `aimed` alone for a [large model](language-models.md#large-models)."""
    pairs: Annotated[Whole, Field(ge=10, le=MAX_PAIRS)] | None = None
    """The `aimed` attack's pairs of replays, for each insertion round. By default 4,000, and fewer where a replay
    is dear or there are many rounds."""
    observer: Literal["auto", "models", "messages", "steps"] = "auto"
    """What `aimed` sees: global `models`, one client's `messages`, or the `steps` of its optimiser. `"auto"` is the
    most that the claim allows."""
    trials: Trials = 100_000
    """Counted trials for each side and insertion round. By default 100,000; 10,000 beside `aimed` under
    `add-remove`; 2,000 where each trial trains; and for your own Flower code beside `aimed` 200, or 64 where a
    replay is dear. A language model or a large one gets fewer, down to 50."""
    calibration_trials: Annotated[Whole, Field(ge=0, le=MAX_TRIALS)] = 0
    """Further trials a side, on which thresholds and scores are fitted. By default none where nothing is
    fitted, else a quarter of `trials`, from 100 to 10,000."""
    canaries: Annotated[Whole, Field(ge=10, le=MAX_CANARIES)] = 10_000
    """Canaries of the `one-run` game."""
    reference_size: Annotated[Whole, Field(ge=10, le=20_000)] = 300
    """Mock clients from which the observer estimates the honest updates. Under `dp-sgd` these are records,
    by default 2,000. A language model or a large one gets fewer."""
    estimator: Estimator = "rank"
    """How scores become `epsilon_lower`."""
    confidence: Annotated[float, Field(ge=0.5, le=0.999999)] = 0.95
    """The confidence of every bound."""
    stop_early: bool = False
    """Stop once the claim is refuted."""
    options: dict[str, Any] = Field(default={})
    """The plug-in attacks' own settings. Each takes the keys that it declares."""

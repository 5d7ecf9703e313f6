"""What a subject states and what an audit finds, in the form in which results store it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from fedsemi.core.claims import Covers, Sees, Unit
from fedsemi.core.visible import visible_json


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    def to_json(self) -> str:
        return visible_json(self.model_dump_json(indent=2))


class Claim(Record):
    epsilon: float | None
    """None where nothing is claimed."""
    delta: float
    unit: Unit
    neighbours: str
    covers: Covers
    observer: Sees = "models"
    """The most that an observer may see under this claim."""
    source: Literal["scenario", "app"] = "scenario"
    """`app` where it was read from the user's code."""


class TrainingSummary(Record):
    epsilon: float | None = None
    """The accountant's ε for the whole run."""
    epsilon_lower: float | None = None
    """The certified bound for the whole run, which is composed from single steps."""
    composed_steps: int | None = None
    noise_multiplier: float | None = None
    accuracy: float | None = None
    """On the test rows, after the last round."""
    loss: float | None = None
    perplexity: float | None = None
    """Of a language model on the test rows, after the last round."""
    initial_perplexity: float | None = None
    accuracy_with_canaries: float | None = None
    """Of the `one-run` game's own run."""


class Finding(Record):
    kind: Literal[
        "sensitivity",
        "noise",
        "carry-over",
        "repeated-noise",
        "metrics",
        "accounting",
        "sampling",
        "fixed-seed",
        "neighbours",
        "failure",
    ]
    message: str


class ExposedClient(Record):
    """One of the data's own clients, in the round in which it is predicted to leak most."""

    position: int
    name: str | None = None
    """Where the data names its clients, and the result may quote it."""
    round: int
    epsilon_predicted: float

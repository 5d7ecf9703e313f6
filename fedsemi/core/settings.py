"""What the tables of a scenario have in common."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

MAX_CLIENTS = 1_000_000
MAX_ROUNDS = 10_000
MAX_TRIALS = 100_000_000
MAX_PAIRS = 1_000_000
MAX_CANARIES = 1_000_000
MAX_SWEEP_CELLS = 1_000


def _whole(value: Any) -> Any:
    """TOML reads `1e5` as a float, and people write counts that way."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Whole = Annotated[int, BeforeValidator(_whole)]
Estimator = Literal["rank", "clopper-pearson", "dkw"]
Count = Annotated[Whole, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Probability = Annotated[float, Field(gt=0, lt=1)]


class Table(BaseModel):
    """A table of a scenario. A field's docstring is its entry in the scenario reference."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    def states(self, key: str) -> bool:
        return key in self.model_fields_set and getattr(self, key) is not None

    def with_defaults(self, **defaults: Any) -> Self:
        """A copy in which the keys that the user left out take these values."""
        return self.model_copy(update={key: value for key, value in defaults.items() if not self.states(key)})


class Problem(NamedTuple):
    """A fault in a scenario. The message says what is wrong with `key` and how to fix it."""

    key: str
    message: str
    # A problem that follows from another key's invalid value is not reported.
    depends_on: tuple[str, ...] = ()


def auto_or_whole(least: int, most: int) -> PlainValidator:
    def validate(value: Any) -> Any:
        if value != "auto" and not (type(value) is int and least <= value <= most):
            raise ValueError(f'should be "auto" or a whole number from {least} to {most:,}')
        return value

    return PlainValidator(validate)


def dotted(values: dict[str, Any], prefix: str = "", whole: tuple[str, ...] = ()) -> dict[str, Any]:
    """The values of nested tables by dotted key. Those named in `whole` stay tables."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        flat |= dotted(value, f"{key}.", whole) if isinstance(value, dict) and key not in whole else {key: value}
    return flat

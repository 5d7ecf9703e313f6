"""What probes ask of a subject: to replay a round in which they say what each client sends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[Any]
Others = Literal["trained", "null", "opposed", "split", "copies"]


@dataclass(frozen=True)
class Layout:
    """The tensors that a vector spans, by name. Of a large one it may hold only some coordinates."""

    shapes: dict[str, tuple[int, ...]]
    picked: dict[str, NDArray[np.intp]] = field(default_factory=dict)

    @classmethod
    def sampled(cls, shapes: dict[str, tuple[int, ...]], coordinates: int) -> "Layout":
        """With at most about so many, a power of two, from every tensor."""
        sizes = np.array([math.prod(shape) for shape in shapes.values()])
        caps = 2 ** np.arange(coordinates.bit_length())[::-1]
        most, picked = next(most for most in caps if sizes.clip(max=most).sum() <= coordinates or most < 2), {}
        for name, size in zip(shapes, sizes.tolist(), strict=True):
            if size > most and sizes.sum() > coordinates:
                # The first coordinates show draws that tensors share, and the scattered ones a fault in any part.
                scattered = np.random.default_rng(size).choice(size - most // 2, most - most // 2, replace=False)
                picked[name] = np.concatenate([np.arange(most // 2), most // 2 + np.sort(scattered)])
        return cls(shapes, picked)

    @cached_property
    def places(self) -> dict[str, slice]:
        sizes = (len(self.picked[name]) if name in self.picked else math.prod(s) for name, s in self.shapes.items())
        ends = list(accumulate(sizes, initial=0))
        return {name: slice(*ends[place : place + 2]) for place, name in enumerate(self.shapes)}

    @cached_property
    def sizes(self) -> list[int]:
        return [place.stop - place.start for place in self.places.values()]

    @cached_property
    def size(self) -> int:
        return sum(self.sizes)


@dataclass(frozen=True, eq=False)
class Sending:
    """Who sends what in one replay."""

    host: int = 0
    """The partition whose state and metrics, and so whose weight, the auditing client has."""
    update: Vector | None = None
    """None is the null update."""
    trainer: int | None = None
    """A partition whose own update the auditing client sends. `update` then only describes it."""
    silent: bool = False
    """Whether the auditing client sends no reply."""
    nudged: bool = False
    """Whether its null update moves one coordinate by one ulp, for code that divides by an update's norm."""
    swapped: tuple[str, ...] = ()
    """Two tensors that change places in its reply."""
    others: Others = "null"
    """`opposed`: they send `others_update` and its opposite in turn. `split`: it and nothing in turn. `copies`: all
    reply as the auditing client does."""
    others_update: Vector | None = None
    redrawn: bool = False
    """Whether the clients draw other randomness, while the server draws the same."""

    def other(self, place: int) -> Vector | None:
        """What the other client in this place sends, counted from 1, unless they train or copy."""
        if self.others_update is None or self.others == "null":
            return None
        return self.others_update if place % 2 else -self.others_update if self.others == "opposed" else None


@dataclass(frozen=True)
class Played:
    steps: Vector
    """Rounds × coordinates: each released model less the one before."""
    previous: Vector | float = 0.0
    """The step before the first round, which the observer has seen. Zero where it is the same in every replay."""
    replies: int = 0
    """To the training of the first round."""
    seated: bool = True
    metrics: dict[str, Vector] = field(default_factory=dict)
    """What the server released in the first round."""
    failure: str | None = None
    """Why the round did not end, with the traceback."""


class ReplayedRound(Protocol):
    """One round of a subject."""

    @property
    def layout(self) -> Layout: ...

    @property
    def round(self) -> int: ...

    @property
    def reach(self) -> int:
        """The rounds that a replay may cover."""

    @property
    def rounding(self) -> float:
        """The error that floating point leaves in one coordinate of a step."""

    @property
    def seconds(self) -> float:
        """What one replay costs, estimated without a timing."""

    def play(self, sendings: Sequence[tuple[Sending, int]], rounds: int = 1, metrics: bool = False) -> list[Played]:
        """Each on the random stream with that number. No trial uses these streams."""

"""Replays before the trials, on streams that no trial uses.

The same randomness with two neighbouring inputs gives the real sensitivity, and the same input with fresh
randomness the real noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fedsemi.core.errors import AuditError
from fedsemi.diagnosis.noise import Noise, cosine, unit
from fedsemi.diagnosis.replayed import Played, ReplayedRound, Sending, Vector

# A large model shows as much of its noise in fewer replays.
_NOISE_VALUES, _LEAST_NOISE_REPLAYS, _MOST_NOISE_REPLAYS = 2**16, 8, 32
_PAIRS = 2
# Where the noise does not cancel between the two of a pair.
_NOISY_PAIRS = 32
_MOST_ATTEMPTS = 64
# Replays that take longer than this are dear, and only the probes that matter most are run.
_DEAR_SECONDS = 0.02


class IdleRoundError(AuditError):
    """No reply reaches a released model from this round."""


class RejectedError(AuditError):
    """The code raised an exception in a replay."""


@dataclass(frozen=True)
class Setting:
    """What probes know of a subject and its claim."""

    seed: int
    clip_norm: float
    cohort: int
    """The number of replies for which the noise is meant."""
    replaces: bool = False
    hosts: Sequence[int] = (0,)
    """The partitions whose place the auditing client may take, the heaviest first."""
    updates: dict[int, Vector] = field(default_factory=dict)
    """What partitions' own data gives."""
    natural: bool = False
    """Whether the canary is one of those."""
    longest: float = math.inf
    """That a canary may be if nothing clips it: past that, it may be no update that any data gives."""
    clips_itself: bool = False
    """Whether the clients' training is known to clip to that length."""
    sent_as_is: bool = True
    """Whether an update is sent as it is given, and not made by the client's own training."""
    malformed: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class Canary:
    present: Sending
    absent: Sending
    shape: str
    """How the update was made."""

    @property
    def update(self) -> Vector:
        assert self.present.update is not None
        return self.present.update

    @property
    def difference(self) -> Vector:
        return self.update if self.absent.update is None else self.update - self.absent.update

    @property
    def length(self) -> float:
        return float(np.linalg.norm(self.update))

    def with_both(self, **changes: Any) -> "Canary":
        return Canary(replace(self.present, **changes), replace(self.absent, **changes), self.shape)

    def scaled(self, factor: float) -> "Canary":
        present, absent = (
            sending if sending.update is None else replace(sending, update=sending.update * factor, trainer=None)
            for sending in (self.present, self.absent)
        )
        return Canary(present, absent, self.shape)


@dataclass(frozen=True, eq=False)
class Measured:
    canary: Canary
    shift: Vector
    """What it adds to the released step."""
    direction: Vector
    mu: float
    """The shift along `direction`, in standard deviations. Infinite if the release stops being finite."""

    @property
    def size(self) -> float:
        return float(np.linalg.norm(self.shift))


class Probes:
    def __init__(self, replayed: ReplayedRound, setting: Setting) -> None:
        self.replayed, self.setting, self.layout, self.rounding = replayed, setting, replayed.layout, replayed.rounding
        self.dear = replayed.seconds > _DEAR_SECONDS
        self.quiet = Sending(setting.hosts[0], nudged=True)
        """The auditing client is absent, and the others do what hides it least."""
        self.null_fails = False
        """Whether the round does not survive an update of exactly zero."""
        self.lag = 0
        """The step in which an update shows: 0, unless the server holds updates back."""
        self.paired = True
        """Whether the noise cancels between two replays on the same streams."""
        self.streams: list[int] = []
        """Those in which the auditing client has a seat."""
        self.replies = 0.0
        self._played: dict[tuple[Any, ...], Played] = {}

    def played(self, sending: Sending, streams: Sequence[int], rounds: int = 1) -> list[Played]:
        """Replays without a canary serve many probes, and are kept."""
        key = (
            sending.host,
            sending.silent,
            sending.nudged,
            sending.others,
            id(sending.others_update),
            sending.redrawn,
            rounds,
        )
        kept = (
            self._played
            if sending.update is None
            and (sending.others_update is None or sending.others_update is self.quiet.others_update)
            else {}
        )
        if missing := [stream for stream in streams if (key, stream) not in kept]:
            played = self.replayed.play([(sending, stream) for stream in missing], rounds)
            kept.update(zip(((key, stream) for stream in missing), played, strict=True))
        return [kept[key, stream] for stream in streams]

    def steps(self, sending: Sending, streams: Sequence[int], rounds: int) -> Vector:
        """Streams × rounds × coordinates."""
        played = self.played(sending, streams, rounds)
        if failure := next((one.failure for one in played if one.failure), None):
            raise RejectedError(failure)
        return np.stack([one.steps for one in played]).astype(float)

    def step(self, sending: Sending, streams: Sequence[int]) -> Vector:
        return self.steps(sending, streams, self.lag + 1)[:, -1]

    def settle(self, update: Vector) -> None:
        """Find out how this round can be probed, with an update of ordinary length."""
        if _fails(self.played(self.quiet, [0])[0]):
            self.quiet = replace(self.quiet, others="trained")
        self._find_streams()
        exact, stream = replace(self.quiet, nudged=False), self.streams[:1]
        self.null_fails = _fails(self.played(exact, stream)[0])
        canary = Canary(replace(self.quiet, update=update), self.quiet, "spread")
        again = self.replayed.play([(self.quiet, stream[0])])[0]
        self.paired = np.array_equal(again.steps, self.played(self.quiet, stream)[0].steps, equal_nan=True)
        least = self.rounding * self.layout.size**0.5
        if self.paired and np.linalg.norm(self.shifts(canary, 1)) <= least and self.replayed.reach > 1:
            later = self.steps(canary.present, stream, self.replayed.reach) - self.steps(
                self.quiet, stream, self.replayed.reach
            )
            sizes = np.linalg.norm(later[0], axis=1)
            self.lag = int(np.argmax(sizes >= sizes.max() / 2)) * bool(sizes.max() > 100 * sizes[0])
        # Code may draw more or less according to its input, which also keeps the noise from cancelling. A coarsely
        # rounded release shows no shift at all in most pairs.
        seen = [shift for shift in self.shifts(canary, _PAIRS) if np.linalg.norm(shift) > least]
        if len(seen) == _PAIRS and cosine(*seen) < 0.3 and not self.noise.absent:
            self.paired = False
        if not self.null_fails and self.paired and self._magnifies(exact, stream):
            self.quiet = exact

    def _magnifies(self, exact: Sending, stream: Sequence[int]) -> bool:
        """Code that scales every update up to the clip norm makes a whole update of the nudge."""
        return bool(np.abs(self.step(exact, stream) - self.step(self.quiet, stream)).max() > 100 * self.rounding)

    def _find_streams(self) -> None:
        count = int(np.clip(_NOISE_VALUES // self.layout.size, _LEAST_NOISE_REPLAYS, _MOST_NOISE_REPLAYS))
        count = min(count, 2 * _LEAST_NOISE_REPLAYS) if self.dear else count
        replies = []
        for first in range(0, _MOST_ATTEMPTS, count):
            streams = range(first, first + count)
            self.steps(self.quiet, streams, 1)
            for stream, played in zip(streams, self.played(self.quiet, streams), strict=True):
                self.streams += [stream] * played.seated
                replies += [played.replies] * played.seated
            if len(self.streams) > count // 2:
                break
        if len(self.streams) < 2 * _PAIRS:
            raise IdleRoundError(f"Your code asks no client to train in round {self.replayed.round}.")
        self.replies = float(np.mean(replies))

    @cached_property
    def noise(self) -> Noise:
        return self.noise_with(self.quiet)

    def noise_with(self, sending: Sending) -> Noise:
        return Noise.of(np.nan_to_num(self.step(sending, self.streams), posinf=0, neginf=0), self.layout, self.rounding)

    def shifts(self, canary: Canary, pairs: int) -> Vector:
        streams = self.streams[:pairs] + list(range(_MOST_ATTEMPTS, _MOST_ATTEMPTS + pairs - len(self.streams)))
        with np.errstate(invalid="ignore"):
            return np.asarray(self.step(canary.present, streams) - self.step(canary.absent, streams))

    def shift(self, canary: Canary, pairs: int = 1) -> Vector:
        shift = self.shifts(canary, pairs if self.paired else _NOISY_PAIRS).mean(0)
        if (self.paired and self.setting.sent_as_is) or not np.isfinite(shift).all():
            return np.asarray(shift)
        along = unit(canary.difference)
        return np.asarray(along * (shift @ along))

    def measure(self, canary: Canary, pairs: int = 1) -> Measured:
        shift = self.shift(canary, pairs)
        if not np.isfinite(shift).all():
            return Measured(canary, np.zeros_like(shift), unit(np.nan_to_num(canary.difference)), math.inf)
        direction = unit(shift / self.noise.variance)
        spread = self.noise.along(direction)
        return Measured(canary, shift, direction, float(shift @ direction) / spread if spread else 0.0)

    def held_out(self, measured: Measured) -> Measured:
        """With its signal as plain trials would see it, on streams that no other probe uses."""
        streams = range(2 * _MOST_ATTEMPTS, 2 * _MOST_ATTEMPTS + _NOISY_PAIRS)
        without, with_ = (
            self.step(sending, streams) @ measured.direction
            for sending in (measured.canary.absent, measured.canary.present)
        )
        spread = max(float((without.var() + with_.var()) / 2) ** 0.5, self.rounding)
        return replace(measured, mu=max(float(with_.mean() - without.mean()) / spread, 0.0))

    def response(self, sending: Sending, pairs: int = 1) -> float:
        """How far the step moves when every client sends this, and not the null update."""
        everyone = Canary(sending, replace(self.quiet, host=sending.host), "").with_both(
            others="copies", others_update=None
        )
        return float(np.linalg.norm(self.shift(everyone, pairs)))


def _fails(played: Played) -> bool:
    return played.failure is not None or not np.isfinite(played.steps).all()

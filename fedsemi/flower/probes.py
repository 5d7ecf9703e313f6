"""Replays before the trials, on streams that no trial uses.

The same randomness with two neighbouring inputs gives the real sensitivity, and the same input with fresh
randomness the real noise.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from fedsemi.core.errors import AuditError, InputError
from fedsemi.flower.noise import Noise, cosine, unit, whitened
from fedsemi.flower.records import Vector
from fedsemi.flower.replay import Cast, Played, Replay

_NOISE_REPLAYS = 32
_PAIRS = 2
# Where the noise does not cancel between the two of a pair.
_NOISY_PAIRS = 48
_MOST_ATTEMPTS = 64
_ROUNDING = 3e-7
QUIET = Cast(others="null")


class IdleRoundError(AuditError):
    """No reply reaches a released model from this round."""


@dataclass(frozen=True, eq=False)
class Canary:
    present: Cast
    absent: Cast
    shape: str
    """How the update was made."""

    @property
    def update(self) -> Vector:
        assert self.present.update is not None
        return self.present.update

    @property
    def difference(self) -> Vector:
        return self.update if self.absent.update is None else self.update - self.absent.update

    def with_both(self, **changes: object) -> "Canary":
        return Canary(replace(self.present, **changes), replace(self.absent, **changes), self.shape)  # type: ignore[arg-type]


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


def as_the_server_reads(replay: Replay, seed: int) -> Replay:
    """Replies that look like changes may be weights, from training that forgets where it began.

    The null update is the reply that leaves the model where it is. The wrong one moves it along itself.
    """
    if replay.bank.sends_weights:
        return replay

    def drift(reading: Replay) -> float:
        played = [replace(reading, nudged=True).run(QUIET, 1, (seed, "null", draw)) for draw in range(_NOISE_REPLAYS)]
        return abs(float(np.mean([one.steps[0] @ one.models[0] for one in played])))

    other = replace(replay, bank=replay.bank.as_weights(replay.start.layout))
    with suppress(AuditError):
        if drift(other) < drift(replay):
            return other
    return replay


class Probes:
    def __init__(self, replay: Replay, seed: int, reach: int) -> None:
        """`reach` is the number of rounds that may be replayed."""
        self.replay, self.reach, self.layout = replay, reach, replay.start.layout
        self.seed, self._name = seed, (seed, "probe", replay.start.round)
        self.lag = 0
        """The step in which an update shows: 0, unless the server holds updates back."""
        self.paired = True
        """Whether the noise cancels between two replays on the same streams."""
        self._absent: dict[tuple[int, str, int], Vector] = {}

    def play(self, cast: Cast, stream: int, rounds: int = 1, evaluate: bool = False) -> Played:
        return self.replay.run(cast, rounds, (*self._name, stream), evaluate)

    def step(self, cast: Cast, stream: int) -> Vector:
        return np.asarray(self.play(cast, stream, self.lag + 1).steps[-1])

    def settle(self, canary: Canary) -> None:
        """Find out how this program can be probed."""
        try:
            failed = not np.isfinite(self.play(QUIET, 0).steps).all()
        except AuditError:
            failed = True
        self.replay = replace(self.replay, nudged=failed, evaluates=len(self.replay.bank.entries) > 1)
        stream = self.streams[0]
        absent, again, present = (
            self.play(cast, stream, rounds).steps
            for cast, rounds in ((canary.absent, self.reach), (canary.absent, 1), (canary.present, self.reach))
        )
        self.paired = np.array_equal(absent[0], again[0], equal_nan=True)
        if self.replay.evaluates and self.paired:
            self._skip_evaluation(canary.present, stream, present)
        sizes = np.linalg.norm(present - absent, axis=1)
        if self.paired and np.isfinite(sizes).all() and sizes[0] <= self.rounding * self.layout.size**0.5:
            self.lag = int(np.argmax(sizes >= sizes.max() / 2)) * bool(sizes.max() > 100 * sizes[0])
        # A coarsely rounded release shows no shift at all in most pairs.
        shifts = (self._paired_shift(canary, stream) for stream in self.streams)
        seen = list(islice((one for one in shifts if np.linalg.norm(one) > self.rounding * self.layout.size**0.5), 2))
        if len(seen) == 2:
            # Code may draw more or less according to its input, which also keeps the noise from cancelling.
            self.paired &= cosine(*seen) > 0.5 or self.noise.absent
        if self.replay.nudged and self.paired and canary.absent.update is None:
            self._refuse_without_null(canary, float(np.linalg.norm(self._paired_shift(canary, stream))))

    def _refuse_without_null(self, canary: Canary, signal: float) -> None:
        """Code that scales every update up to the clip norm turns the nudge into a whole update."""
        slight = np.full(self.layout.size, -self.rounding)
        shift = self._paired_shift(replace(canary, present=replace(canary.absent, update=slight)), self.streams[0])
        if np.linalg.norm(shift) > max(0.2 * signal, 1000 * float(np.linalg.norm(slight))):
            raise InputError(
                "privacy.neighbours: your code fails on an update of zero and magnifies the smallest other, so the "
                'auditing client has no way to be absent. Let it accept a zero update, or use "replace".'
            )

    def _skip_evaluation(self, cast: Cast, stream: int, steps: Vector) -> None:
        """Unless the models depend on it."""
        skipping = replace(self.replay, evaluates=False)
        with suppress(AuditError):
            if np.array_equal(skipping.run(cast, self.reach, (*self._name, stream)).steps, steps, equal_nan=True):
                self.replay = skipping

    @cached_property
    def rounding(self) -> float:
        return _ROUNDING * max(float(np.abs(self.play(QUIET, 0).models).max()), 1e-6)

    @cached_property
    def usual(self) -> list[tuple[int, Played]]:
        """Replays in which the auditing client has a seat and the strategy aggregates, with their streams."""
        found, errors = [], []
        for stream in range(_MOST_ATTEMPTS):
            played = self.play(Cast(), stream)
            errors += played.outcomes[0].errors
            found += [(stream, played)] * played.seated
            if len(found) == _NOISY_PAIRS or (len(found) == _NOISE_REPLAYS and self._repeats(stream, played)):
                break
        round_ = self.replay.start.round
        if len(found) < _PAIRS:
            raise IdleRoundError(f"Your strategy asks no client to train in round {round_}. Choose other audit.rounds.")
        if not any(outcome.aggregated for outcome in self.play(Cast(), found[0][0], self.reach).outcomes) and not any(
            played.outcomes[0].aggregated for _, played in found
        ):
            cause = f"A client replied: {errors[0]}" if errors else "Choose other audit.rounds, or a longer horizon."
            raise IdleRoundError(f"Your strategy's aggregate_train returns no arrays in round {round_}. {cause}")
        # Those in which it aggregates come first.
        return sorted(found, key=lambda item: not item[1].outcomes[0].aggregated)

    @property
    def streams(self) -> list[int]:
        return [stream for stream, _ in self.usual]

    @property
    def replies(self) -> float:
        return float(np.mean([played.outcomes[0].replies for _, played in self.usual]))

    @cached_property
    def noise(self) -> Noise:
        steps = np.stack([self.step(QUIET, stream) for stream in self._noise_streams])
        return Noise.of(np.nan_to_num(steps, posinf=0, neginf=0), self.layout, self.rounding)

    @cached_property
    def honest(self) -> Vector:
        """What the honest clients add to the step, centred, in each of the noise's replays."""
        if not self.paired:
            return np.zeros((4, self.layout.size))
        played = dict(self.usual)
        steps = np.stack(
            [
                played[stream].steps[0] if stream in played and not self.lag else self.step(Cast(), stream)
                for stream in self._noise_streams
            ]
        )
        steps = np.nan_to_num(steps, posinf=0, neginf=0)
        return np.asarray(steps - steps.mean(0) - self.noise.draws)

    def shift(self, canary: Canary, pairs: int = _PAIRS) -> Vector:
        streams = self.streams[: pairs if self.paired else _NOISY_PAIRS]
        shift = np.mean([self._paired_shift(canary, stream) for stream in streams], 0)
        if self.paired or not np.isfinite(shift).all():
            return np.asarray(shift)
        along = unit(canary.difference)
        return np.asarray(along * (shift @ along))

    def measure(self, canary: Canary, pairs: int = _PAIRS) -> Measured:
        shift = self.shift(canary, pairs)
        if not np.isfinite(shift).all():
            return Measured(canary, np.zeros_like(shift), unit(np.nan_to_num(canary.difference)), math.inf)
        honest = self.honest * (canary.present.others == "trained")
        half = len(honest) // 2
        direction = whitened(shift, self.noise.variance, honest[:half])
        spread = math.hypot(self.noise.along(direction), float((honest[half:] @ direction).std()))
        return Measured(canary, shift, direction, float(shift @ direction) / spread if spread else 0.0)

    def held_out(self, measured: Measured) -> Measured:
        """With its signal as plain trials would see it, on streams that no other probe uses."""
        streams = range(2 * _MOST_ATTEMPTS, 2 * _MOST_ATTEMPTS + _NOISY_PAIRS)
        without, with_ = (
            np.array([self.step(cast, stream) @ measured.direction for stream in streams])
            for cast in (measured.canary.absent, measured.canary.present)
        )
        spread = max(float((without.var() + with_.var()) / 2) ** 0.5, self.rounding)
        return replace(measured, mu=max(float(with_.mean() - without.mean()) / spread, 0.0))

    def response(self, cast: Cast, pairs: int = _PAIRS) -> float:
        """How far the step moves when every client sends this, and not the null update."""
        everyone = Canary(replace(cast, others="copies"), Cast(cast.host, others="copies"), "")
        return float(np.linalg.norm(self.shift(everyone, pairs)))

    @property
    def _noise_streams(self) -> list[int]:
        return (self.streams + list(range(_MOST_ATTEMPTS, _MOST_ATTEMPTS + _NOISE_REPLAYS)))[:_NOISE_REPLAYS]

    def _repeats(self, stream: int, played: Played) -> bool:
        return np.array_equal(self.play(Cast(), stream).steps, played.steps, equal_nan=True)

    def _paired_shift(self, canary: Canary, stream: int) -> Vector:
        absent, key = canary.absent, (canary.absent.host, canary.absent.others, stream)
        if absent.update is not None or absent.lure is not None:
            without = self.step(absent, stream)
        elif (without := self._absent.get(key)) is None:  # type: ignore[assignment]
            without = self._absent[key] = self.step(absent, stream)
        with np.errstate(invalid="ignore"):
            return np.asarray(self.step(canary.present, stream) - without)

"""Noise that no replay varies. It is a fault if it repeats or is public, and cannot be audited if it is secret."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from fedsemi.core.errors import AuditError, InputError
from fedsemi.flower.bank import Teller
from fedsemi.flower.noise import cosine
from fedsemi.flower.probes import QUIET, Probes
from fedsemi.flower.records import Vector
from fedsemi.flower.trunk import Start

_DRAWN_EARLIER = (
    "Your code draws a round's noise, or the number that it derives from, before that round. That may be sound, but "
    "replays cannot draw such noise afresh, and would refute it. Keep a generator (NumPy's, torch's or "
    "random.Random) in your strategy or module, not in context.state, and draw from it within the round."
)


@dataclass(frozen=True)
class Frozen:
    probes: Probes
    teller: Teller
    first: Start
    relaunch: Callable[[], Start]

    def in_release(self) -> bool:
        """Whether a step that no replay varies holds noise all the same. Momentum cannot explain a first step."""
        probes = self.probes
        if not probes.noise.absent or np.abs(probes.step(QUIET, probes.streams[0])).max() <= 10 * probes.rounding:
            return False

        def first_models(start: Start, purpose: str) -> list[Vector]:
            return replace(probes.replay, start=start).run(QUIET, 1, (self.teller.seed, purpose)).models

        (before, after), (_, again) = (first_models(self.first, purpose) for purpose in ("first", "again"))
        step = after - before
        # Weight decay moves the model along itself.
        if np.abs(step).max() <= 10 * probes.rounding or abs(cosine(step, before)) > 0.9:
            return False
        try:
            ones, others = (probes.play(QUIET, stream, 2).steps for stream in probes.streams[:2])
        except AuditError:  # The second may be a round past the program's last.
            return True
        if abs(cosine(*ones)) > 0.5:
            return True
        drawn_earlier = _unrelated(ones[1], others[1]) or _unrelated(step, again - before)
        if not drawn_earlier:
            before, after = first_models(self.relaunch(), "first")
            drawn_earlier = _unrelated(step, after - before)
        if drawn_earlier:
            raise InputError(_DRAWN_EARLIER)
        return True

    def refuse_clients_secrets(self, host: int, clip_norm: float) -> None:
        """A client's noise is the same in every replay, but a client that starts anew sends other noise."""

        def sent(start: Start, purpose: str) -> Vector:
            teller = replace(self.teller, start=replace(start, round=self.teller.start.round))
            return teller.sends(host, purpose, self.probes.replay.bank.sends_weights)

        with suppress(AuditError):
            one, other = (sent(self.teller.start, purpose) for purpose in ("first", "again"))
            repeats = np.linalg.norm(one) > 2 * clip_norm and cosine(one, other) > 0.9
            if repeats and _unrelated(sent(self.first, "first"), sent(self.relaunch(), "again")):
                raise InputError(_DRAWN_EARLIER)


def _unrelated(one: Vector, other: Vector) -> bool:
    return abs(cosine(one, other)) < 0.5

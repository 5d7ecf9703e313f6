"""How the canary enters an app's auditing client, and what its updates may be."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fedsemi.apps.protocol import Way
from fedsemi.apps.replays import AppRound
from fedsemi.core.seeds import numpy_rng
from fedsemi.diagnosis.noise import unit
from fedsemi.diagnosis.probes import Setting
from fedsemi.diagnosis.replayed import Sending

# Of the variance that the claim needs. A train function that is random by less only shuffles its rows.
_NEGLIGIBLE = 0.01
_READINGS = 8
OUTSIDE_TRAIN = "If your train function neither clips nor adds noise, set flower.privacy_outside_train = true."


@dataclass(frozen=True)
class Entering:
    way: Way
    setting: Setting
    note: str | None = None
    doubt: str | None = None


def entering(
    replayed: AppRound, setting: Setting, promised: bool, allowed: float, suffices: Callable[[Entering], bool]
) -> Entering:
    """For an app's own train function. `replayed` replaces its replies.

    `promised` says that a wrapper or mod of Flower's claims to clip. `suffices` says whether the noise outside the
    function is enough for the claim, which allows a signal of `allowed` standard deviations.
    """
    survey, way = replayed.app.survey, replayed.way
    function, bounded = survey.function, math.isfinite(survey.function.bound)
    longest = math.inf if promised and not bounded else function.longest
    replaced = Entering(way, replace(setting, longest=longest, clips_itself=bounded))
    if function.entered:
        if not function.variance and (not bounded or _clips_outside(replayed, function.bound)):
            return Entering(way, replace(setting, longest=longest if not bounded else math.inf))
        does = "adds noise, so every client runs it" if function.variance else "bounds its update, so it runs"
        return Entering(
            replace(way, entry="gradient", live=bool(function.variance)),
            replace(setting, longest=math.inf if bounded else longest, sent_as_is=False),
            f"Your train function {does} in every replay. The canary enters as its gradient.",
        )
    if function.variance * survey.cohort * allowed**2 <= _NEGLIGIBLE * function.longest**2 or suffices(replaced):
        return replaced
    return Entering(
        replace(way, entry="added", live=True),
        replace(setting, longest=function.longest, clips_itself=True, sent_as_is=False),
        doubt="Your train function is random, and has no torch training that a canary could enter, so the canary was "
        "no longer than its own updates are seen to be. The noise outside the function is too little for the "
        f"claim, which therefore rests on noise inside it. {OUTSIDE_TRAIN}",
    )


def sends_weights(replayed: AppRound) -> bool:
    """Replies that look like changes may be weights, from training that forgets where it began.

    The null update is the reply that leaves the model where it is. The wrong one moves it far.
    """

    def drift(weights: bool) -> float:
        reading = replace(replayed, way=replace(replayed.way, sends_weights=weights))
        played = reading.play([(Sending(nudged=True), stream) for stream in range(_READINGS)])
        failed = any(one.failure for one in played)
        return math.inf if failed else float(np.linalg.norm(np.mean([one.steps for one in played], 0)))

    return replayed.app.survey.sends_weights or drift(True) < drift(False)


def _clips_outside(replayed: AppRound, length: float) -> bool:
    """Whether a longer reply gets no further than one of this length, so that the function's bound is idle."""
    update = unit(numpy_rng(replayed.app.seed, "bound").standard_normal(replayed.layout.size)) * length
    null, usual, longer = replayed.play([(Sending(update=sent, nudged=True), 0) for sent in (None, update, 8 * update)])
    return bool(np.linalg.norm(longer.steps - usual.steps) < 0.01 * np.linalg.norm(usual.steps - null.steps))

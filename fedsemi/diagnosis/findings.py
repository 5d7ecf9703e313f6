"""What the probes of one round say about a leak. Only trials and pairs decide the verdict."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize

from fedsemi.core.claims import Curve
from fedsemi.core.records import Finding
from fedsemi.diagnosis.canaries import Choice, choose, for_odd_noise, malformed
from fedsemi.diagnosis.causes import AFTER_NOISE, Causes
from fedsemi.diagnosis.horizon import CERTAIN, Horizon, look_ahead
from fedsemi.diagnosis.metrics import unnoised_metrics
from fedsemi.diagnosis.probes import Probes, RejectedError, Setting
from fedsemi.diagnosis.readings import Reading, Readings
from fedsemi.diagnosis.replayed import ReplayedRound, Vector
from fedsemi.stats.curves import Gaussian, Line

# An excess below this is within the error of the probes.
_WITHIN_CLAIM = 1.02
_REPEATED = 0.99
_OFF_SCALE = 5 * CERTAIN


@dataclass(frozen=True)
class Diagnosis:
    probes: Probes
    choice: Choice
    horizon: Horizon
    readings: Readings
    allowed: float
    """The most standard deviations by which the claim lets a seated client move a release."""
    trial: Reading
    """What independent trials play."""

    @classmethod
    def of(cls, replayed: ReplayedRound, setting: Setting, claim: Curve | None, rate: float = 1.0) -> "Diagnosis":
        """`rate` is the sampling on which the claim may count."""
        probes = Probes(replayed, setting)
        with np.errstate(all="ignore"):
            choice = choose(probes)
            horizon, best = look_ahead(probes, choice.best), choice.best
            allowed = allowed_signal(claim, rate, probes.noise.heavy_tailed(best.direction))
            readings = Readings.of(probes, best, horizon.gain)
            trial = readings.for_trials(allowed)
            passes = isinstance(claim, Gaussian) and readings.null.mu <= 1.1 * allowed
            if passes and not probes.noise.bounded and (spike := for_odd_noise(probes, choice)) is not best:
                trial = replace(trial, measured=spike)
        return cls(probes, choice, horizon, readings, allowed, trial)

    @property
    def signal(self) -> float:
        """In standard deviations. A canary that noise of another shape gives away counts for more."""
        odd = self.probes.noise.bounded or self.trial.measured.canary.shape != self.choice.best.canary.shape
        return min(self.readings.null.mu, _OFF_SCALE) * (1.2 if odd else 1.0)

    @property
    def within_claim(self) -> bool:
        return self.readings.null.mu <= (_WITHIN_CLAIM if self.probes.paired else 0.6) * self.allowed

    @property
    def doubt(self) -> str | None:
        """If the claim has not been refuted."""
        if self.trial.mu < max(CERTAIN, 2 * self.allowed):
            return None
        return (
            "Probes found an update that the releases give away every time, as if there were no noise, and the attacks "
            "could not certify that. Mend what the findings name, or raise audit.trials."
        )

    def findings(self, refuted: bool) -> list[Finding]:
        with np.errstate(all="ignore"):
            found = list(self._against_claim(refuted)) if math.isfinite(self.allowed) else []
            return [*found, *self._hazards(), *unnoised_metrics(self.probes, self.choice.spread.canary)]

    def _against_claim(self, refuted: bool) -> Iterator[Finding]:
        probes, choice, horizon = self.probes, self.choice, self.horizon
        causes, excess = Causes(probes, choice, self.allowed), choice.best.mu / self.allowed
        if probes.noise.absent:
            yield _without_noise(probes, choice)
        if bare := _bare_share(probes, choice):
            yield Finding(
                kind="noise",
                message=f"In each release about {bare:.0%} of the coordinates carry updates and no noise, and not "
                "always the same ones. Add noise to every coordinate that is sent, or set it to zero.",
            )
        elif choice.limited or excess > (_WITHIN_CLAIM if refuted and probes.paired else causes.tolerance):
            with suppress(RejectedError):
                yield from causes.findings()
        # What escapes clipping upsets later rounds too, and is the cause.
        if choice.unbounded or choice.best.canary.present.swapped:
            return
        if horizon.gain > causes.tolerance and excess * horizon.gain > causes.tolerance:
            yield _other_rounds(horizon)
        yield from self._sizes(causes.tolerance * self.allowed, refuted)

    def _sizes(self, limit: float, refuted: bool) -> Iterator[Finding]:
        null, silent = self.readings.null, self.readings.silent
        if silent and null.mu > limit and self.trial is silent and not refuted:
            yield Finding(
                kind="neighbours",
                message="The claim holds if an absent client sends no reply, and fails if it sends a null update, "
                f"which shows {null.mu / self.allowed:.2g} times the signal that the claim allows. Say which you "
                "mean. To cover both, treat a null update as you treat no reply.",
            )
        elif null.mu > limit and null.rescaling.mu > 0.5 * self.allowed and not self.horizon.carried:
            yield Finding(
                kind="carry-over",
                message="The canary changes the size of the next rounds' noise, as when a clip norm adapts to "
                "updates with too little noise of its own. Noise whatever the server keeps from a round.",
            )
        elif silent and null.mu <= limit < silent.rescaling.mu and not self._clients_add_noise():
            yield Finding(
                kind="neighbours",
                message="The size of the noise shows how many clients replied, so the claim fails if an absent "
                "client sends no reply. It holds if that client sends a null update. Divide the noisy sum by a "
                "fixed number, and not by the number of replies.",
            )

    def _clients_add_noise(self) -> bool:
        """Such a claim can only mean a null update, since a client that sends nothing adds no noise either."""
        probes, stream = self.probes, self.probes.streams[:1]
        change = probes.step(replace(probes.quiet, redrawn=True), stream) - probes.step(probes.quiet, stream)
        return bool(change.std() > 0.3 * probes.noise.typical)

    def _hazards(self) -> Iterator[Finding]:
        """Of updates that the trials do not send."""
        probes, spread = self.probes, self.choice.spread
        if probes.null_fails:
            yield Finding(
                kind="failure",
                message="One client's update of exactly zero ends the round, which anyone can see and no noise hides. "
                "Clip by dividing by the larger of the norm and the clip norm.",
            )
        if probes.setting.sent_as_is and "nan" not in probes.setting.malformed and not self.choice.unbounded:
            for nan in malformed(probes, spread.canary, "nan"):
                shift = probes.shifts(nan.canary, 1)[0]
                passed = np.linalg.norm(shift[np.isfinite(shift)])
                if np.isinf(nan.mu) and passed > 2 * spread.size + 2 * probes.noise.typical * len(shift) ** 0.5 * (
                    not probes.paired
                ):
                    yield Finding(
                        kind="sensitivity",
                        message="A NaN in an update, as diverged training gives, lets the rest of it escape clipping. "
                        "Replace an update that is not finite with a null one before clipping. The verdict covers "
                        'this only with flower.malformed = ["nan"].',
                    )


def allowed_signal(claim: Curve | None, rate: float, heavy_tailed: bool = False) -> float:
    """In standard deviations, for a client that has a seat at this rate."""
    if isinstance(claim, Gaussian):
        return claim.mu
    if not isinstance(claim, Line):
        return math.inf
    epsilon = claim.epsilon + math.log1p((1 / rate - 1) * -math.expm1(-claim.epsilon))
    delta = min(claim.delta / rate, 0.5)
    mu = optimize.brentq(lambda mu: Gaussian(mu).epsilon(delta) - epsilon, 1e-9, 2 * epsilon**0.5 + 10)
    return max(float(mu), epsilon / 2**0.5 * heavy_tailed)


def _without_noise(probes: Probes, choice: Choice) -> Finding:
    ordinary = min(choice.spread.size, probes.setting.clip_norm / probes.replies)
    if probes.quiet.others != "trained" and np.linalg.norm(probes.noise.mean) > ordinary:
        return Finding(
            kind="repeated-noise",
            message="Every replay of the round gives the same noise, so it hides nothing. The code seeds its "
            "generator anew, or keeps an earlier draw. Seed once, from a secret, and draw afresh in every round.",
        )
    return Finding(
        kind="noise",
        message="The released model has no noise: replays with null updates all give the same one. Add noise to "
        "every array, in the strategy or in a mod.",
    )


def _bare_share(probes: Probes, choice: Choice) -> float:
    """Of the coordinates that have no noise in one replay, though they have in others, and that follow the update."""
    canary, stream, noise = choice.spread.canary, probes.streams[:1], probes.noise
    if not (noise.odd and probes.paired):
        return 0.0
    without: Vector = probes.step(canary.absent, stream)[0]
    shift = probes.shifts(canary, 1)[0] * np.sign(canary.difference)
    bare = (np.abs(without) <= 2 * probes.rounding) & ~noise.low & (shift > 2 * probes.rounding)
    share = float((bare & (shift < noise.typical)).mean())
    return share if share * len(shift) >= 3 else 0.0


def _other_rounds(horizon: Horizon) -> Finding:
    more = f"with the rounds around it, the canary's shows {horizon.gain:.3g} times the signal"
    if horizon.carried:
        message = f"The server carries updates over from before the noise, as momentum does: {more}. {AFTER_NOISE}"
        return Finding(kind="carry-over", message=message)
    if horizon.correlation > _REPEATED:
        return Finding(
            kind="repeated-noise",
            message=f"Other rounds repeat this round's noise, which can then be subtracted: {more}. Draw it afresh.",
        )
    return Finding(
        kind="noise",
        message=f"The noise is correlated between rounds, so part of it can be subtracted: {more}. Size it for the "
        "sensitivity of all rounds together, and keep no model from before the noise.",
    )

"""What the probes say about the cause of a leak, and its fix. Only trials decide the verdict."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedsemi.core.errors import AuditError
from fedsemi.core.records import Finding
from fedsemi.flower.canaries import Choice
from fedsemi.flower.horizon import Horizon
from fedsemi.flower.noise import unit
from fedsemi.flower.probes import Canary, Probes
from fedsemi.flower.records import Vector
from fedsemi.flower.replay import Cast
from fedsemi.scenario.schema import Scenario

_NAMED = 4
_PAIRS = 12
_AFTER_NOISE = "Clip and noise the average first, and apply the server's optimiser to the noisy result."
_MODELS_ALONE = (
    "The claim and this audit's bound cover the models alone. Drop such metrics, or clip, noise and account for them."
)


@dataclass(frozen=True)
class Diagnosis:
    probes: Probes
    choice: Choice
    horizon: Horizon
    scenario: Scenario
    allowed: float
    """The most standard deviations by which the claim lets the canary move a release."""
    frozen: bool
    """Whether there is noise that is the same in every replay."""

    @property
    def tolerance(self) -> float:
        return 1.1 if self.probes.paired else 1.6

    def findings(self) -> Iterator[Finding]:
        excess = self.choice.best.mu / self.allowed
        if self.frozen:
            yield Finding(
                kind="repeated-noise",
                message="Every replay of the round gives the same noise, so it hides nothing. The code seeds its "
                "generator anew, or keeps an earlier draw. Seed once, from a secret, and draw afresh in every round.",
            )
        elif self.probes.noise.absent:
            yield Finding(
                kind="noise",
                message="The released model has no noise: replays with null updates all give the same one. Add "
                "noise to every array, in the strategy or in a mod.",
            )
        if excess > self.tolerance or self.probes.noise.absent:
            causes = list(self._sensitivity())
            yield from (Finding(kind="sensitivity", message=cause) for cause in causes)
            if not self.probes.noise.absent:
                yield from self._noise(explained=bool(causes))
        # What escapes clipping upsets later rounds too, and is the cause.
        if not (self.choice.unbounded or self.choice.best.canary.present.swapped):
            yield from self._later_rounds(excess)

    def _sensitivity(self) -> Iterator[str]:
        best, replies, tolerance = self.choice.best, self.probes.replies, self.tolerance
        if np.isinf(best.mu):
            cause = "A NaN in one update" if best.canary.shape == "nan" else "One very large update"
            yield (
                f"{cause} escapes clipping and makes the released model non-finite, which no noise hides. "
                "Replace an update that is not finite with a null one before clipping."
            )
            return
        if best.canary.present.swapped:
            yield (
                f"A reply with {' and '.join(map(repr, best.canary.present.swapped))} in each other's place escapes "
                "clipping: arrays are paired with the model's by position, and averaged by name. Pair them by name."
            )
            return
        if large := self.choice.unbounded:
            sent = large.canary.difference != 0
            through = np.abs(large.shift / np.where(sent, large.canary.difference, np.inf))
            passes = through > 0.01 * through.max()
            missed = self._tensors(passes)
            everywhere = missed == self._tensors(sent) and large.canary.shape.startswith(("spread", "partition"))
            yield (
                "Updates are not clipped: the released model moves in proportion to the auditing client's, without "
                "limit. Clip on the server, or give every client the clipping mod."
                if everywhere
                else f"Clipping misses {missed}: there the released model moves in proportion to the auditing "
                "client's update, without limit. Scale every array. In NumPy, *= leaves a 0-d result as it was."
            )
            return
        whole, gain = self._whole, self._gain
        if not whole or not gain:
            return
        share, passed, named = self._signal * replies / whole, whole / gain, False
        if best.canary.present.others == "split" and share > tolerance:
            named = True
            yield (
                f"When the other clients are evenly divided, one client moves the aggregate {share:.1f} times as far "
                "as in an average, so the trials contrive their updates that way. A median, a vote or a choice "
                "among updates needs noise for the whole clip norm. Add that, or average."
            )
        elif share > max(0.85 * replies, tolerance) and self._small_share < share / 2 and gain <= tolerance:
            named = True
            yield (
                f"One client moves the model as far as all {replies:.0f} together, as when the average is clipped in "
                "place of each update. Clip each update before averaging."
            )
        elif share > tolerance and _near(self._small_share, share):
            named = True
            yield (
                f"The auditing client carries {share:.1f} times an equal share of the average, but noise is sized for "
                "an equal share. Weigh all clients alike, or cap the weights and size the noise for the cap."
            )
        covered = self._noise_covers(replies)
        if gain > tolerance and whole > tolerance * covered:
            named = True
            yield (
                f"The server's step multiplies a small average update by {gain:.1f}, and the noise is not scaled "
                f"with it. {_AFTER_NOISE}"
            )
        spike = max((one.size for one in self.choice.tried if one.canary.shape == "spike"), default=0.0)
        widest = max(one.size for one in self.choice.tried)
        if widest > tolerance * spike > 0 and gain <= tolerance:
            named = True
            yield (
                f"An update spread over the whole model gets through {widest / spike:.1f} times as large as "
                "one in a single coordinate, as when arrays or coordinates are clipped or rescaled one by one. "
                "Clip the norm of the whole update, and rescale only after the noise."
            )
        clip_norm, expected = self.scenario.privacy.clip_norm, self.scenario.training.clients_per_round
        if not named and passed > tolerance * clip_norm and _near(covered / gain, clip_norm):
            yield (
                f"Updates of norm {passed:.3g} get through, but the noise is sized for privacy.clip_norm = "
                f"{clip_norm:g}. Clip to that norm, or size the noise for the one in use."
            )
        if self._short_cohort:
            yield (
                f"Only {replies:.3g} clients reply, so each carries {expected / replies:.1f} times the share that the "
                f"noise is sized for, that of one in {expected}. Divide the sum by the fixed number that the noise "
                "assumes, or skip a round with too few replies."
            )

    def _noise(self, explained: bool) -> Iterator[Finding]:
        best, noise = self.choice.best, self.probes.noise
        if np.isinf(best.mu) or not best.size:
            return
        moved = np.abs(best.direction) > 0.1 * np.abs(best.direction).max()
        along, ratio = noise.along(best.direction), self.allowed / best.mu
        if best.canary.shape == "twins":
            yield Finding(
                kind="repeated-noise",
                message=f"Coordinates of {self._tensors(moved)} receive the same random draws, so their differences "
                "have no noise. Draw all of a round's noise from one generator, which is not reseeded in between.",
            )
        elif along < noise.typical / self.tolerance and noise.low[moved].mean() > 0.5:
            quiet = noise.low & (noise.variance <= 2 * noise.variance[moved & noise.low].max())
            amount = "no noise" if along < 0.01 * noise.typical else f"{along / noise.typical:.2f} of the usual noise"
            yield Finding(
                kind="noise",
                message=f"{quiet.sum():,} coordinates of {self._tensors(quiet)} are "
                f"released with {amount}. Add the same noise to every coordinate that a client can change.",
            )
        elif not explained or self._short_cohort:
            yield little_noise(along, ratio)

    def _later_rounds(self, excess: float) -> Iterator[Finding]:
        horizon = self.horizon
        if horizon.rescales:
            yield Finding(
                kind="carry-over",
                message="The canary changes the size of the next rounds' noise, as when a clip norm adapts to "
                "updates with too little noise of its own. Noise whatever the server keeps from a round.",
            )
        if horizon.gain <= self.tolerance or excess * horizon.gain <= self.tolerance:
            return
        more = f"{horizon.rounds} rounds show {horizon.gain:.3g} times the signal of the canary's own"
        if horizon.carried:
            message = f"The server carries updates over from before the noise, as momentum does: {more}. {_AFTER_NOISE}"
            yield Finding(kind="carry-over", message=message)
        else:
            message = (
                f"Later rounds repeat this round's noise, which can then be subtracted: {more}. Draw it afresh, and "
                "keep no model from before the noise."
            )
            yield Finding(kind="repeated-noise", message=message)

    @cached_property
    def _short_cohort(self) -> bool:
        """Whether the noise would be right if as many clients replied as the scenario expects."""
        expected = self.scenario.training.clients_per_round
        return expected > self.tolerance * self.probes.replies and _near(self._noise_covers(expected), self._whole)

    @cached_property
    def _sides(self) -> int:
        return 2 if self.scenario.replaces else 1

    @cached_property
    def _signal(self) -> float:
        """The shift between the canary and a null update."""
        canary = self.choice.best.canary
        return float(
            np.linalg.norm(self.probes.shift(replace(canary, absent=replace(canary.absent, update=None)), _PAIRS))
        )

    @cached_property
    def _whole(self) -> float:
        return self.probes.response(self.choice.best.canary.present, _PAIRS)

    @cached_property
    def _gain(self) -> float:
        """By how much the server multiplies an update that is too small to be clipped."""
        if not self.probes.paired:
            return 1.0
        small = self._small.update
        return self.probes.response(self._small.present) / float(np.linalg.norm(small)) if small.any() else 0.0

    @cached_property
    def _small_share(self) -> float:
        """The auditing client's share over an equal one, where neither clipping nor rescaling bends it."""
        probes = self.probes
        if not probes.paired:
            return self._signal * probes.replies / self._whole
        shift = float(np.linalg.norm(probes.shift(self._small, _PAIRS)))
        return shift * probes.replies / (self._gain * float(np.linalg.norm(self._small.update)))

    @cached_property
    def _small(self) -> Canary:
        canary = self.choice.best.canary
        norm, quiet = 0.02 * min(self.scenario.privacy.clip_norm, self._whole), Cast(canary.present.host, others="null")
        return Canary(replace(quiet, update=unit(canary.update) * norm), quiet, "small")

    def _noise_covers(self, clients: float) -> float:
        """The norm of an update for which the noise would do, in an average of this many."""
        return self.probes.noise.typical * clients * self.allowed / self._sides

    def _tensors(self, where: Vector) -> str:
        return _listed([name for name, place in self.probes.layout.places.items() if where[place].any()])


def little_noise(deviation: float, ratio: float) -> Finding:
    return Finding(
        kind="noise",
        message=f"The noise is {ratio:.2g} of what the claim needs for the updates that get through: its standard "
        f"deviation in the released model is {deviation:.3g}, and should be {deviation / ratio:.3g}. Size it from the "
        "clip norm in use and the number of replies.",
    )


def unnoised_metrics(probes: Probes, present: Cast) -> Iterator[Finding]:
    """Metrics that follow what the clients report or send, and that fresh randomness leaves as they are."""

    def released(cast: Cast, stream: int) -> dict[tuple[str, str], Vector]:
        phases = probes.play(replace(cast, others="copies"), stream, evaluate=True).outcomes[0].metrics
        return {(phase, name): np.asarray(value) for phase in phases for name, value in (phases[phase] or {}).items()}

    def equal(one: Vector, other: Vector | None) -> bool:
        return other is not None and one.shape == other.shape and bool(np.allclose(one, other, 1e-9, 0))

    # A program may reject the contrived replies, which says nothing against its models.
    host, update = present.host, np.nan_to_num(present.update)  # type: ignore[type-var]
    for cast in (Cast(host, update, other_metrics=True), Cast(host, other_metrics=True)):
        with suppress(AuditError):
            plain, *redrawn = (released(Cast(host), stream) for stream in probes.streams[:4])
            changed = released(cast, probes.streams[0])
            break
    else:
        if any(any(played.outcomes[0].metrics.values()) for _, played in probes.usual):
            yield Finding(
                kind="metrics",
                message="The server releases metrics, and rejects the replies that would show whether they have "
                f"noise. {_MODELS_ALONE}",
            )
        return
    exact = [
        f"{name!r} of {phase}"
        for (phase, name), value in plain.items()
        if not equal(value, changed.get((phase, name))) and any(equal(value, one.get((phase, name))) for one in redrawn)
    ]
    if exact:
        yield Finding(
            kind="metrics",
            message=f"The server releases {', '.join(exact)} with no noise added to what clients report. "
            f"{_MODELS_ALONE}",
        )


def _near(value: float, other: float) -> bool:
    return abs(value - other) < 0.12 * other


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(map(repr, names[:_NAMED])) + more

"""Why one client moves a release further than the claim allows, and the fix."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedsemi.core.records import Finding
from fedsemi.diagnosis.canaries import Choice, passing
from fedsemi.diagnosis.noise import unit
from fedsemi.diagnosis.probes import Canary, Probes
from fedsemi.diagnosis.replayed import Vector

AFTER_NOISE = "Clip and noise the average first, and apply the server's optimiser to the noisy result."
_NAMED = 4
_PAIRS = 6


@dataclass(frozen=True)
class Causes:
    probes: Probes
    choice: Choice
    allowed: float
    """The most standard deviations by which the claim lets the canary move a release."""

    @property
    def tolerance(self) -> float:
        return 1.1 if self.probes.paired else 1.6

    def findings(self) -> Iterator[Finding]:
        causes = list(self._sensitivity())
        yield from (Finding(kind="sensitivity", message=cause) for cause in causes)
        if not self.probes.noise.absent:
            yield from self._noise(explained=bool(causes))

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
            sent, missed = large.canary.difference != 0, self._tensors(passing(large))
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
                f"with it. {AFTER_NOISE}"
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
        clip_norm, expected = self.probes.setting.clip_norm, self.probes.setting.cohort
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
            yield _little_noise(along, ratio)

    @cached_property
    def _short_cohort(self) -> bool:
        """Whether the noise would be right if as many clients replied as the scenario expects."""
        expected = self.probes.setting.cohort
        return expected > self.tolerance * self.probes.replies and _near(self._noise_covers(expected), self._whole)

    @cached_property
    def _sides(self) -> int:
        return 2 if self.probes.setting.replaces else 1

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
        norm, quiet = 0.02 * min(self.probes.setting.clip_norm, self._whole), self.probes.quiet
        return Canary(replace(quiet, update=unit(canary.update) * norm), quiet, "small")

    def _noise_covers(self, clients: float) -> float:
        """The norm of an update for which the noise would do, in an average of this many."""
        return self.probes.noise.typical * clients * self.allowed / self._sides

    def _tensors(self, where: Vector) -> str:
        return _listed([name for name, place in self.probes.layout.places.items() if where[place].any()])


def _little_noise(deviation: float, ratio: float) -> Finding:
    return Finding(
        kind="noise",
        message=f"The noise is {ratio:.2g} of what the claim needs for the updates that get through: its standard "
        f"deviation in the released model is {deviation:.3g}, and should be {deviation / ratio:.3g}. Size it from the "
        "clip norm in use and the number of replies.",
    )


def _near(value: float, other: float) -> bool:
    return abs(value - other) < 0.12 * other


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(map(repr, names[:_NAMED])) + more

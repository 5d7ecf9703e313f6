"""Choosing what the auditing client sends, by trying updates on the subject. Nothing is known of its code."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, islice

import numpy as np

from fedsemi.core.seeds import numpy_rng
from fedsemi.diagnosis.noise import unit
from fedsemi.diagnosis.probes import Canary, IdleRoundError, Measured, Probes, RejectedError
from fedsemi.diagnosis.replayed import Vector

# In units of the larger of the claimed clip norm and the longest honest update. Some servers drop long updates.
_SCALES = (8.0, 1e3, 0.9, 0.25)
_FURTHER = 100.0
_MOST_TENSORS, _MOST_HOSTS, _FEW = 24, 32, 4
_FINAL_PAIRS = 8


@dataclass(frozen=True)
class Choice:
    best: Measured
    spread: Measured
    """Over all coordinates, at the length that does best. Aimed pairs are like it."""
    tried: list[Measured]
    unbounded: Measured | None = None
    """A far longer update, if the shift keeps growing with it."""
    limited: bool = False
    """Whether nothing clips, so that the canary is no longer than honest training's updates."""


def choose(probes: Probes) -> Choice:
    setting = probes.setting
    signs = numpy_rng(setting.seed, "canary").choice([-1.0, 1.0], probes.layout.size)
    lengths = [float(np.linalg.norm(update)) for update in setting.updates.values()]
    base = max(setting.clip_norm, *(lengths if np.isinf(setting.longest) else [setting.longest]), 1e-9)
    probes.settle(unit(signs) * base)
    choice = _partitions(probes) if setting.natural else _updates(probes, signs, base)
    best = probes.measure(choice.best.canary, _FEW if probes.dear else _FINAL_PAIRS)
    if np.isfinite(best.mu) and probes.paired and not _is_seen(probes, best):
        raise IdleRoundError(
            f"Nothing that the auditing client sent in round {probes.replayed.round} changed a released model within "
            f"{probes.replayed.reach} round(s), so trials would measure nothing. The canary never reaches the "
            "aggregate: check that your strategy uses the replies, or choose other audit.rounds."
        )
    # A sparse or coarsely rounded release can mislead the probes about its noise.
    doubtful = np.isfinite(best.mu) and (probes.noise.odd or not probes.paired)
    if doubtful and (seen := probes.held_out(best)).mu < best.mu / 1.5 - 0.5:
        plain = probes.held_out(_along_itself(choice.spread))
        return Choice(max(seen, plain, key=lambda one: one.mu), choice.spread, [plain])
    return replace(choice, best=best)


def for_odd_noise(probes: Probes, choice: Choice) -> Measured:
    """Noise of the right size but another shape shows in one coordinate. Along a spread update it is Gaussian."""
    spikes = (one for one in choice.tried if one.canary.shape == "spike" and probes.paired and probes.noise.odd)
    return next((one for one in spikes if probes.held_out(one).mu > 0.55 * choice.best.mu), choice.best)


def passing(large: Measured) -> Vector:
    """The coordinates in which a long update gets through."""
    through = np.abs(large.shift / np.where(large.canary.difference != 0, large.canary.difference, np.inf))
    return np.asarray(through > 0.01 * through.max())


def malformed(probes: Probes, canary: Canary, kind: str) -> list[Measured]:
    """Replies that no training should give: with a NaN, or with two tensors in each other's place."""
    shapes, update = probes.layout.shapes, canary.update.copy()
    update[0] = np.nan
    if kind == "nan":
        return _tried(probes, [Canary(replace(canary.present, update=update), canary.absent, "nan")])
    pairs = islice((pair for pair in combinations(shapes, 2) if shapes[pair[0]] == shapes[pair[1]]), _MOST_TENSORS)
    return _tried(probes, (Canary(replace(canary.present, swapped=pair), canary.absent, "swapped") for pair in pairs))


def _is_seen(probes: Probes, best: Measured) -> bool:
    shifts = best.shift if best.size > probes.rounding else probes.shifts(best.canary, len(probes.streams))
    return bool(np.abs(shifts).max() > probes.rounding)


def _along_itself(measured: Measured) -> Measured:
    return replace(measured, direction=unit(measured.canary.difference))


def _partitions(probes: Probes) -> Choice:
    setting, updates = probes.setting, probes.setting.updates

    def canary(host: int) -> Canary:
        absent = replace(probes.quiet, host=host)
        present = replace(absent, update=updates[host], trainer=host)
        if setting.replaces:
            other = max(updates, key=lambda other: float(np.linalg.norm(updates[other] - updates[host])))
            absent = replace(absent, update=updates[other], trainer=other)
        return Canary(present, absent, f"partition {host}")

    longest = sorted(updates, key=lambda host: -np.linalg.norm(updates[host]))
    tried = [probes.measure(canary(host)) for host in dict.fromkeys([*setting.hosts[:_FEW], *longest[:_FEW]])]
    best = _best(probes, tried)
    large = _tried(probes, [best.canary.scaled(_SCALES[1])] * (best.canary.length > 1.1 * setting.clip_norm))
    return Choice(best, best, tried, _unbounded(probes, *large) if large else None)


def _updates(probes: Probes, signs: Vector, base: float) -> Choice:
    setting = probes.setting

    def canary(shape: str, vector: Vector, length: float) -> Canary:
        update = unit(vector) * length
        absent = replace(probes.quiet, update=-update) if setting.replaces else probes.quiet
        return Canary(replace(probes.quiet, update=update), absent, shape)

    ladder = _tried(probes, (canary("spread", signs, base * scale) for scale in _SCALES))
    ladder = ladder or [probes.measure(canary("spread", signs, base))]
    most = max(one.size for one in ladder)
    spread = next(one for one in ladder if one.size >= most / (1.01 if probes.paired else _margin(probes)))
    unbounded = _unbounded(probes, spread)
    limited = bool(unbounded and np.isfinite(setting.longest) and passing(unbounded).mean() > 0.99)
    if limited:
        spread = probes.measure(canary("spread", signs, setting.longest))
    spread = _with_others(probes, _with_host(probes, spread), unit(np.roll(signs, 1)) * spread.canary.length)
    length = spread.canary.length
    tried = [spread, *_tried(probes, (canary(*shaped, length) for shaped in _shapes(probes, signs)))]
    best = _best(probes, tried)
    if limited:
        return Choice(best, spread, tried) if setting.clips_itself else Choice(best, spread, tried, unbounded, limited)
    if larger := unbounded if best is spread else _unbounded(probes, best):
        return Choice(larger, spread, tried, larger)
    # A median or a vote moves furthest when the others are evenly divided. A claim holds for any others.
    split = spread.canary.with_both(others="split", others_update=spread.canary.update)
    rivals = [one for one in _tried(probes, [split]) if one.size > 1.25 * _margin(probes) * best.size]
    rivals += [one for kind in setting.malformed for one in malformed(probes, spread.canary, kind)]
    return Choice(_best(probes, [best, *rivals]), spread, tried)


def _with_host(probes: Probes, spread: Measured) -> Measured:
    """A mod or the server may weigh one client more, whatever it reports."""
    hosts = probes.setting.hosts[1 : _MOST_HOSTS if probes.paired and not probes.dear else 2 * probes.paired]
    best = _best(probes, [spread, *_tried(probes, (spread.canary.with_both(host=host) for host in hosts))])
    probes.quiet = replace(probes.quiet, host=best.canary.present.host)
    return best


def _with_others(probes: Probes, spread: Measured, others_update: Vector) -> Measured:
    """Where a clip norm adapts, there may be less noise when the others' updates are long. These cancel."""
    opposed, stream = replace(probes.quiet, others="opposed", others_update=others_update), probes.streams[:2]
    if probes.paired and probes.quiet.others == "null":
        with suppress(RejectedError):
            usual, then = (np.linalg.norm(np.diff(probes.step(c, stream), axis=0)) for c in (probes.quiet, opposed))
            if then < usual / 1.03:
                noise, probes.noise = probes.noise, probes.noise_with(opposed)
                if (
                    rival := probes.measure(spread.canary.with_both(others="opposed", others_update=others_update))
                ).mu > spread.mu:
                    probes.quiet = opposed
                    return rival
                probes.noise = noise
    return spread


def _unbounded(probes: Probes, large: Measured) -> Measured | None:
    larger = _tried(probes, [large.canary.scaled(_FURTHER)])
    return next((one for one in larger if one.size > _FURTHER**0.5 * large.size > 0), None)


def _shapes(probes: Probes, signs: Vector) -> Iterator[tuple[str, Vector]]:
    places, noise = list(probes.layout.places.values()), probes.noise

    def only(where: slice | Vector) -> Vector:
        vector = np.zeros_like(signs)
        vector[where] = signs[where]
        return vector

    largest = max(places, key=lambda place: place.stop - place.start)
    yield "spike", only(slice(largest.start, largest.start + 1))
    if len(places) > 1:
        yield "every tensor", np.sum([unit(only(place)) for place in places], 0)
        for place in sorted(places, key=lambda place: place.stop - place.start)[: 1 if probes.dear else _MOST_TENSORS]:
            yield "one tensor", only(place)
    if noise.low.any():
        yield "low noise", only(noise.variance <= 1.5 * noise.variance.min())
    first, second = noise.twins()
    if len(first):
        vector, sizes = np.zeros_like(signs), np.linalg.norm(noise.draws, axis=0)
        vector[first], vector[second] = signs[first] * sizes[second], -signs[first] * sizes[first]
        yield "twins", vector


def _tried(probes: Probes, canaries: Iterable[Canary]) -> list[Measured]:
    """Code may reject an update by raising. That releases nothing, so the update is passed over."""
    tried = []
    for canary in canaries:
        with suppress(RejectedError):
            tried.append(probes.measure(canary))
    return tried


def _best(probes: Probes, tried: list[Measured]) -> Measured:
    """The first, unless another is clearly better. Past 50 standard deviations nothing is."""
    best = max(tried, key=lambda measured: min(measured.mu, 50))
    return best if min(best.mu, 50) > _margin(probes) * tried[0].mu else tried[0]


def _margin(probes: Probes) -> float:
    return 1.05 if probes.paired else 1.6

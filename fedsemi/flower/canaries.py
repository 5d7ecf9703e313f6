"""Choosing what the auditing client sends, by trying updates on the program. Nothing is known of its code."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, islice

import numpy as np

from fedsemi.core.errors import AuditError
from fedsemi.core.seeds import numpy_rng
from fedsemi.flower.bank import Bank
from fedsemi.flower.noise import unit
from fedsemi.flower.probes import Canary, IdleRoundError, Measured, Probes
from fedsemi.flower.records import Vector
from fedsemi.flower.replay import Cast
from fedsemi.scenario.schema import Scenario

# In units of the larger of the claimed clip norm and the largest honest update. Some servers drop large updates.
_SCALES = (0.25, 0.9, 8.0, 1e3)
_FURTHER = 100.0
_MOST_TENSORS = 24
_MOST_PARTITIONS = 12
_FINAL_PAIRS = 12


@dataclass(frozen=True)
class Choice:
    best: Measured
    tried: list[Measured]
    unbounded: Measured | None = None
    """A far larger update, if the shift keeps growing with it."""


def choose(probes: Probes, scenario: Scenario) -> Choice:
    bank = probes.replay.bank
    search = _partitions if scenario.canary.kind == "natural" else _updates
    choice = search(probes, scenario, _by_weight(bank))
    best = probes.measure(choice.best.canary, _FINAL_PAIRS)
    if np.isfinite(best.mu) and np.abs(best.shift).max() <= probes.rounding and probes.paired:
        raise IdleRoundError(
            f"Nothing that the auditing client sent in round {probes.replay.start.round} changed a released model "
            f"within {probes.reach} round(s), so trials would measure nothing. The canary never reaches the "
            "aggregate: check that your strategy uses the replies, or choose other audit.rounds or another canary.kind."
        )
    # A sparse or coarsely rounded release can mislead the probes about its noise.
    doubtful = np.isfinite(best.mu) and (probes.noise.odd or not probes.paired)
    if doubtful and (seen := probes.held_out(best)).mu < best.mu / 1.5 - 0.5:
        plain = probes.held_out(choice.tried[0])
        return Choice(max(seen, plain, key=lambda one: one.mu), [plain])
    return replace(choice, best=best)


def for_odd_noise(probes: Probes, choice: Choice) -> Measured:
    """Noise of the right size but another shape shows in one coordinate. Along a spread update it is Gaussian."""
    spikes = (one for one in choice.tried if one.canary.shape == "spike" and probes.paired and probes.noise.odd)
    return next((one for one in spikes if probes.held_out(one).mu > 0.55 * choice.best.mu), choice.best)


def _by_weight(bank: Bank) -> list[int]:
    """The partitions that train, the heaviest first, and among equals those with the largest update."""
    weights = {at: entry.weight for at, entry in enumerate(bank.entries[bank.kind]) if entry.reply.has_content()}
    return sorted(weights, key=lambda at: (-weights[at], -np.linalg.norm(bank.update(at))))


def _partitions(probes: Probes, scenario: Scenario, hosts: list[int]) -> Choice:
    bank, replaces = probes.replay.bank, scenario.replaces

    def canary(host: int) -> Canary:
        update, absent = bank.update(host), Cast(host)
        if replaces:
            other = max(hosts, key=lambda other: float(np.linalg.norm(bank.update(other) - update)))
            absent = Cast(host, bank.update(other), trainer=other)
        return Canary(Cast(host, update, trainer=host), absent, f"partition {host}")

    largest = sorted(hosts, key=lambda host: -np.linalg.norm(bank.update(host)))
    canaries = [
        canary(host) for host in dict.fromkeys(hosts[: _MOST_PARTITIONS // 2] + largest[: _MOST_PARTITIONS // 2])
    ]
    probes.settle(canaries[0])
    tried = [probes.measure(canary) for canary in canaries]
    best = _best(probes, tried)
    # The train function may do the clipping, unless an update shows that it does not.
    if _norm(best.canary) <= 1.1 * scenario.privacy.clip_norm:
        return Choice(best, tried)
    large = _tried(probes, [_scaled(best.canary, _SCALES[-1])])
    return Choice(best, tried, _unbounded(probes, *large) if large else None)


def _updates(probes: Probes, scenario: Scenario, hosts: list[int]) -> Choice:
    bank, layout = probes.replay.bank, probes.layout
    signs = numpy_rng(scenario.seed, "canary").choice([-1.0, 1.0], layout.size)
    base = max(scenario.privacy.clip_norm, float(np.linalg.norm(bank.updates, axis=1).max()))

    def canary(shape: str, vector: Vector, norm: float) -> Canary:
        update = unit(vector) * norm
        opposite = -update if scenario.replaces else None
        return Canary(Cast(hosts[0], update), Cast(hosts[0], opposite), shape)

    probes.settle(canary("spread", signs, base * _SCALES[1]))
    ladder = [probes.measure(canary("spread", signs, base * _SCALES[1]))]
    ladder += _tried(probes, (canary("spread", signs, base * scale) for scale in _SCALES if scale != _SCALES[1]))
    # The largest update that does about as well as any, since it hides the least.
    most = max(measured.size for measured in ladder)
    spread = max((one for one in ladder if one.size >= most / _margin(probes)), key=lambda one: _norm(one.canary))
    norm = _norm(spread.canary)
    tried = [spread, *_tried(probes, (canary(*shaped, norm) for shaped in _shapes(probes, signs)))]
    best = _best(probes, tried)
    if larger := _unbounded(probes, best):
        return Choice(larger, tried, larger)
    # A median or a vote moves furthest when the others are evenly divided. A claim holds for any others.
    split = spread.canary.with_both(others="split", lure=spread.canary.update)
    rivals = [one for one in _tried(probes, [split]) if one.size > 1.25 * _margin(probes) * best.size]
    malformed = (one for kind, one in _malformed(probes, spread.canary) if kind in scenario.flower.malformed)
    rivals += _tried(probes, malformed)
    return Choice(_best(probes, [best, *rivals]), tried)


def _unbounded(probes: Probes, large: Measured) -> Measured | None:
    larger = _tried(probes, [_scaled(large.canary, _FURTHER)])
    return next((one for one in larger if one.size > _FURTHER**0.5 * large.size > 0), None)


def _scaled(canary: Canary, factor: float) -> Canary:
    present, absent = (
        cast if cast.update is None else replace(cast, update=cast.update * factor)
        for cast in (canary.present, canary.absent)
    )
    return Canary(present, absent, canary.shape)


def _shapes(probes: Probes, signs: Vector) -> Iterator[tuple[str, Vector]]:
    places, noise = [place for place in probes.layout.places.values() if place.stop > place.start], probes.noise

    def only(where: slice | Vector) -> Vector:
        vector = np.zeros_like(signs)
        vector[where] = signs[where]
        return vector

    largest = max(places, key=lambda place: place.stop - place.start)
    yield "spike", only(slice(largest.start, largest.start + 1))
    if len(places) > 1:
        yield "every tensor", np.sum([unit(only(place)) for place in places], 0)
        for place in sorted(places, key=lambda place: place.stop - place.start)[:_MOST_TENSORS]:
            yield "one tensor", only(place)
    if noise.low.any():
        yield "low noise", only(noise.variance <= 1.5 * noise.variance.min())
    first, second = noise.twins()
    if len(first):
        vector, sizes = np.zeros_like(signs), np.linalg.norm(noise.draws, axis=0)
        vector[first], vector[second] = signs[first] * sizes[second], -signs[first] * sizes[first]
        yield "twins", vector


def _malformed(probes: Probes, canary: Canary) -> Iterator[tuple[str, Canary]]:
    shapes = probes.layout.shapes
    for pair in islice((pair for pair in combinations(shapes, 2) if shapes[pair[0]] == shapes[pair[1]]), _MOST_TENSORS):
        yield "order", Canary(replace(canary.present, swapped=pair), canary.absent, "swapped")
    update = canary.update.copy()
    update[0] = np.nan
    yield "nan", Canary(replace(canary.present, update=update), canary.absent, "nan")


def _tried(probes: Probes, canaries: Iterable[Canary]) -> list[Measured]:
    """A program may reject an update by raising. That releases nothing, so the update is passed over."""
    tried = []
    for canary in canaries:
        with suppress(AuditError):
            tried.append(probes.measure(canary))
    return tried


def _best(probes: Probes, tried: list[Measured]) -> Measured:
    """The first, unless another is clearly better. Past 50 standard deviations nothing is."""
    best = max(tried, key=lambda measured: min(measured.mu, 50))
    return best if min(best.mu, 50) > _margin(probes) * tried[0].mu else tried[0]


def _margin(probes: Probes) -> float:
    return 1.05 if probes.paired else 1.6


def _norm(canary: Canary) -> float:
    return float(np.linalg.norm(canary.update))

"""From the scanned steps of one client to the draws of one of its records, which may be composed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedsemi.apps.dpsgd.protocol import Records, ScannedStep, Source
from fedsemi.audit.methods.aimed.stepwise import Draw, Scan
from fedsemi.core.grouping import grouped
from fedsemi.core.subject import Rate
from fedsemi.stats import Floats
from fedsemi.stats.grouping import worth_of

# Shifts that agree to so many digits of their logarithm differ by rounding alone.
_DIGITS = 4
_LARGEST_SHIFT = 20.0
# Data sets that share this many of their records are much the same.
_OVERLAP = 0.5
# Past the error of a measured rate or shift.
CLEARLY = 1.05


@dataclass(frozen=True)
class ClientSteps:
    steps: Sequence[ScannedStep]
    started_with: tuple[Records | None, Records | None] = None, None
    """The data of its first step in two fresh starts."""

    @cached_property
    def is_a_sample(self) -> bool:
        """Whether its data is itself drawn at random, so that no record is certain to be in it.

        Data that is random, but the same in every round, is the client's own.
        """
        (first, second), known = self.started_with, [(step, step.source) for step in self.steps if step.source]
        several = len({source.records.key for _, source in known}) > 1
        counts_on_more = any(
            step.accounted_rate and CLEARLY * step.accounted_rate < one.draws.rate for step, one in known
        )
        if not first or not second or first.key == second.key:
            return several and counts_on_more
        once = len({step.round for step in self.steps}) == 1
        return several or (once and (counts_on_more or _overlap(first, second) > 0))

    @cached_property
    def measured(self) -> dict[int, Source]:
        """By step. Data that keeps changing may be a sample itself, unless `make_private` was given it."""
        sources = {number: step.source for number, step in enumerate(self.steps) if step.source}
        if self.is_a_sample:
            return {}
        several = len({source.records.key for source in sources.values()}) > 1
        return {number: source for number, source in sources.items() if source.declared or not several}

    def on_same_records(self, round_: int | None = None) -> dict[int, Source]:
        """The steps on the data that is trained on most. Steps on other data need not hold the record."""
        chosen = {number: one for number, one in self.measured.items() if round_ in (None, self.steps[number].round)}
        keys = Counter(map(_record_of, chosen.values()))
        most = max(keys, key=keys.__getitem__, default=None)
        return {number: source for number, source in chosen.items() if _record_of(source) == most}

    @cached_property
    def overlapping(self) -> list[int]:
        """The steps on data that is much the same as that."""
        if not (same := self.on_same_records()):
            return []
        usual, others = next(iter(same.values())).records, {source.records for source in self.measured.values()}
        alike = {other for other in others if _overlap(usual, other) >= _OVERLAP}
        return [number for number, source in self.measured.items() if source.records in alike]

    def scan(self, round_: int | None) -> Scan:
        found = list(self._draws(self.on_same_records(round_)))
        if not found:
            number = next(at for at, step in enumerate(self.steps) if round_ in (None, step.round))
            return Scan([Draw(self.steps[number].round, Rate(0, 1))], [number], np.ones((1, 1)))
        width = max(len(self._shifts(number)) for _, numbers in found for number in numbers)
        weakest, rows = [], []
        for _, numbers in found:
            shifts = np.array([_padded(self._shifts(number), width) for number in numbers])
            weakest.append(numbers[int(shifts.mean(1).argmin())])
            rows.append(shifts.min(0))
        return Scan([draw for draw, _ in found], weakest, np.array(rows))

    def copies(self, number: int) -> int:
        source = self.steps[number].source
        return source.draws.copies if source else 1

    def _shifts(self, number: int) -> Floats:
        probed = self.steps[number].probed
        assert probed is not None
        return np.exp(np.log(probed.shifts.astype(float).clip(1e-9) * self.copies(number)).round(_DIGITS))

    def _draws(self, sources: dict[int, Source]) -> Iterator[tuple[Draw, list[int]]]:
        """Each with its steps."""
        dependent, used = [], set()
        for numbers in grouped(sources, lambda number: sources[number].epoch).values():
            source, round_ = sources[numbers[0]], self.steps[numbers[-1]].round
            draws = source.draws
            if draws.independent == "batches":
                for number in numbers:
                    place = sources[number].epoch, sources[number].places[0]
                    if self.steps[number].probed and place[1] < draws.places and place not in used:
                        used.add(place)
                        yield Draw(self.steps[number].round, Rate(draws.hits[0], draws.draws)), [number]
                continue
            reached, steps = 0, list[int]()
            for number in numbers:
                if not self.steps[number].probed or sources[number].places[0] > reached:
                    break
                reached, steps = max(reached, sources[number].places[-1] + 1), [*steps, number]
            if steps:
                hits = draws.hits[min(reached, draws.places) - 1]
                draw = Draw(
                    round_, None if hits == draws.draws and draws.exact else Rate(hits, draws.draws), len(steps)
                )
                if draws.independent == "epochs" or hits == draws.draws:
                    yield draw, steps
                else:
                    dependent.append((draw, steps))
        # A record that may be in an epoch is not known to have the same chance in the next.
        yield from dependent[:1]


def leak_by_round(scan: Scan) -> dict[int, float]:
    """A rough measure that adds up over steps."""
    leaks: dict[int, float] = {}
    for draw, shifts in zip(scan.draws, scan.shifts, strict=True):
        rate = (draw.rate.hits / draw.rate.draws if draw.rate else 1.0) / draw.places
        leak = draw.places * float(worth_of(shifts.mean().clip(1e-3, _LARGEST_SHIFT), rate))
        leaks[draw.round] = leaks.get(draw.round, 0.0) + leak
    return leaks


def in_quietest_turns(scan: Scan, turns: int, chance: float) -> Scan:
    """Of a client that has so many turns only with this chance, in rounds that may be any."""
    leaks = leak_by_round(scan)
    rounds = set(sorted(leaks, key=leaks.__getitem__)[:turns])
    kept = [place for place, draw in enumerate(scan.draws) if draw.round in rounds]
    draws, steps = [scan.draws[place] for place in kept], [scan.steps[place] for place in kept]
    return replace(scan, draws=draws, steps=steps, shifts=scan.shifts[kept], chance=chance)


def _record_of(source: Source) -> object:
    """Where a sampler favours an index, that is one record only while the data keeps its order."""
    favoured = source.draws.favoured
    return source.records.key if favoured is None else (source.records, favoured)


def _overlap(one: Records, other: Records) -> float:
    return len(one.digests & other.digests) / max(min(len(one.digests), len(other.digests)), 1)


def _padded(shifts: Floats, width: int) -> Floats:
    return np.append(shifts, np.full(width - len(shifts), shifts[0]))

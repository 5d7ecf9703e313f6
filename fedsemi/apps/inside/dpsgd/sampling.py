"""How often the app's own sampler draws a record, and whether its draws are independent. Call it in a fork."""

import hashlib
import math
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, RandomSampler, WeightedRandomSampler

from fedsemi.apps.dpsgd.protocol import Draws
from fedsemi.apps.protocol import Name
from fedsemi.stats.grouping import worth_of

Indices = NDArray[np.intp]
Epoch = list[Indices]

# So many hits put a rate within 1%. The other limits keep a measurement to about a second.
_HITS, _MOST_BATCHES, _MOST_VALUES = 150_000, 10_000, 10**8
# Of those, the share on which the record is chosen.
_CHOOSING = 0.25
# Of a million records that are drawn alike, none is so many standard errors above the mean.
_CLEARLY = 7.0
# Copies are counted only where they have been seen together this often.
_LEAST_SEEN = 30
# Of a sampler without end.
_LONGEST_EPOCH = 20_000
_CHECKED_BATCHES = 64


class Sampling:
    def __init__(self, sampler: Any, records: Indices, name: Name, reseed: Callable[[Name], None]) -> None:
        """`records` gives each index's record, numbered from 0."""
        self._sampler, self._records, self._name, self._reseed = sampler, records, name, reseed
        self._size = size = int(records.max()) + 1
        self._first = self._epoch("first")
        self.key = hashlib.sha256(repr([size, *(batch.tolist() for batch in self._first)]).encode()).hexdigest()
        """The same for samplers that draw alike."""

    def draws(self, shift: float) -> Draws:
        """The record and its copies are chosen on other draws than those that are counted."""
        frozen = all(_same(self._first, self._epoch(other)) for other in ("second", "third"))
        stepwise = self._with_replacement() or (not frozen and self._batches_are_afresh())
        sizes = [len(batch) for batch in self._first]
        fixed = len(set(sizes[:-1])) <= 1 and [len(batch) for batch in self._epoch("second")] == sizes
        places = len(sizes) - (stepwise and fixed and sizes[-1] < sizes[0])
        choosing = [self._first] if frozen else list(self._epochs("choosing", _CHOOSING, self._size))
        batches = [batch for epoch in choosing for batch in epoch]
        counts = np.bincount(np.concatenate(batches), minlength=self._size)
        usual = float(counts[counts > 0].mean()) if counts.any() else 0.0
        # A list of batches may have been drawn in secret, and favours a record only by chance.
        favours = not frozen and counts.max() > max(
            usual + _CLEARLY * (math.sqrt(usual) + 1), len(choosing) * (not stepwise)
        )
        favoured = int(counts.argmax()) if favours else None
        copies, most = _copies(batches, favoured, self._size, shift)
        records = 1 if favours else self._size
        counted = [self._first] if frozen else list(self._epochs("counted", 1.0, records))
        held = [[_held(batch, favoured, copies) for batch in epoch[:places]] for epoch in counted]

        independent: Literal["batches", "epochs", "nothing"] = "batches"
        if stepwise:
            hits, draws = [sum(len(one) for epoch in held for one in epoch)], records * sum(map(len, held))
        else:
            hits, draws = _by_place(held, places), records * len(held)
            afresh = not frozen and _same(self._first, self._epoch("first"))
            independent = "epochs" if afresh else "nothing"
        everyone = all(size == self._size for size in sizes) and most == 1
        faults: dict[Any, bool] = {
            None: everyone,
            "favours": bool(favours),
            "repeats": most > 1,
            "fixed-size": fixed and (len(sizes) > 1 or len({len(batch) for batch in batches}) == 1),
            "scheduled": not stepwise,
        }
        rate = float(counts.max() if favours else usual) / len(batches)
        fault = next((name for name, found in faults.items() if found), None)
        index = None if favoured is None else int((self._records == favoured).argmax())
        return Draws(independent, hits, draws, frozen, copies, places, index, rate, fault)

    def _epoch(self, *name: Any) -> Epoch:
        self._reseed((*self._name, *name))
        return self._next_epoch()

    def _next_epoch(self) -> Epoch:
        return [self._records[np.asarray(batch, np.intp)] for batch in islice(self._sampler, _LONGEST_EPOCH)]

    def _epochs(self, purpose: str, share: float, records: int) -> Iterator[Epoch]:
        """Their number follows from the first epoch, and not from what they hold."""
        batches, hits = len(self._first), max(sum(map(len, self._first)) * records / self._size, 1)
        most = min(_HITS / hits, _MOST_BATCHES / batches, _MOST_VALUES / (batches * len(self._records)))
        self._reseed((*self._name, purpose))
        return (self._next_epoch() for _ in range(math.ceil(share * most) + 1))

    def _with_replacement(self) -> bool:
        """These draw each index afresh, though all at the start of an epoch."""
        inner = self._sampler.sampler if type(self._sampler) is BatchSampler else None
        return type(inner) in (RandomSampler, WeightedRandomSampler) and bool(inner.replacement)  # type: ignore[union-attr]

    def _batches_are_afresh(self) -> bool:
        """Whether a batch follows from the randomness drawn for it alone, whatever came before."""
        seen: dict[int, list[int]] = {}
        turns = count()
        for epoch in range(_CHECKED_BATCHES):
            self._reseed((*self._name, "afresh", epoch))
            batches = iter(self._sampler)
            for _ in self._first:
                turn = next(turns)
                self._reseed((*self._name, "batch", turn % 3))
                if (batch := next(batches, None)) is None:
                    return False
                if seen.setdefault(turn % 3, list(map(int, batch))) != list(map(int, batch)):
                    return False
            if turn >= _CHECKED_BATCHES and epoch:
                break
        # Three places in turn would pass for three seeds, but not in an epoch that is drawn otherwise.
        self._reseed((*self._name, "batch", 1))
        return list(map(int, next(iter(self._sampler)))) == seen[1]


def _same(one: Epoch, other: Epoch) -> bool:
    return len(one) == len(other) and all(map(np.array_equal, one, other))


def _counted(batch: Indices, favoured: int | None) -> tuple[Indices, Indices]:
    """The records in it, and the copies of each."""
    return np.unique(batch if favoured is None else batch[batch == favoured], return_counts=True)


def _held(batch: Indices, favoured: int | None, copies: int) -> Indices:
    records, counts = _counted(batch, favoured)
    return records[counts >= copies]


def _copies(batches: Epoch, favoured: int | None, size: int, shift: float) -> tuple[int, int]:
    """Those that leak most, counting only the batches that hold as many; and the most that any batch holds."""
    seen = np.bincount(np.concatenate([_counted(batch, favoured)[1] for batch in batches]), minlength=2)
    at_least, draws = seen[::-1].cumsum()[::-1], len(batches) * (size if favoured is None else 1)
    options = [copies for copies in range(1, len(seen)) if copies == 1 or at_least[copies] >= _LEAST_SEEN]
    leak = [float(worth_of(np.array(copies * shift), at_least[copies] / draws)) for copies in options]
    return options[int(np.argmax(leak))], len(seen) - 1


def _by_place(held: list[Epoch], places: int) -> list[int]:
    firsts = np.zeros(places, int)
    for epoch in held:
        where = np.repeat(np.arange(len(epoch)), [len(batch) for batch in epoch])
        firsts += np.bincount(where[np.unique(np.concatenate(epoch), return_index=True)[1]], minlength=places)
    return list(firsts.cumsum().tolist())

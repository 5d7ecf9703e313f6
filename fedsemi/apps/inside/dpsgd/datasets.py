"""Telling whether two data sets hold the same records. Call it in a fork."""

import hashlib
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset

from fedsemi.apps.dpsgd.protocol import Records
from fedsemi.apps.protocol import Name

_GLANCED = 32


class Contents:
    def __init__(self, dataset: Any, reseed: Callable[[Name], None]) -> None:
        self._dataset, self._reseed, self._random = dataset, reseed, True
        spaced = np.linspace(0, len(dataset) - 1, _GLANCED).astype(int).tolist()
        glance = [self._digest(index) for index in spaced]
        self._random = False
        self._random = glance != [self._digest(index) for index in spaced]
        self.key = _hash([b"%d" % len(dataset), *glance]).hex()
        """Of a few records, in their order."""

    def records(self) -> Records:
        digests = [self._digest(index) for index in range(len(self._dataset))]
        return Records(_hash(sorted(digests)).hex(), frozenset(digests), len(digests))

    def _digest(self, index: int) -> bytes:
        if self._random:
            # An augmentation then changes a record in the same way whenever it is read.
            self._reseed(("record",))
        return _hash(list(_parts(self._dataset[index])))


def record_numbers(dataset: Any) -> NDArray[np.intp]:
    """By index, from 0 up. A Subset or a ConcatDataset may list one record several times."""
    return np.unique(_origins(dataset, {}), return_inverse=True)[1]


def _origins(dataset: Any, starts: dict[int, int]) -> NDArray[np.int64]:
    if type(dataset) is Subset:
        return _origins(dataset.dataset, starts)[np.asarray(dataset.indices, np.intp)]
    if type(dataset) is ConcatDataset:
        return np.concatenate([_origins(part, starts) for part in dataset.datasets])
    return starts.setdefault(id(dataset), len(starts) << 40) + np.arange(len(dataset), dtype=np.int64)


def _parts(item: Any) -> Iterator[bytes]:
    if isinstance(item, torch.Tensor):
        yield item.detach().to_dense().double().numpy().tobytes()
    elif isinstance(item, Mapping | list | tuple):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _parts(part)
    else:
        yield item.tobytes() if hasattr(item, "tobytes") else pickle.dumps(item)


def _hash(parts: list[bytes]) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=8).digest()

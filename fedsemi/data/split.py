"""Dividing a data set among the clients, the auditor and the test set."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsemi.data.dataset import Dataset, Rows
from fedsemi.data.partition import Partition, dirichlet_owners, iid_owners, resample
from fedsemi.data.sources import load_dataset
from fedsemi.errors import InputError
from fedsemi.scenario.inputs import Data
from fedsemi.seeds import numpy_rng

_TEST_SHARE = 0.15
_CANDIDATE_SHARE = 0.2


@dataclass(frozen=True)
class Split:
    """The four sets of rows are disjoint."""

    features: NDArray[np.float32]
    labels: NDArray[np.int64] | NDArray[np.float32]
    classes: tuple[str, ...] | None
    clients: Partition
    reference: Rows
    """The auditor's rows for statistics and pre-training."""
    candidates: Rows
    """The auditor's rows for canaries."""
    test: Rows
    strata: Rows
    """For each row, what makes clients differ: its class under `dirichlet`, its client under `natural`."""
    natural: bool = False
    """Whether the data itself says which client holds each row."""

    def mock_clients(self, pool: Rows, count: int, rng: np.random.Generator) -> Partition:
        return resample(pool, self.strata, self.clients, count, rng)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for array in (self.features, self.labels, self.clients.rows, self.clients.offsets, self.reference):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def load_split(data: Data, base: Path, seed: int) -> Split:
    return split_dataset(load_dataset(data, base, seed), data, seed)


def split_dataset(dataset: Dataset, data: Data, seed: int) -> Split:
    rng = numpy_rng(seed, "split")
    shuffled = rng.permutation(len(dataset.labels))
    test = (
        shuffled[: max(round(_TEST_SHARE * len(shuffled)), 1)]
        if dataset.test_rows is None
        else dataset.test_rows
    )
    training = shuffled[~np.isin(shuffled, test, kind="table")]
    private = len(training) - max(round(data.reference * len(training)), 2)
    if private < data.clients:
        raise InputError(
            f"data.clients: {data.source} leaves {max(private, 0):,} rows for the clients, too few for "
            f"{data.clients:,}. Use fewer clients, or lower data.reference."
        )
    if data.partition == "natural":
        raise InputError(
            f'data.partition: {data.source} does not say who holds each row. Use "iid" or "dirichlet".'
        )
    if data.partition == "iid":
        # Equal sizes give every client the same DP-SGD schedule; the remainder goes to the auditor.
        private -= private % data.clients
        strata, owners = np.zeros(len(shuffled), np.int64), iid_owners(private, data.clients)
    else:
        strata = _label_strata(dataset)
        owners = dirichlet_owners(strata[training[:private]], data.clients, data.alpha, rng)
    auditor = training[private:]
    candidates, reference = np.split(auditor, [max(round(_CANDIDATE_SHARE * len(auditor)), 1)])
    clients = Partition.by_owner(training[:private], owners, data.clients)
    return Split(
        dataset.features, dataset.labels, dataset.classes, clients, reference, candidates, test, strata
    )


def _label_strata(dataset: Dataset) -> Rows:
    """Classes, or the deciles of a continuous label."""
    if dataset.classes is not None:
        return dataset.labels.astype(np.int64)
    return np.searchsorted(np.quantile(dataset.labels, np.arange(1, 10) / 10), dataset.labels)

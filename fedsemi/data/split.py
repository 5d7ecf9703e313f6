"""Dividing a data set among the clients, the auditor and the test set."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedsemi.core.errors import InputError
from fedsemi.core.notes import Note
from fedsemi.core.seeds import numpy_rng
from fedsemi.core.settings import MAX_CLIENTS
from fedsemi.data.dataset import Dataset, Features, Labels, Rows
from fedsemi.data.encoding import encode
from fedsemi.data.partition import Partition, dirichlet_owners, iid_owners, positions_within_owners, resample
from fedsemi.data.settings import Data
from fedsemi.data.sources import load_dataset

_TEST_SHARE = 0.15
_CANDIDATE_SHARE = 0.2


@dataclass(frozen=True)
class Split:
    """The four sets of rows are disjoint."""

    features: Features
    """Real numbers, or integers that may be tokens."""
    labels: Labels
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
    notes: tuple[Note, ...] = ()
    """How the source was read, in sentences for its owner."""
    client_names: tuple[str, ...] = ()
    """By position, where the data names its clients."""
    texts: Sequence[str] = ()
    """Of `data.language_column`, until they are tokenised."""

    def mock_clients(self, pool: Rows, count: int, rng: np.random.Generator) -> Partition:
        # A client too small to have given the auditor a row is still matched in its classes.
        by_class = [self.labels.astype(np.int64)] if self.natural and self.classes else []
        return resample(pool, [self.strata, *by_class], self.clients, count, rng)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.features.shape).encode())
        rows = (self.clients.rows, self.clients.offsets, self.reference, self.candidates, self.test)
        for array in (self.features, self.labels, *rows):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


class _Shares(NamedTuple):
    clients: Partition
    auditor: Rows
    test: Rows
    strata: Rows


def load_split(data: Data, base: Path, seed: int) -> Split:
    return split_dataset(load_dataset(data, base, seed), data, seed)


def split_dataset(dataset: Dataset, data: Data, seed: int) -> Split:
    rng = numpy_rng(seed, "split")
    natural = data.partition == "natural" or (data.partition == "auto" and dataset.owners is not None)
    clients, auditor, test, strata = (_natural_shares if natural else _dealt_shares)(dataset, data, rng)
    candidates, reference = np.split(auditor, [max(round(_CANDIDATE_SHARE * len(auditor)), 1)])
    features, labels, notes = encode(dataset, reference, data)
    if dataset.owners is not None and not natural:
        notes.append(Note(f'The data\'s own clients are ignored, since data.partition is "{data.partition}".'))
    return Split(
        features,
        labels,
        dataset.classes,
        clients,
        reference,
        candidates,
        test,
        strata,
        natural,
        (*dataset.notes, *notes),
        dataset.owner_names if natural else (),
        dataset.texts,
    )


def _dealt_shares(dataset: Dataset, data: Data, rng: np.random.Generator) -> _Shares:
    shuffled = rng.permutation(len(dataset.labels))
    test = dataset.test_rows
    if test is None:
        test = shuffled[: max(round(_TEST_SHARE * len(shuffled)), 1)]
    training = shuffled[~np.isin(shuffled, test, kind="table")]
    private = len(training) - max(round(data.reference * len(training)), 2)
    if private < data.clients:
        raise InputError(
            f"data.clients: {data.source} leaves {max(private, 0):,} rows for the clients, too few for "
            f"{data.clients:,}. Use fewer clients, or lower data.reference."
        )
    if data.partition == "dirichlet":
        strata = _label_strata(dataset)
        owners = dirichlet_owners(strata[training[:private]], data.clients, data.alpha, rng)
    else:
        # Equal sizes give every client the same DP-SGD schedule; the remainder goes to the auditor.
        private -= private % data.clients
        strata, owners = np.zeros(len(shuffled), np.int64), iid_owners(private, data.clients)
    return _Shares(Partition.by_owner(training[:private], owners, data.clients), training[private:], test, strata)


def _natural_shares(dataset: Dataset, data: Data, rng: np.random.Generator) -> _Shares:
    """Rows are held out within each client, so every client stays and the auditor's rows resemble all."""
    owners = dataset.owners
    if owners is None:
        raise InputError(
            f"data.partition: {data.source} does not say who holds each row. "
            'Name a data.client_column, or use "iid" or "dirichlet".'
        )
    count = int(owners.max()) + 1
    if count > MAX_CLIENTS:
        raise InputError(f"{data.source} has {count:,} clients, and the limit is {MAX_CLIENTS:,}. Use a sample.")
    shuffled = rng.permutation(len(owners))
    positions = positions_within_owners(owners[shuffled], rng)
    test_share = _TEST_SHARE if dataset.test_rows is None else 0.0
    held_out = positions < test_share + (1 - test_share) * data.reference
    test = shuffled[positions < test_share] if dataset.test_rows is None else dataset.test_rows
    auditor, private = shuffled[held_out & (positions >= test_share)], shuffled[~held_out]
    if len(auditor) < 2 or not len(test):
        raise InputError(
            f"{data.source} has {len(owners):,} rows in {count:,} clients. Each client keeps a row, which "
            "leaves too few for the auditor and the test set. Check that data.client_column names sites or "
            'users and not single records, or use data.partition = "iid".'
        )
    # The source's own test rows come last, and need no client.
    strata = np.pad(owners, (0, len(dataset.labels) - len(owners)))
    return _Shares(Partition.by_owner(private, owners[private], count), auditor, test, strata)


def _label_strata(dataset: Dataset) -> Rows:
    """Classes, or the deciles of a continuous label."""
    if dataset.classes is not None:
        return dataset.labels.astype(np.int64)
    return np.searchsorted(np.quantile(dataset.labels, np.arange(1, 10) / 10), dataset.labels)

"""Dealing rows to clients, and drawing mock clients that resemble them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedsemi.data.dataset import Rows


@dataclass(frozen=True)
class Partition:
    """Client i holds `rows[offsets[i]:offsets[i + 1]]`."""

    rows: Rows
    offsets: Rows

    @classmethod
    def by_owner(cls, rows: Rows, owners: Rows, clients: int) -> "Partition":
        sizes = np.bincount(owners, minlength=clients)
        return cls(rows[np.argsort(owners, kind="stable")], np.concatenate([[0], sizes.cumsum()]))

    @property
    def sizes(self) -> Rows:
        return np.diff(self.offsets)

    @property
    def mean_size(self) -> int:
        return max(round(self.sizes.mean()), 1)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, client: int) -> Rows:
        return self.rows[self.offsets[client] : self.offsets[client + 1]]


def iid_owners(rows: int, clients: int) -> Rows:
    """Equal parts of rows that are already shuffled."""
    return np.arange(rows) * clients // rows


def dirichlet_owners(strata: Rows, clients: int, alpha: float, rng: np.random.Generator) -> Rows:
    """Each class is spread over the clients in Dirichlet proportions. Every client gets at least one row."""
    owners = np.arange(len(strata))
    spare = Partition.by_owner(owners[clients:], strata[clients:], int(strata.max()) + 1)
    for stratum in range(len(spare)):
        counts = rng.multinomial(len(spare[stratum]), rng.dirichlet(np.full(clients, alpha)))
        owners[spare[stratum]] = np.repeat(np.arange(clients), counts)
    return owners


def positions_within_owners(owners: Rows, rng: np.random.Generator) -> NDArray[np.float64]:
    """Rows that are already shuffled, spread evenly over [0, 1) within each client, so that a cut at any
    share takes that share of every client. Each client's last row stands at 1, beyond every cut."""
    groups = Partition.by_owner(np.arange(len(owners)), owners, int(owners.max()) + 1)
    ranks = np.empty(len(owners), np.int64)
    ranks[groups.rows] = np.arange(len(owners)) - np.repeat(groups.offsets[:-1], groups.sizes)
    sizes = groups.sizes[owners]
    return np.where(ranks == sizes - 1, 1.0, (ranks + rng.random(len(groups))[owners]) / sizes)


def resample(pool: Rows, strata: Sequence[Rows], like: Partition, count: int, rng: np.random.Generator) -> Partition:
    """`count` mock clients from `pool`, each with the size and strata of a random client of `like`. A row's
    stand-in shares the first of `strata` that the pool can match, and else is any row of the pool."""
    models = [like[client] for client in rng.integers(len(like), size=count).tolist()]
    originals = np.concatenate(models)
    rows = pool[rng.integers(len(pool), size=len(originals))]
    for stratum in reversed(strata):
        stock = Partition.by_owner(pool, stratum[pool], int(stratum.max()) + 1)
        matched = stock.sizes[stratum[originals]] > 0
        wanted = stratum[originals[matched]]
        rows[matched] = stock.rows[stock.offsets[wanted] + rng.integers(stock.sizes[wanted])]
    return Partition(rows, np.concatenate([[0], np.cumsum([len(model) for model in models])]))

"""Dealing rows to clients, and drawing mock clients that resemble them."""

from dataclasses import dataclass

import numpy as np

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


def resample(pool: Rows, strata: Rows, like: Partition, count: int, rng: np.random.Generator) -> Partition:
    """`count` mock clients from `pool`, each with the size and strata of a random client of `like`."""
    models = [like[client] for client in rng.integers(len(like), size=count)]
    wanted = strata[np.concatenate(models)]
    stock = Partition.by_owner(pool, strata[pool], int(strata.max()) + 1)
    # A stratum that the pool lacks is drawn from the whole pool.
    lacking = stock.sizes[wanted] == 0
    first, choices = (
        np.where(lacking, 0, stock.offsets[wanted]),
        np.where(lacking, len(pool), stock.sizes[wanted]),
    )
    offsets = np.concatenate([[0], np.cumsum([len(model) for model in models])])
    return Partition(stock.rows[first + rng.integers(choices)], offsets)

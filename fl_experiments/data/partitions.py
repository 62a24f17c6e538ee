"""Ways to deal rows out to clients. Each gives every row one client, and none retries, so all end promptly."""

from dataclasses import dataclass

import numpy as np

from fl_experiments.core.groups import Groups, positions_within
from fl_experiments.data.dataset import Dataset
from fl_experiments.errors import InputError

DEFAULT_CLIENTS = 20
DEFAULT_ALPHA = 0.5


@dataclass(frozen=True, kw_only=True)
class Natural:
    """The clients that the data names."""

    seed: int | None = None


@dataclass(frozen=True, kw_only=True)
class Iid:
    """Equal random shares. The other dealt partitions extend it."""

    clients: int = DEFAULT_CLIENTS
    seed: int | None = None

    def deal(self, rows: int, classes: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        """The client of each row."""
        self.require_rows(rows, each=1)
        return rng.permutation(rows) % self.clients

    def require_rows(self, rows: int, each: int) -> None:
        if self.clients * each > rows:
            raise InputError(
                f"partition.clients={self.clients} needs {self.clients * each:,} training rows ({each} each), "
                f"but there are {rows:,}. Use at most {rows // each:,} clients."
            )

    def require_classes(self, classes: np.ndarray | None) -> np.ndarray:
        if classes is None:
            name = type(self).__name__.lower()
            raise InputError(f"partition={name} needs class labels, and this data has none. Use partition=iid.")
        return classes


@dataclass(frozen=True, kw_only=True)
class Quantity(Iid):
    """Random rows, in client sizes that follow Dirichlet(alpha)."""

    alpha: float = DEFAULT_ALPHA
    min_rows: int = 2

    def deal(self, rows: int, classes: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        self.require_rows(rows, self.min_rows)
        return self.top_up(self.spread(rows, np.arange(self.clients), rng), rng)

    def spread(self, rows: int, clients: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # Beyond these bounds the draw under- or overflows, and the shares no longer change.
        shares = rng.dirichlet(np.full(len(clients), np.clip(self.alpha, 1e-12, 1e12)))
        owner = np.searchsorted(np.cumsum(shares), (rng.permutation(rows) + 0.5) / rows)
        return clients[np.minimum(owner, len(clients) - 1)]

    def top_up(self, client: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Bring every client to `min_rows` with rows of the largest ones."""
        sizes = np.bincount(client, minlength=self.clients)
        takers = np.repeat(np.arange(self.clients), np.maximum(self.min_rows - sizes, 0))
        by_client = np.lexsort((rng.random(len(client)), client))
        client[by_client[np.argsort(-positions_within(sizes), kind="stable")[: len(takers)]]] = takers
        return client


@dataclass(frozen=True, kw_only=True)
class Dirichlet(Quantity):
    """Each class is spread over the clients in shares that follow Dirichlet(alpha)."""

    balance: bool = False
    """A client that has its equal share of the rows gets no further class, as in NIID-Bench."""

    def deal(self, rows: int, classes: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        self.require_rows(rows, self.min_rows)
        by_class = Groups.by_client(np.ones(rows, bool), self.require_classes(classes), 0)
        client = np.empty(rows, np.int64)
        sizes = np.zeros(self.clients, np.int64)
        for label in np.flatnonzero(by_class.sizes).tolist():
            takers = np.flatnonzero(sizes < (rows / self.clients if self.balance else np.inf))
            client[by_class[label]] = self.spread(by_class.sizes[label], takers, rng)
            sizes += np.bincount(client[by_class[label]], minlength=self.clients)
        return self.top_up(client, rng)


@dataclass(frozen=True, kw_only=True)
class Shards(Iid):
    """Rows are sorted by class and cut into shards, a few for each client (McMahan et al., 2017)."""

    shards_per_client: int = 2

    def deal(self, rows: int, classes: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        self.require_rows(rows, self.shards_per_client)
        shards = self.clients * self.shards_per_client
        by_class = np.lexsort((rng.random(rows), self.require_classes(classes)))
        client = np.empty(rows, np.int64)
        client[by_class] = (rng.permutation(shards) % self.clients)[np.arange(rows) * shards // rows]
        return client


@dataclass(frozen=True, kw_only=True)
class Auto:
    """Natural where the data names its clients, else Dirichlet for class labels, else IID."""

    clients: int | None = None
    alpha: float | None = None
    seed: int | None = None

    def choose(self, dataset: Dataset) -> Natural | Iid:
        if dataset.client is not None:
            if self.clients is not None or self.alpha is not None:
                raise InputError(
                    "partition.clients and partition.alpha do not apply, because this data names its own clients. "
                    "Remove them, or deal the rows out anew with partition=dirichlet or partition=iid."
                )
            return Natural(seed=self.seed)
        clients = self.clients or DEFAULT_CLIENTS
        if dataset.classes is None and self.alpha is None:
            return Iid(clients=clients, seed=self.seed)
        return Dirichlet(clients=clients, alpha=self.alpha or DEFAULT_ALPHA, seed=self.seed)


Partition = Auto | Natural | Iid

"""Ways to deal rows out to clients. None uses rejection sampling, so none can loop for long."""

import logging
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from fl_experiments.core.plan import Groups, positions_within
from fl_experiments.data.dataset import Dataset
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

DEFAULT_CLIENTS = 20
AUTO_ALPHA = 0.5
AUTO_MIN_ROWS = 2


@dataclass(frozen=True, kw_only=True)
class Natural:
    """The clients that the data names."""

    seed: int | None


@dataclass(frozen=True, kw_only=True)
class Partition(ABC):
    """A way to deal the training rows out to clients. Subclass it as a frozen dataclass, and write `deal`.

    The keys of the partition's YAML file are the fields. Test rows are set aside before `deal`, and each client's
    validation rows after it.

    Attributes:
        clients: How many clients there are. One that gets no row is skipped, and counted in the log.
        seed: The seed of the whole split. With None, it is the run's.
    """

    clients: int = DEFAULT_CLIENTS
    seed: int | None = None

    @abstractmethod
    def deal(self, rows: np.ndarray, classes: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        """Choose each row's client.

        Args:
            rows: The positions in the dataset of the rows to deal, ascending. Test rows are not among them.
            classes: The class of each of these rows, from 0, or None if the labels are not classes.
            rng: The only source of randomness to use, so that a resumed run gets the same split.

        Returns:
            One integer from 0 to `clients - 1` for each of `rows`.
        """


@dataclass(frozen=True, kw_only=True)
class Iid(Partition):
    """Equal random shares. The other built-in partitions extend it for its checks."""

    def deal(self, rows: np.ndarray, classes: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        self.require_rows(len(rows))
        return rng.permutation(len(rows)) % self.clients

    def require_rows(self, count: int, key: str | None = None) -> None:
        """Refuse unless each client can have one of `count` rows, or as many as the field `key` says."""
        per_client = getattr(self, key) if key else 1
        if self.clients * per_client <= count:
            return
        settings = f"partition.clients={self.clients}"
        if key:
            settings += f" with partition.{key}={per_client}"
        fix = f"{count // per_client:,} clients" if per_client <= count else f"{count // self.clients:,} each"
        raise InputError(
            f"{settings} needs {self.clients * per_client:,} training rows, but there are {count:,}. Use at most {fix}."
        )

    def require_classes(self, classes: np.ndarray | None) -> np.ndarray:
        """The classes, or a refusal if the data has none."""
        if classes is None:
            name = type(self).__name__.lower()
            raise InputError(f"partition={name} needs class labels, and this data has none. Use partition=iid.")
        return classes

    def rows_by_class(self, classes: np.ndarray | None) -> Groups:
        """The positions of each class's rows."""
        classes = self.require_classes(classes)
        return Groups.by_client(np.ones(len(classes), bool), classes, 0)


@dataclass(frozen=True, kw_only=True)
class Quantity(Iid):
    """Random rows, in client sizes that follow Dirichlet(alpha)."""

    alpha: float
    min_rows: int

    def deal(self, rows: np.ndarray, classes: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        self.require_rows(len(rows), "min_rows")
        return self.top_up(self.spread(len(rows), np.arange(self.clients), rng), rng)

    def spread(self, count: int, clients: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One of `clients` for each of `count` rows, in shares that follow Dirichlet(alpha)."""
        # Beyond these bounds the draw under- or overflows, and the shares no longer change.
        shares = rng.dirichlet(np.full(len(clients), np.clip(self.alpha, 1e-12, 1e12)))
        owner = np.searchsorted(np.cumsum(shares), (rng.permutation(count) + 0.5) / count)
        return clients[np.minimum(owner, len(clients) - 1)]

    def top_up(self, client: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Bring every client to `min_rows` with rows of the largest ones."""
        sizes = np.bincount(client, minlength=self.clients)
        takers = np.repeat(np.arange(self.clients), np.maximum(self.min_rows - sizes, 0))
        by_client = np.lexsort((rng.random(len(client)), client))
        surplus_first = np.argsort(-positions_within(sizes), kind="stable")
        client[by_client[surplus_first[: len(takers)]]] = takers
        return client


@dataclass(frozen=True, kw_only=True)
class Dirichlet(Quantity):
    """Each class is spread over the clients in shares that follow Dirichlet(alpha)."""

    balance: bool
    """A client that has its equal share of the rows gets no further class, as in NIID-Bench."""
    equal_sizes: bool
    """Each client draws its shares of the classes instead, and as many rows as any other (Hsu et al., 2019)."""

    def deal(self, rows: np.ndarray, classes: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        self.require_rows(len(rows), "min_rows")
        by_class = self.rows_by_class(classes)
        client = np.empty(len(rows), np.int64)
        if self.equal_sizes:
            for label, counts in enumerate(self._equal_counts(by_class.sizes, rng).T):
                client[by_class[label]] = rng.permutation(np.arange(self.clients).repeat(counts))
            return client
        sizes = np.zeros(self.clients, np.int64)
        full_size = len(rows) / self.clients if self.balance else np.inf
        for label in np.flatnonzero(by_class.sizes).tolist():
            takers = np.flatnonzero(sizes < full_size)
            client[by_class[label]] = self.spread(by_class.sizes[label], takers, rng)
            sizes += np.bincount(client[by_class[label]], minlength=self.clients)
        return self.top_up(client, rng)

    def _equal_counts(self, by_class: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Row counts, as clients × classes. A client that finds a class used up draws again among the others."""
        if self.balance:
            raise InputError("partition.equal_sizes leaves nothing for partition.balance to do. Remove one.")
        shape = (self.clients, len(by_class))
        # Logarithms of gamma draws, since under a small alpha the draws themselves round to 0.
        log_weights = np.log(rng.gamma(self.alpha + 1, size=shape)) - rng.exponential(size=shape) / self.alpha
        sizes = np.bincount(np.arange(by_class.sum()) % self.clients, minlength=self.clients)
        counts = np.zeros(shape, np.int64)
        while (left := by_class - counts.sum(0)).any():
            offered = np.where(left > 0, log_weights, -np.inf)
            shares = np.exp(offered - offered.max(1, keepdims=True))
            drawn = rng.multinomial(sizes - counts.sum(1), shares / shares.sum(1, keepdims=True))
            for label in np.flatnonzero(drawn.sum(0) > left):
                drawn[:, label] = rng.multivariate_hypergeometric(drawn[:, label], left[label])
            counts += drawn
        return counts


@dataclass(frozen=True, kw_only=True)
class Shards(Iid):
    """Rows are sorted by class and cut into shards, a few for each client (McMahan et al., 2017)."""

    shards_per_client: int

    def deal(self, rows: np.ndarray, classes: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        self.require_rows(len(rows), "shards_per_client")
        shards = self.clients * self.shards_per_client
        by_class = np.lexsort((rng.random(len(rows)), self.require_classes(classes)))
        client = np.empty(len(rows), np.int64)
        owner_of_shard = rng.permutation(shards) % self.clients
        shard_of_row = np.arange(len(rows)) * shards // len(rows)
        client[by_class] = owner_of_shard[shard_of_row]
        return client


@dataclass(frozen=True, kw_only=True)
class Classes(Iid):
    """Each client gets a few classes, and shares each equally with its other owners (Li et al., ICDE 2022).

    The clients take their first class in turn, and draw the others at random. With fewer clients than classes, the
    turns go on until every class has an owner, so that no row is left out.
    """

    classes_per_client: int

    def deal(self, rows: np.ndarray, classes: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        self.require_rows(len(rows), "classes_per_client")
        by_class = self.rows_by_class(classes)
        labels = np.flatnonzero(by_class.sizes)
        fewest = math.ceil(len(labels) / self.clients)
        if not fewest <= self.classes_per_client <= len(labels):
            raise InputError(
                f"partition.classes_per_client={self.classes_per_client} cannot spread {len(labels):,} classes over "
                f"{self.clients:,} clients. Use a value from {fewest:,} to {len(labels):,}."
            )
        owners: list[list[int]] = [[] for _ in labels]
        for number in range(self.clients):
            in_turn = np.arange(number, max(self.clients, len(labels)), self.clients) % len(labels)
            drawn = rng.choice(len(labels), self.classes_per_client, replace=False)
            candidates = [*in_turn, *drawn[~np.isin(drawn, in_turn)]]
            for place in candidates[: self.classes_per_client]:
                owners[place].append(number)
        client = np.empty(len(rows), np.int64)
        for label, sharing in zip(labels.tolist(), owners, strict=True):
            shuffled_owners = rng.permutation(sharing)
            client[by_class[label]] = shuffled_owners[rng.permutation(by_class.sizes[label]) % len(sharing)]
        return client


@dataclass(frozen=True, kw_only=True)
class Auto:
    """Natural where the data names its clients, else Dirichlet for class labels, else IID."""

    clients: int | None
    alpha: float | None
    seed: int | None

    def choose(self, dataset: Dataset) -> Natural | Partition:
        """The partition for this data."""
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
        alpha = self.alpha or AUTO_ALPHA
        return Dirichlet(
            clients=clients, alpha=alpha, min_rows=AUTO_MIN_ROWS, balance=False, equal_sizes=False, seed=self.seed
        )

    def limit_clients(self, chosen: Partition, rows: int) -> Partition:
        """The chosen partition, with fewer than the default clients if `rows` training rows are too few for those."""
        min_rows = chosen.min_rows if isinstance(chosen, Quantity) else 1
        most = max(1, rows // min_rows)
        if self.clients is not None or chosen.clients <= most:
            return chosen
        log.warning("The %d training rows are too few for %d clients, so there are %d.", rows, chosen.clients, most)
        return replace(chosen, clients=most)

"""The options of the config's `topology` group: who can send to whom. The graphs are NetworkX's."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.plan import positions_of
from fl_experiments.core.transfer import to_device
from fl_experiments.data.files.quoting import brief
from fl_experiments.data.files.reading import existing
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.formats import read_table
from fl_experiments.data.keys import FileFormat
from fl_experiments.errors import InputError
from fl_experiments.records.storage import escape_formula

log = logging.getLogger(__name__)

MOST_EDGES = 2_000_000
MOST_DENSE_NODES = 1024
"""With more nodes the mixing matrix is sparse, so that its memory grows only with the edges."""


@dataclass(frozen=True, eq=False)
class Topology:
    """An undirected graph on the clients that train.

    Attributes:
        edges: An array of shape (edges, 2), with the client numbers of each pair of neighbours once.
    """

    edges: np.ndarray

    @classmethod
    def of(cls, make: Callable[[], Any], clients: np.ndarray) -> "Topology":
        """Build one from a function that returns a NetworkX graph, whose node n is the n-th of these clients."""
        graph = make()
        is_undirected = hasattr(graph, "is_directed") and not graph.is_directed()
        if not is_undirected or set(graph) != set(range(len(clients))):
            raise InputError(
                f"topology._target_ must give an undirected NetworkX graph with the nodes 0 to {len(clients) - 1}."
            )
        pairs = np.sort(np.array(list(graph.edges()), np.int64).reshape(-1, 2))
        without_loops = pairs[pairs[:, 0] != pairs[:, 1]]
        return cls(clients[np.unique(without_loops, axis=0)])

    def among(self, clients: np.ndarray) -> np.ndarray:
        """The edges between these clients, as pairs of positions in `clients`."""
        return positions_of(self.edges[np.isin(self.edges, clients).all(1)], clients)

    def degrees(self, clients: np.ndarray) -> np.ndarray:
        """How many neighbours each of these clients has among the others."""
        return np.bincount(self.among(clients).ravel(), minlength=len(clients))

    def mix(self, clients: np.ndarray, own: Tensor, sent: Tensor) -> Tensor:
        """Average each client's value with its neighbours', by Metropolis weights. The mean of all is unchanged.

        An edge has the weight 1 / (1 + the larger of its ends' degrees), and a client's own value takes the rest.

        Args:
            clients: The numbers of those that take part.
            own: Their values, of shape (clients, n).
            sent: The same values as their neighbours received them, after any compression or fault.
        """
        count = len(clients)
        edges = self.among(clients)
        edges = np.concatenate([edges, edges[:, ::-1]])
        weights = 1 / (1 + self.degrees(clients)[edges].max(1))
        own_weights = to_device(1 - np.bincount(edges[:, 0], weights, count), own.device, own.dtype)
        index = torch.from_numpy(edges.T.copy())
        values = torch.from_numpy(weights).to(own.dtype)
        matrix = torch.sparse_coo_tensor(index, values, (count, count), check_invariants=False)
        matrix = to_device(matrix.to_dense(), own.device) if count <= MOST_DENSE_NODES else matrix.to(own.device)
        # An attention mask's -inf times a weight of 0 would be NaN. The client's own value brings the -inf back.
        from_neighbours = matrix @ sent.nan_to_num(nan=math.nan, posinf=math.inf, neginf=0)
        return from_neighbours.addcmul_(own_weights[:, None], own)


def none() -> None:
    """Clients talk to the server only."""


def complete(nodes: int) -> Any:
    """Everyone is everyone's neighbour."""
    _require_size(nodes * (nodes - 1) // 2)
    return _networkx().complete_graph(nodes)


def ring(nodes: int) -> Any:
    """Each client has the one before it and the one after it."""
    return _networkx().cycle_graph(nodes)


def torus(nodes: int) -> Any:
    """A grid that wraps around, as nearly square as the number of clients allows."""
    rows = max(divisor for divisor in range(1, math.isqrt(nodes) + 1) if nodes % divisor == 0)
    if rows == 1:
        raise InputError(
            f"topology=torus needs clients that fill a grid of at least 2 × 2, and {nodes} do not. "
            "Change partition.clients, or use topology=regular."
        )
    networkx = _networkx()
    return networkx.convert_node_labels_to_integers(networkx.grid_2d_graph(rows, nodes // rows, periodic=True))


def regular(nodes: int, seed: int, degree: int) -> Any:
    """A random connected graph in which every client has `degree` neighbours."""
    if degree >= nodes or nodes * degree % 2:
        raise InputError(
            f"No graph gives each of {nodes} clients {degree} neighbours. "
            "Use a topology.degree below the number of clients, and an even one if that number is odd."
        )
    _require_size(nodes * degree // 2)
    networkx = _networkx()
    rng = np.random.default_rng(seed)
    while True:
        graph = networkx.random_regular_graph(degree, nodes, int(rng.integers(2**31)))
        if networkx.is_connected(graph):
            return graph


def exponential(nodes: int) -> Any:
    """Each client has those that are 1, 2, 4, 8, ... places away on a ring."""
    return _networkx().circulant_graph(nodes, [2**power for power in range((nodes - 1).bit_length())])


def file(names: Sequence[str], path: str | None) -> Any:
    """The edges in a table with the columns `source` and `target`, which hold the clients' names."""
    table = read_table(existing(path, "topology.path"), FileFormat(header_row=1), ["source", "target"])
    columns = [table.lookup("source"), table.lookup("target")]
    if None in columns or len(table.columns) != 2:
        raise InputError(
            f"{table.file} needs the columns source and target and no others, with a row for each edge. "
            f"Its columns are {brief([*table.columns])}."
        )
    _require_size(len(table))
    numbers = {escape_formula(name): number for number, name in enumerate(names)}
    graph = _networkx().empty_graph(len(names))
    sources, targets = (cells.texts(table, column).to_pylist() for column in columns if column)
    for row, ends in enumerate(zip(sources, targets, strict=True)):
        for name in ends:
            if escape_formula(name.strip()) not in numbers:
                raise table.error(row, f"'{name}' is no client that trains. Name each as clients.csv does.")
        graph.add_edge(*(numbers[escape_formula(name.strip())] for name in ends))
    groups = _networkx().number_connected_components(graph)
    if groups > 1:
        log.warning("The edges of %s leave %d groups of clients that never hear of each other.", table.file, groups)
    return graph


def _require_size(edges: int) -> None:
    if edges > MOST_EDGES:
        raise InputError(f"The topology has {edges:,} edges, and the limit is {MOST_EDGES:,}. Use a sparser one.")


def _networkx() -> Any:
    """NetworkX, imported on first use because that takes a fifth of a second. It is installed with torch."""
    import networkx

    return networkx

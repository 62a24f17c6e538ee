"""What clients keep from one round to the next."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


class ClientMemory:
    """Named vectors for each client, held on the CPU. A client costs nothing until it first stores one."""

    def __init__(self) -> None:
        self.held: dict[str, dict[int, Tensor]] = {}

    def recall(self, name: str, clients: np.ndarray, default: Tensor) -> Tensor:
        held = self.held.get(name, {})
        return torch.stack([held.get(client, default).to(default.device) for client in clients.tolist()])

    def store(self, name: str, clients: np.ndarray, values: Tensor) -> None:
        held = self.held.setdefault(name, {})
        for client, value in zip(clients.tolist(), values, strict=True):
            held[client] = value.to("cpu", copy=True)  # a view would keep its whole block alive

    def state(self) -> dict[str, Any]:
        return {name: {"clients": list(held), "values": list(held.values())} for name, held in self.held.items()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.held = {name: dict(zip(held["clients"], held["values"], strict=True)) for name, held in state.items()}

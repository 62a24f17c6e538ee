"""What the clients of an exchange receive, and how many bytes that is."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from fl_experiments.algorithms import Architecture, Model, ServerState
from fl_experiments.core.trees import select
from fl_experiments.errors import InputError
from fl_experiments.rounds.cohort import Version
from fl_experiments.rounds.method import Method


@dataclass(frozen=True, eq=False)
class Download:
    """The model in `version`, and the tensors in `each`, may have an entry for each client. `bytes` is for one."""

    version: Version
    each: Mapping[str, Tensor]
    bytes: int

    @classmethod
    def of(
        cls,
        present: Version,
        method: Method,
        architecture: Architecture,
        clients: int,
        start: Model | Tensor | None,
        send_model: bool,
        send: Mapping[str, Tensor],
        send_each: Mapping[str, Tensor],
    ) -> "Download":
        """From the server's `present` state, and the arguments of `Server.exchange`."""
        state = present.server
        traits = method.traits
        if (sent := method.algorithm.sent_weights(state)) is not state.weights:
            state = replace(state, weights=sent)
        model = architecture.model_in(state)
        if start is not None:
            model = start if isinstance(start, Model) else Model(start, model.buffers)
            shapes = [architecture.context.layout.weights.size], [clients, architecture.context.layout.weights.size]
            if (shape := list(model.weights.shape)) not in shapes:
                raise InputError(f"exchange(start=...) has the shape {shape}. Give {shapes[0]}, or {shapes[1]}.")
        for name, values in send_each.items():
            if values.shape[:1] != (clients,):
                raise InputError(f"send_each['{name}'] needs a first axis with an entry for each of {clients} clients.")

        size = sum(each.nbytes for each in send.values()) + sum(each[:1].nbytes for each in send_each.values())
        if send_model:
            shared = method.shared(architecture.context)
            size += (method.model_count or 1) * (traits.downloads * shared.weights.bytes + shared.buffers.bytes)
            size += sum(state.memory[name].nbytes for name in traits.broadcast if name in state.memory)
        gets_memory = not method.has_own_round or (send_model and (traits.downloads > 1 or traits.broadcast))
        memory = {**state.memory, **send} if gets_memory else _Sent(send, withheld=state.memory)
        received = ServerState(model.weights, model.buffers, state.round, memory, state.models, state.others)
        return cls(Version(received, present.rate, present.weight_decay), send_each, size)

    def for_block(self, positions: np.ndarray) -> Version:
        """What the clients at these positions of the cohort get."""
        server = self.version.server
        if not self.each and server.weights.dim() == 1:
            return self.version
        memory: Any = server.memory
        memory = memory | select(dict(self.each), positions)
        return replace(self.version, server=replace(at(server, positions), memory=memory))


def at(start: ServerState, positions: np.ndarray) -> ServerState:
    """What some clients got of a download that may have a model for each."""
    if start.weights.dim() == 1:
        return start
    return start.with_model(select(start.for_clients(len(start.weights)), positions))


class _Sent(dict[str, Tensor]):
    """What an exchange has sent. The rest of the server's memory is refused, since its bytes would not be counted."""

    def __init__(self, sent: Mapping[str, Tensor], withheld: Mapping[str, Tensor]) -> None:
        super().__init__(sent)
        self.withheld = withheld

    def __or__(self, more: Any) -> Any:
        return _Sent({**self, **more}, self.withheld)

    def __contains__(self, name: object) -> bool:
        is_sent = super().__contains__(name)
        if not is_sent and name in self.withheld:
            raise InputError(f"The clients read '{name}', which was not sent. Use exchange(send={{'{name}': ...}}).")
        return is_sent

    def __missing__(self, name: str) -> Tensor:
        self.__contains__(name)
        raise KeyError(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.__contains__(name)
        return super().get(name, default)

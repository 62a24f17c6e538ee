"""Keeps single uploads for an algorithm that asks for them with `exchange(keep="each")`."""

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms.uploads import BUFFERS, filled_slots
from fl_experiments.core.plan import positions_of
from fl_experiments.core.requests import select
from fl_experiments.core.transfer import to_device
from fl_experiments.parts.messages import Message
from fl_experiments.parts.part import ExchangeRecord, Part


class EachUpload(Part):
    """Keeps every client's uploads as they reach the server, in one matrix for each name."""

    needs_whole_cohort = True

    def __init__(self, exchange: ExchangeRecord) -> None:
        self.cohort = exchange.clients
        self.matrices: dict[str, Tensor] = {}
        layout = exchange.declared.shared.layout
        for name, upload in exchange.declared.uploads.items():
            slots = (upload.slots,) if upload.slots else ()
            shape = (len(self.cohort), *slots, *exchange.declared.shape_of(name))
            dtype = (layout.buffers if name == BUFFERS else layout.weights).dtype
            self.matrices[name] = torch.zeros(shape, dtype=dtype, device=layout.weights.device)
            if upload.slots:
                self.matrices[filled_slots(name)] = self.matrices[name].new_zeros(shape[:2], dtype=torch.bool)

    def on_arrival(self, messages: list[Message], exchange: ExchangeRecord) -> list[Message]:
        for message in messages:
            matrix = self.matrices[message.upload.name]
            matrix = matrix if message.slot is None else matrix[:, message.slot]
            positions = to_device(positions_of(message.clients, self.cohort), matrix.device)
            matrix[positions] = message.values.dense().reshape(len(positions), *matrix.shape[1:])
            if message.slot is not None:
                self.matrices[filled_slots(message.upload.name)][:, message.slot].index_fill_(0, positions, True)
        return messages

    def of(self, positions: np.ndarray) -> dict[str, Tensor]:
        """The uploads of the clients at these ascending positions of the cohort."""
        return self.matrices if len(positions) == len(self.cohort) else select(self.matrices, positions)

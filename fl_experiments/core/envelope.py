"""A Python value with tensors in it, made ready to travel between processes."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fl_experiments.core.transfer import Form, forms_of, unpacked


@dataclass(frozen=True)
class Envelope:
    """A pickled value without its tensors, and their shapes and types. The tensors travel beside it, `packed`."""

    pickled: bytes
    forms: list[Form]

    @classmethod
    def around(cls, value: Any) -> tuple["Envelope", list[Tensor]]:
        """The value's envelope, and the tensors that were taken out."""
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(value)
        return cls(file.getvalue(), forms_of(pickler.tensors)), pickler.tensors

    def opened(self, vector: Tensor, device: torch.device) -> Any:
        """The value, given its packed tensors. Those that were not on the CPU are put on the device."""
        unpickler = _Unpickler(io.BytesIO(self.pickled))
        unpickler.tensors = unpacked(vector, self.forms)
        unpickler.device = device
        return unpickler.load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, part: Any) -> tuple[int, bool] | None:
        if not isinstance(part, Tensor):
            return None
        self.tensors.append(part)
        return len(self.tensors) - 1, part.is_cpu


class _Unpickler(pickle.Unpickler):
    tensors: list[Tensor]
    device: torch.device

    def persistent_load(self, place: Any) -> Tensor:
        number, is_cpu = place
        return self.tensors[number].to("cpu" if is_cpu else self.device, copy=True)  # a view would keep all the others

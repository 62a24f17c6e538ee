"""What split learning costs: watches a forward pass, to see what crosses the cut and how much work lies before it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.algorithms import Cut, Federation, Model, TrainingContext
from fl_experiments.engines.feed import sample_batch
from fl_experiments.engines.workload import ProductCounter
from fl_experiments.errors import InputError
from fl_experiments.models.state import left_unchanged
from fl_experiments.models.structure import tensors_in

ROWS = 2


class _Crossing(ProductCounter):
    """The cut lies before the first use of a weight of the back. Earlier values that are read after it cross it."""

    def __init__(self, inputs: list[Tensor], front: set[int], back: set[int]) -> None:
        """`front` and `back` have the ids of the weights."""
        super().__init__()
        self.front = front
        self.back = back
        self.from_rows = {id(each): each for each in inputs}
        """The values before the cut that depend on the rows. Holding them keeps their ids apart."""
        self.crossing: dict[int, Tensor] = {}
        self.front_products: int | None = None
        self.reuses_front = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        read = {id(each) for each in tensors_in((args, kwargs))}
        products = self.products.total()
        result = super().__torch_function__(func, types, args, kwargs)
        if not (made := tensors_in(result)):  # such as a question about a shape
            return result
        if self.front_products is None and read & self.back:
            self.front_products = products
        if self.front_products is not None:
            self.crossing |= {key: self.from_rows[key] for key in read & self.from_rows.keys()}
            self.reuses_front |= bool(read & self.front)
        elif read & self.from_rows.keys():
            self.from_rows |= {id(each): each for each in made}
        return result


@torch.enable_grad()
def cut_after(context: TrainingContext, federation: Federation, layers: int) -> Cut:
    """See `Server.cut`. Raises an InputError if the model cannot be cut there."""
    layout = context.layout
    if context.task.spec.sequential:
        raise InputError("A model for sequences cannot be cut. Use algo=fedavg.")
    if not 0 <= layers <= len(layout.trainable_layers):
        raise InputError(
            f"The model has {len(layout.trainable_layers)} trainable layers, so it cannot be cut after {layers}. "
            "Use a lower algo.client_layers."
        )
    back = layout.within(layout.trainable_layers[layers:])
    names = layout.weights.names + layout.buffers.names
    tensors = dict(zip(names, layout.weights.tensors + layout.buffers.tensors, strict=True))
    front = tensors.keys() - back
    batch = sample_batch(context, federation.rows, np.resize(federation.train.rows[:ROWS], ROWS))
    sides = ({id(tensors[name]) for name in side.intersection(layout.weights.names)} for side in (front, back))
    watch = _Crossing(list(batch.values()), *sides)
    with left_unchanged(context.module), watch:
        context.task.forward(context.module.eval(), batch)
    if watch.reuses_front:
        raise InputError(
            f"Cut after {layers} layers, the model would use weights of the front behind the cut too. "
            "Use another algo.client_layers."
        )
    crossing = watch.crossing.values()
    total = watch.products.total()
    return Cut(
        Model(layout.weights.mask(front), layout.buffers.mask(front)),
        front_bytes=sum(tensors[name].nbytes for name in front),
        bytes_up=sum(each.nbytes for each in (*crossing, batch["y"])) // ROWS if back else 0,
        bytes_down=sum(each.nbytes for each in crossing if each.requires_grad) // ROWS,
        client_share=1.0 if watch.front_products is None or not total else watch.front_products / total,
    )

"""The inputs of a model whose data is a torch Dataset. A batch holds them as the columns x, x2, x3 and so on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fl_experiments.data.dataset import Spec
from fl_experiments.data.rows import Batch


class Input(NamedTuple):
    """One argument of the model. `Spec.encoding["inputs"]` holds these as lists."""

    column: str
    keyword: str | None
    """None if it is passed by position."""
    shape: tuple[int, ...]
    dtype: str
    """float, int64 or bool."""


def inputs_of(spec: Spec) -> tuple[Input, ...]:
    """The inputs, or () for data from any other source."""
    listed = spec.encoding.get("inputs", ())
    return tuple(Input(column, keyword, tuple(shape), dtype) for column, keyword, shape, dtype in listed)


def has_whole_inputs(spec: Spec) -> bool:
    """Whether `x` holds a torch Dataset's whole numbers, such as ids, to which noise cannot be added."""
    inputs = inputs_of(spec)
    return bool(inputs) and inputs[0].dtype != "float"


def call_model(model: Callable[..., Any], batch: Batch, spec: Spec) -> Any:
    """The model's output for all of the batch's inputs."""
    if len(spec.encoding.get("inputs", ())) < 2:
        return model(batch["x"])
    inputs = inputs_of(spec)
    by_position = [batch[each.column] for each in inputs if each.keyword is None]
    by_keyword = {each.keyword: batch[each.column] for each in inputs if each.keyword}
    return model(*by_position, **by_keyword)


def zero_inputs(spec: Spec, rows: int, device: torch.device, floats: torch.dtype) -> Batch:
    """A batch of zeros. An input as high and wide as the data's images is cropped to the size in `spec`."""
    inputs = inputs_of(spec)
    zeros = {}
    for column, _, shape, dtype in inputs:
        if len(shape) > 1 and shape[-2:] == inputs[0].shape[-2:]:
            shape = (*shape[:-2], *spec.shape[-2:])
        kind = floats if dtype == "float" else getattr(torch, dtype)
        zeros[column] = torch.zeros(rows, *shape, dtype=kind, device=device)
    return zeros


def describe_inputs(spec: Spec) -> str:
    """The inputs in words, for a message."""
    described = []
    for _, keyword, shape, dtype in inputs_of(spec):
        prefix = f"{keyword}=" if keyword else ""
        described.append(f"{prefix}{dtype} of the shape {list(shape)}")
    return ", ".join(described)

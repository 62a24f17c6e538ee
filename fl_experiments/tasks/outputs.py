"""From what a model returns to its logits."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from fl_experiments.data.dataset import Spec
from fl_experiments.errors import InputError


def possible_logits(output: Any, spec: Spec) -> dict[Any, Tensor]:
    """The tensors in a model's tuple or dict that could be its logits, by name or position. There is at least one."""
    tensors = {name: part for name, part in _parts(output) if isinstance(part, Tensor)}
    if "logits" in tensors:
        return {"logits": tensors["logits"]}
    if len(tensors) == 1:
        return tensors
    if fitting := {name: part for name, part in tensors.items() if _has_outputs(part, spec)}:
        return fitting
    raise InputError(
        f"The model returns a {type(output).__name__} in which no tensor has the data's {spec.outputs} outputs. "
        "Return the logits alone, or in a dict under 'logits'."
    )


def _has_outputs(part: Tensor, spec: Spec) -> bool:
    if spec.target == "segmentation":  # two classes may have one logit
        return part.dim() == 4 and part.shape[1] in (spec.outputs, 1 if spec.outputs == 2 else None)
    return part.shape[-1:] == (spec.outputs,)


def with_row_axis(output: Any, rows: int) -> Any:
    """The output with the axis of its rows, which a model's `squeeze()` drops from a batch of one row."""
    return output[None] if rows == 1 and isinstance(output, Tensor) and 1 not in output.shape else output


def _parts(output: Any) -> Iterable[tuple[Any, Any]]:
    """The items of a dict, a tuple, a named tuple or a dataclass, with their names or positions."""
    if isinstance(output, tuple | list):
        return zip(getattr(output, "_fields", range(len(output))), output, strict=True)
    return (output if isinstance(output, Mapping) else getattr(output, "__dict__", {})).items()

"""Wraps a run's module for inference: it prepares its inputs as evaluation does, or refuses if untrained.

A hook does the work, so the module keeps its class, its attributes and the names in its state dict.
"""

import inspect
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fl_experiments.data.augment import Crop
from fl_experiments.data.dataset import Spec
from fl_experiments.data.inputs import Input, inputs_of
from fl_experiments.errors import InputError
from fl_experiments.tasks.sequences import Sequences
from fl_experiments.tasks.task import Task


@dataclass(frozen=True, eq=False)
class PrepareInputs:
    """A forward pre-hook. It is no closure, so that the module can still be copied and pickled.

    Attributes:
        crop: The run's centre crop and normalisation.
        shape: The shape of one row, or of one step, after the crop.
        axes: For a model of sequences, its order of the axes batch, time and those of a step.
        own_task: A user's task that has its own `prepare`. That is then called, and decides about the crop too.
        inputs: The model's inputs, if the data came from a torch Dataset.
    """

    crop: Crop
    shape: tuple[int, ...]
    axes: list[int] | None
    own_task: Task | None
    inputs: tuple[Input, ...] = ()

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(self.inputs) > 1:
            return self._prepare_several(module, args, kwargs)
        if args:
            return (self._prepare_in_layout(args[0]), *args[1:]), kwargs
        name = next(iter(inspect.signature(module.forward).parameters))
        return args, kwargs | {name: self._prepare_in_layout(kwargs[name])}

    def _prepare_several(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Prepare several inputs, each of which the caller may give by position or by name."""
        names = [*inspect.signature(module.forward).parameters]
        given: dict[Any, Any] = dict(enumerate(args))
        given |= kwargs
        places: dict[str, int | str] = {}
        for number, item in enumerate(self.inputs):
            position = names.index(item.keyword) if item.keyword in names else number
            if position < len(args):
                places[item.column] = position
            else:
                places[item.column] = item.keyword or names[position]
        batch = {column: given[place].clone() for column, place in places.items()}
        if self.own_task is None:
            batch = self.crop.on_batch(batch, None)
        else:
            batch = self.own_task.prepare(_batch_of(batch["x"], self.own_task.spec) | batch, False)
        given |= {place: batch[column] for column, place in places.items()}
        return tuple(given[position] for position in range(len(args))), {name: given[name] for name in kwargs}

    def _prepare_in_layout(self, x: Tensor) -> Tensor:
        """Prepare inputs that need not be laid out as a batch is, and give them back in their own layout."""
        if self.axes is not None:
            batch_first = x.movedim(list(range(x.dim())), self.axes)
            return self._prepare(batch_first).permute(self.axes)
        if len(self.shape) == 3 and x.shape[1:] == (math.prod(self.shape),):  # an MLP takes flat images too
            return self._prepare(x.unflatten(1, self.shape)).flatten(1)
        return self._prepare(x)

    def _prepare(self, x: Tensor) -> Tensor:
        if self.own_task is not None:
            return self.own_task.prepare(_batch_of(x, self.own_task.spec), False)["x"]
        if not x.is_floating_point() or x.dim() < 3 or min(x.shape[-2:]) < (self.crop.size or 0):
            raise InputError(
                f"The model crops and normalises images itself, and cannot do so with {x.dtype} of the shape "
                f"{list(x.shape)}. Give it floats in the shape and range of the training data: bytes divided by 255."
            )
        return self.crop(x, None)


def _batch_of(x: Tensor, spec: Spec) -> dict[str, Tensor]:
    """A batch with these inputs, and with stand-ins for the other columns that a task may read."""
    label_shape = x.shape[:2] if spec.labels_per_step else x.shape[:1]
    if spec.target == "class":
        labels = x.new_zeros(label_shape, dtype=torch.long)
    elif spec.target == "segmentation":
        labels = torch.zeros_like(x[:, 0], dtype=torch.long)
    else:
        labels = x.new_zeros(*label_shape, spec.outputs)
    keys = torch.arange(len(x), device=x.device)
    batch = {"x": x.clone(), "y": labels, "key": keys}  # a task may change its batch in place
    if spec.sequential:
        batch["length"] = torch.full_like(keys, x.shape[1])
    return batch


class Scripted(nn.Module):
    """Holds a TorchScript module, which can carry no hook itself."""

    def __init__(self, script: nn.Module) -> None:
        super().__init__()
        self.script = script

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.script(x, *args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.script.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.script.load_state_dict(*args, **kwargs)


def with_preparation(module: nn.Module, task: Task) -> nn.Module:
    """The module in eval mode, taking rows as the data has them.

    A language model gets no hook: its task prepares only the targets, by shifting or masking the tokens.
    """
    crop = task.crop or Crop()
    has_own_prepare = not type(task).prepare.__module__.startswith("fl_experiments.")
    if task.spec.target == "tokens" or not (has_own_prepare or crop.size or _normalises(crop)):
        return module.eval()
    axes = task.permute if isinstance(task, Sequences) else None
    hook = PrepareInputs(crop, task.spec.shape, axes, task if has_own_prepare else None, inputs_of(task.spec))
    if isinstance(module, torch.jit.ScriptModule):
        module = Scripted(module)
    module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    return module.eval()


def refuse_calls(module: nn.Module, reason: str) -> nn.Module:
    """The module with its tensors, but raising an InputError when it is called. So do its parts, as for `generate`."""
    if isinstance(module, torch.jit.ScriptModule):
        module = Scripted(module)
    for part in module.modules():
        if not isinstance(part, torch.jit.ScriptModule):
            part.register_forward_pre_hook(partial(_refuse, reason), prepend=True)
    return module.eval()


def _refuse(reason: str, *_: Any) -> NoReturn:
    raise InputError(reason)


def without_preparation(module: nn.Module) -> nn.Module:
    """Undo `with_preparation` in place. In a run the task prepares the inputs, and it must be done only once."""
    for key in _hooks(module):
        del module._forward_pre_hooks[key]
        del module._forward_pre_hooks_with_kwargs[key]
    return module.script if isinstance(module, Scripted) else module


def crop_for(given: nn.Module | None, crop: Crop | None, spec: Spec) -> Crop | None:
    """A run's crop. A `given` model from an earlier run keeps its size and normalisation, unless the keys set them."""
    if given is None:
        return crop
    for hook in _hooks(given).values():
        earlier = hook.crop
        if not (earlier.size or _normalises(earlier)):
            continue
        if len(spec.shape) != 3 or min(spec.shape[1:]) < (earlier.size or 0):
            raise InputError(
                f"The given model was trained on images of the shape {list(hook.shape)}, which it crops or normalises, "
                f"and this data's rows have the shape {list(spec.shape)}. Reshape them, or load its state dict into a "
                "new module."
            )
        crop = crop or Crop()
        crop = replace(crop, size=crop.size or earlier.size)
        if not _normalises(crop):
            crop = replace(crop, mean=earlier.mean, std=earlier.std)
    return crop


def require_one_normalisation(module: nn.Module, crop: Crop | None) -> None:
    """Refuse a run that would normalise images for a model which has an earlier run's model, and its hook, inside."""
    inner = [hook.crop for part in module.modules() for hook in _hooks(part).values()]
    if crop is not None and _normalises(crop) and any(map(_normalises, inner)):
        raise InputError(
            "A part of the model comes from an earlier run and normalises its inputs itself, so they would be "
            "normalised twice. Remove augment.mean, augment.std and augment.subtract_mean."
        )


def _hooks(module: nn.Module) -> dict[int, PrepareInputs]:
    return {key: hook for key, hook in module._forward_pre_hooks.items() if isinstance(hook, PrepareInputs)}


def _normalises(crop: Crop) -> bool:
    return bool(crop.mean or crop.std)

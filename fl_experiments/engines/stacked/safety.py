"""Decides from a module's structure whether its stacked form can replace it. In doubt, it cannot.

A stacked form repeats the module's operations, on padded batches and with other tensors in place of its own. So the
module must be a plain function of its tensors that treats each row by itself. BatchNorm and dropout are the exceptions,
since `layers.py` has exact rules for them.
"""

import itertools
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from fl_experiments.core.loss import Batch
from fl_experiments.core.randomness import GlobalGenerators
from fl_experiments.data.inputs import inputs_of
from fl_experiments.data.rows import Rows
from fl_experiments.engines.feed import cloned, sample_batch
from fl_experiments.engines.stacked import layers
from fl_experiments.engines.stacked.layers import Unstackable
from fl_experiments.models.accelerated import RECURRENT
from fl_experiments.models.state import HiddenState, left_unchanged
from fl_experiments.models.structure import backward_nodes, hooked_part, tensors_in
from fl_experiments.tasks.context import TrainingContext

MOST_ROWS = 256
_MIXES_ROWS = "the rows of a batch affect each other"


def require_safe(context: TrainingContext, rows: Rows, sample: np.ndarray) -> None:
    """Watch the module at work on a batch of the sample's size, and raise Unstackable unless it is safe to stack."""
    module = context.module
    if name := hooked_part(module):
        raise Unstackable(f"'{name}' holds a hook")
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise Unstackable("the model is TorchScript, or holds some")
    if name := HiddenState(module).unknown:
        raise Unstackable(f"the model holds '{name}', a random generator or another object whose state is hidden")
    # The batch gets a size that no other axis has, so that the axis of the rows can be told by its length.
    sizes = {size for tensor in module.parameters() for size in tensor.shape} | set(context.task.spec.shape)
    free = (count for count in itertools.count(min(max(len(sample), 7), MOST_ROWS)) if count not in sizes)
    index = np.resize(sample, next(free))
    if rows.lengths is not None:  # among packed steps, the middle row then has no more than its share
        index[len(index) // 2] = rows.lengths.argmin()
    batch = sample_batch(context, rows, index)
    for training in (True, False):
        with left_unchanged(module) as state, torch.set_grad_enabled(training):
            module.train(training)
            for layer in module.modules():  # BatchNorm may mix the rows, and would hide what else does
                if training and layers.rule_for(layer) is layers.batch_norm:
                    layer.eval()
            _require_plain_function(context, batch, state)


def _require_plain_function(context: TrainingContext, batch: Batch, state: HiddenState) -> None:
    module = context.module
    task = context.task
    generators = GlobalGenerators()
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    inputs = cloned(batch)
    with _ModelWatcher(context) as clean:
        output = task.forward(module, inputs)
    if any(isinstance(node, BackwardCFunction) for node in backward_nodes(output)):
        raise Unstackable("the model defines a backward pass of its own")
    moved = (name for name, before in buffers.items() if not _equal(before, module.get_buffer(name)).all())
    if name := next(moved, None):
        raise Unstackable(f"the model changes its buffer '{name}'")
    if name := state.changed():
        raise Unstackable(f"the model changes '{name}' (all clients share that, and no checkpoint holds it)")
    if clean.reasons:
        raise Unstackable(clean.reasons[0])
    if generators.have_moved():
        raise Unstackable("the model draws random numbers, other than for dropout")
    _require_separate_rows(context, batch, clean.results)


def _require_separate_rows(context: TrainingContext, batch: Batch, clean: list[Tensor]) -> None:
    """Put NaN into one row, and require that no intermediate value changes in more than that row's share of entries.

    NaN spreads even through a factor of 0. Intermediate values show a batch statistic that the output does not use yet.
    """
    count = len(batch["x"])
    middle = count // 2
    spoilt = cloned(batch)
    for name in [each.column for each in inputs_of(context.task.spec)] or ["x"]:
        column = batch[name]
        if column.is_floating_point():
            spoilt[name][middle] = torch.nan
        else:  # whole numbers have no NaN, so the row takes another row's values
            differs = (column != column[middle]).reshape(count, -1).any(1)
            spoilt[name][middle] = column[differs.int().argmax()]
    for inputs in (spoilt, cloned(batch)):  # a model that reads its input as indices fails on the first
        with suppress(IndexError, RuntimeError, ValueError), _ModelWatcher(context, rows=count) as poisoned:
            output = context.task.forward(context.module, inputs)
            break
    else:
        raise Unstackable("the model fails on a row of NaN")
    others = torch.arange(count) != middle
    if any(part[others].isnan().any() for part in tensors_in(output)) or len(clean) != len(poisoned.results):
        raise Unstackable(_MIXES_ROWS)
    for before, after in zip(clean, poisoned.results, strict=True):
        if before.shape != after.shape or count * (~_equal(before, after)).sum() > before.numel():
            raise Unstackable(_MIXES_ROWS)


def _has_own_gradient(name: str, settings: dict[str, Any]) -> bool:
    """Whether an embedding has a setting that its stacked form would lose."""
    is_padded_bag = name == "embedding_bag" and settings.get("padding_idx") is not None
    return is_padded_bag or bool(settings.get("scale_grad_by_freq"))


def _equal(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())


class NeutralDropout(TorchFunctionMode):
    """Dropout keeps every value. A layer of it still scales them; that inside attention or recurrence is off."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.dropout, F.dropout2d):
            is_scaled = kwargs["training"] and kwargs["p"] < 1
            return args[0] / (1 - kwargs["p"]) if is_scaled else args[0]
        if torch.is_grad_enabled():  # in eval mode its draws should show
            args, kwargs = _without_inner_dropout(func, args, kwargs or {})
        return func(*args, **kwargs or {})


def _without_inner_dropout(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if func is F.multi_head_attention_forward:
        return args, kwargs | {"training": False}
    if func is F.scaled_dot_product_attention:
        if len(args) > 4:
            return (*args[:4], 0.0, *args[5:]), kwargs
        return args, kwargs | {"dropout_p": 0.0}
    if func in RECURRENT:  # its only float is the chance
        return [0.0 if isinstance(each, float) else each for each in args], kwargs
    return args, kwargs


class _ModelWatcher(NeutralDropout):
    """Sees every torch call of a forward pass. It keeps their results, and notes what a stacked form would lose.

    Given the number of `rows`, it puts NaN in the middle row after each layer, since the input's may have been cleaned.
    """

    def __init__(self, context: TrainingContext, rows: int | None = None) -> None:
        super().__init__()
        module = context.module
        self.rows = rows
        self.device = context.device.type
        self.storages = {each.untyped_storage().data_ptr() for each in (*module.parameters(), *module.buffers())}
        self.reads_tokens = bool(context.task.spec.vocabulary)
        self.with_gradients = torch.is_grad_enabled()
        self.with_autocast = torch.is_autocast_enabled(self.device)
        self.reasons: list[str] = []
        self.results: list[Tensor] = []

    def _changes_modes(self, args: Any, kwargs: Any, result: Any) -> bool:
        """Whether a call ran in another grad mode or precision than the pass.

        Tokens have no gradient, so grad mode cannot matter to a table of positions that no weight enters.
        """
        if torch.is_autocast_enabled(self.device) != self.with_autocast:
            return True
        if torch.is_grad_enabled() == self.with_gradients:
            return False
        has_gradient = bool(tensors_in(result)) and any(each.requires_grad for each in tensors_in((args, kwargs)))
        return has_gradient or not self.reads_tokens

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        held = [each for each in tensors_in((args, kwargs)) if each.untyped_storage().data_ptr() in self.storages]
        versions = [each._version for each in held]
        if func is Tensor.register_hook or getattr(func, "__self__", None) is Tensor.grad_fn:
            self.reasons.append("the model puts a hook on a tensor")
        if name in ("embedding", "embedding_bag") and _has_own_gradient(name, kwargs or {}):
            self.reasons.append("vmap would lose an embedding's padding_idx or scale_grad_by_freq")
        if name in ("dropout", "dropout2d") and (kwargs or {}).get("training") and not self.with_gradients:
            self.reasons.append("the model keeps dropout on in eval mode")

        result = super().__torch_function__(func, types, args, kwargs)
        if self._changes_modes(args, kwargs, result) or func in (torch.autograd.grad, Tensor.backward):
            self.reasons.append("the model changes grad mode or precision, as torch.no_grad does")
        if (held and name == "__set__") or versions != [each._version for each in held]:
            self.reasons.append("the model changes its own tensors")
        if held and isinstance(result, Tensor) and result.is_floating_point() and result.shape[:1] == (self.rows,):
            result = result.index_fill(0, torch.tensor(len(result) // 2, device=result.device), torch.nan)
        if "empty" not in name:
            self.results += [each.detach().clone() for each in tensors_in(result)]
        return result

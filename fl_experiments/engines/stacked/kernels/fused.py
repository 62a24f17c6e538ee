"""SGD without stored gradients: the fastest path of the stacked engine.

The gradient at the output is scaled by each client's negative rate. Everything behind it is linear in that gradient,
so a linear layer adds its update straight onto its weights, in one batched product. The closing run of linear and
ReLU layers is differentiated here by hand; whatever comes before it goes through autograd.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fl_experiments.core.loss import LOSS, Batch, Loss
from fl_experiments.core.mixup import mixed_loss
from fl_experiments.core.requests import Fit, tables_of
from fl_experiments.data.rows import Rows, TensorRows
from fl_experiments.engines.feed import Chunk
from fl_experiments.engines.learner import MetricSums
from fl_experiments.engines.stacked import layers
from fl_experiments.engines.stacked.kernels.deferred import Deferred, deferrable
from fl_experiments.engines.stacked.kernels.dense import Dense, DescendInBackward, SgdTensor, descend_all
from fl_experiments.engines.stacked.kernels.factors import ThinProducts
from fl_experiments.engines.stacked.layers import Mode
from fl_experiments.engines.stacked.program import Op, Program
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.losses import FEW_CLASSES, CrossEntropy, Nll
from fl_experiments.tasks.supervised import Classification
from fl_experiments.tasks.task import Task

SMALL_REGRESSION = 10_000
"""With at most this many weights, the time of a step is mostly Python's overhead."""
_row_numbers: WeakKeyDictionary[Rows, Rows] = WeakKeyDictionary()


def obstacle(context: TrainingContext, program: Program) -> str | None:
    """Why the fused path cannot serve a run's model, optimizer and task, if it cannot."""
    task = context.task
    readers = Counter(name for op in program.ops for name in op.tensors.values())
    has_own_code = type(task).forward is not Task.forward or type(task).training_loss is not Task.training_loss
    reasons = {
        "the model runs through vmap": program.path != "layers",
        "the optimizer is not SGD": context.optimizer.make is not torch.optim.SGD,
        "momentum is dampened": all(context.optimizer.settings.get(name) for name in ("momentum", "dampening")),
        "gradients are measured": context.gradient_statistics or context.layer_norms,
        "a tensor is tied, used twice or unused": any(readers[name] != 1 for name in context.layout.weights.names),
        "precision is mixed": context.bfloat16,
        "the loss can ignore a whole batch": task.may_skip,
        "the task has its own forward pass or auxiliary losses": has_own_code or any(task.auxiliary_weights.values()),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class Sections:
    """A program as a trunk, and a head: the closing run of linear and ReLU layers."""

    def __init__(self, context: TrainingContext, program: Program, reads_rows: bool = True) -> None:
        """`reads_rows` is False if the program's input is not the data, but the output of a frozen front."""
        self.program = program
        ops = list(program.ops)
        cut = len(ops)
        while cut and ops[cut - 1].rule in (layers.linear, layers.relu) and ops[cut - 1].inputs == (cut - 1,):
            cut -= 1
        self.cut = cut
        self.in_dense = {name for op in ops if op.rule is layers.linear for name in op.tensors.values()}
        self.in_trunk = {name for op in ops[:cut] for name in op.tensors.values()}
        self.trunk_only_flattens = all(op.rule is layers.flatten for op in ops[:cut])
        rules = [op.rule for op in ops[cut:]]
        is_plain = self.trunk_only_flattens and context.optimizer.plain_sgd and _has_plain_cross_entropy(context)
        self.is_regression = is_plain and rules == [layers.linear] and context.layout.weights.size <= SMALL_REGRESSION
        """Whether this is softmax regression by plain SGD, of at most `SMALL_REGRESSION` weights."""
        has_one_hidden_layer = rules == [layers.linear, layers.relu, layers.linear]
        has_small_head = has_one_hidden_layer and _size(program, ops[-1]) <= SMALL_REGRESSION
        self.is_shallow = self.is_regression or (is_plain and has_small_head)
        """The same, or with one hidden layer before it."""
        has_head = cut < len(ops)
        self.deferrable = deferrable(context, ops[:cut], ops[cut]) if has_head and reads_rows else None
        """The number of the head's first matrix among the weights, if that may be kept in factors."""
        kernels = ops[cut].kernels if has_head else None
        self.thin_products = kernels or ThinProducts()

    def in_place(self, context: TrainingContext, request: Fit) -> tuple[Tensor | None, Fit]:
        """For the kernel of softmax regression: the rows as they are stored, and a request whose `x` is their places.

        Copying a round's rows first would take as long as training on them. Where the kernel cannot read the rows as
        they are stored, it gives None and the request unchanged.
        """
        rows = request.tables[0]
        last = self.program.ops[-1]
        is_served = self.is_regression and last.kernels and {"weight", "bias"} == last.tensors.keys()
        is_stored = type(rows) is TensorRows and context.task.crop is None and len(set(request.tables)) == 1
        if not (is_served and is_stored and len(context.layout.weights.names) == 2):
            return None, request
        columns = cast(TensorRows, rows).columns
        x = columns["x"]
        inputs = self.program.constants[last.tensors["weight"]].shape[1]
        if x.dtype != context.dtype or not x.is_contiguous() or x.numel() != len(x) * inputs or "y" not in columns:
            return None, request
        if rows not in _row_numbers:
            _row_numbers[rows] = TensorRows({"x": torch.arange(len(x)), "y": columns["y"]})
        return x.view(len(x), -1), replace(request, tables=tables_of(_row_numbers[rows], len(request)))


def _size(program: Program, op: Op) -> int:
    return program.constants[op.tensors["weight"]].numel()


def _suits_regression_kernel(first: Any, last: Any) -> bool:
    """For a shallow head's first and last `Dense`: all of it must train, and any hidden layer must be in factors."""
    has_hidden_layer = first is not last
    if not first.sgd_bias or bool(first.deferred) != has_hidden_layer:
        return False
    return bool(last.kernels and last.sgd_weight and last.sgd_bias)


class FusedLearner:
    """Takes the fused step for a fixed set of active clients."""

    def __init__(
        self,
        context: TrainingContext,
        sections: Sections,
        sgd: dict[str, SgdTensor],
        buffers: dict[str, Tensor],
        rate: Tensor,
        deferred: Deferred | None,
        *,
        table: Tensor | None = None,
    ) -> None:
        """With a `table` from `Sections.in_place`, a chunk's `x` holds the rows' places in it."""
        self.context = context
        self.rate = rate
        ops = sections.program.ops
        cut = sections.cut
        tensors = {name: each.tensor for name, each in sgd.items()}
        leaves = {
            name: each.detach().requires_grad_() for name, each in tensors.items() if name not in sections.in_dense
        }
        self.others = [(sgd[name], leaf) for name, leaf in leaves.items()]
        bound = sections.program.bind(tensors | leaves | buffers, len(rate))
        dense = [Dense(op, bound[n], sgd) if op.rule is layers.linear else None for n, op in enumerate(ops)]
        self.trunk = list(zip(ops[:cut], bound, dense, strict=False))
        self.head = dense[cut:]
        if self.head and (first := self.head[0]):
            first.deferred = deferred
        self.trunk_trains = not sections.in_trunk.isdisjoint(sgd)
        self.trunk_only_flattens = sections.trunk_only_flattens
        self.has_kernel = sections.is_shallow and _suits_regression_kernel(self.head[0], self.head[-1])
        self.table = table
        self.token = rate.new_zeros(()).requires_grad_()

    def train(self, chunk: Chunk) -> Iterator[MetricSums]:
        """Take the chunk's steps. Their losses are computed afterwards, all at once."""
        real = chunk.real
        if self.table is not None:
            outputs = self._by_kernel(chunk, self.table, chunk.batch["x"])
        else:
            x = chunk.batch["x"]
            if self.trunk_only_flattens:
                x = self._trunk(x.flatten(0, 1), Mode(chunk.clients)).unflatten(0, x.shape[:2])
            if self.has_kernel and x.dim() == 4:
                outputs = self._by_kernel(chunk, x.flatten(0, 2), torch.arange(chunk.rows.size).view(chunk.rows.shape))
            else:
                outputs = torch.stack([*self._steps(chunk, x)])

        def summed(values: Tensor) -> Tensor:
            values = values.view(chunk.rows.shape)
            if real is not None:
                values = values.where(real, 0)
            return values.sum((0, 2))

        rows = {name: column.flatten(0, 2) for name, column in chunk.batch.items()}
        loss = self._loss(outputs.flatten(0, 2), rows)
        sides = {LOSS: (loss.total, loss.denominator), **loss.shares}
        yield {name: (summed(total), summed(count)) for name, (total, count) in sides.items()}

    def _by_kernel(self, chunk: Chunk, table: Tensor, places: Tensor) -> Tensor:
        last: Any = self.head[-1]
        hidden = self.head[0] if len(self.head) > 1 else None
        tensors = last.sgd_weight, last.sgd_bias
        counts = self._row_counts(chunk)
        return last.kernels.regress(table, places, chunk.batch["y"], counts, tensors, hidden)

    def _loss(self, output: Tensor, rows: Batch) -> Loss:
        task = self.context.task
        return mixed_loss(partial(task.loss, task.with_output_axis(output)), rows)

    def _steps(self, chunk: Chunk, x: Tensor) -> Iterator[Tensor]:
        """Take each step, and give its output."""
        change_at = self._softmax_change(chunk) if _has_plain_cross_entropy(self.context) else self._any_change(chunk)
        for step, features in enumerate(x.unbind()):
            if not self.trunk_only_flattens:
                keys = chunk.batch["key"][step] if "key" in chunk.batch else None
                real = None if chunk.real is None else chunk.real[step]
                features = self._trunk(features, Mode(chunk.clients, real, keys))
            values = [features.detach() if self.trunk_trains else features]
            for dense in self.head:
                values.append(dense.forward(values[-1]) if dense else values[-1].relu())
            self._descend(features, values, change_at(step, values[-1]))
            yield values[-1]

    def _trunk(self, x: Tensor, mode: Mode) -> Tensor:
        values = [x]
        for op, params, dense in self.trunk:
            inputs = [values[position] for position in op.inputs]
            values.append(
                DescendInBackward.apply(*inputs, self.token, dense) if dense else op.run(mode, params, *inputs)
            )
        return values[-1] if self.trunk_trains else values[-1].detach()

    def _descend(self, features: Tensor, values: Sequence[Tensor], change: Tensor) -> None:
        for number in reversed(range(len(self.head))):
            if dense := self.head[number]:
                change = dense.descend(values[number], change, pass_on=number > 0 or self.trunk_trains)
            else:
                change = torch.ops.aten.threshold_backward.default(change, values[number + 1], 0)
        if self.trunk_trains:
            leaves = [self.token, *(leaf for _, leaf in self.others)]
            changes = torch.autograd.grad(features, leaves, change, allow_unused=True)
            pairs = zip(self.others, changes[1:], strict=True)
            descend_all([(sgd, gradient) for (sgd, _), gradient in pairs if gradient is not None])

    def _row_weights(self, denominator: Tensor, real: Tensor | None) -> Tensor:
        """What each row's loss counts in its client's step: the negative rate over the batch's denominator."""
        counted = torch.ones_like(denominator) if real is None else real.to(denominator.dtype)
        if self.context.task.criterion.reduction != "sum":
            counted = counted / (denominator * counted).sum(-1, keepdim=True)
        return counted * -self.rate[:, None]

    def _row_counts(self, chunk: Chunk) -> Tensor:
        """`_row_weights` of all steps, for a loss in which every row has the denominator 1."""
        if chunk.real is not None:
            return self._row_weights(self.rate.new_ones(chunk.rows.shape), chunk.real)
        rows = 1 if self.context.task.criterion.reduction == "sum" else chunk.rows.shape[2]
        return (self.rate / -rows).view(-1, 1).expand(chunk.rows.shape)

    def _softmax_change(self, chunk: Chunk) -> Callable[[int, Tensor], Tensor]:
        """Cross entropy's gradient is the softmax less the one-hot label."""
        weight = self._row_counts(chunk)[..., None]
        weights = weight.unbind()
        offsets: list[Tensor] = []

        def change(step: int, output: Tensor) -> Tensor:
            if not offsets:  # only now is the output's width known
                offset = weight.new_zeros(*chunk.rows.shape, output.shape[-1])
                offsets.extend(offset.scatter_(3, chunk.batch["y"][..., None], -weight).unbind())
            return offsets[step].addcmul_(_softmax(output), weights[step])

        return change

    def _any_change(self, chunk: Chunk) -> Callable[[int, Tensor], Tensor]:
        """The gradient of any other loss, by autograd."""

        def change(step: int, output: Tensor) -> Tensor:
            output = output.detach().requires_grad_()
            real = None if chunk.real is None else chunk.real[step]
            rows = {name: column[step].flatten(0, 1) for name, column in chunk.batch.items()}
            loss = self._loss(output.flatten(0, 1), rows)
            weight = self._row_weights(loss.denominator.view(output.shape[:2]), real)
            return torch.autograd.grad(loss.total, output, weight.flatten())[0]

        return change


def _softmax(logits: Tensor) -> Tensor:
    """The softmax of clients × rows × classes. With few classes, a CPU is faster along the first axis."""
    if logits.shape[2] < FEW_CLASSES and logits.is_cpu:
        return logits.permute(2, 0, 1).softmax(0).permute(1, 2, 0)
    return logits.softmax(2)


def _has_plain_cross_entropy(context: TrainingContext) -> bool:
    criterion = context.task.criterion
    plain = type(criterion) in (CrossEntropy, Nll) and not getattr(criterion, "label_smoothing", 0)
    return plain and not criterion.tensors and type(context.task) is Classification and not context.task.mixup

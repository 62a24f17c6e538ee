"""The loop engine's gradients for each row. The model and the loss see every row as a batch of its own.

So no row can reach another's gradient, whatever they compute. `vmap` runs many such batches at once. What it cannot
run takes one row after another.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from fl_experiments.core.loss import Batch, Loss
from fl_experiments.core.objective import Objective
from fl_experiments.engines.learner import Learner, Piece, RowsOfPiece
from fl_experiments.engines.row_gradients import Convolution, RowGradients
from fl_experiments.errors import InputError, is_out_of_memory


def row_gradients(learner: Learner, objective: Objective, pieces: Sequence[Piece]) -> Iterator[RowsOfPiece]:
    """The gradients and losses of the pieces' rows, for some rows at a time.

    A piece has several rows, or else the pieces of one `part` are one row's chunks of time.
    """
    for _, part in groupby(pieces, lambda piece: piece.part):
        first, *later = part
        if len(first.batch["x"]) == 1:
            yield one_row(learner, objective, [first, *later])
            continue
        together: RowsOfPiece | None
        try:
            together = many_rows(learner, objective, first)
        except (RuntimeError, InputError) as error:  # the model has taken a branch that its trial did not show
            if is_out_of_memory(error):
                raise
            together = None
        if together is None:
            yield from (one_row(learner, objective, [row]) for row in single_rows(first.batch))
        else:
            yield together


def single_rows(batch: Batch) -> list[Piece]:
    """Each row of a batch as a piece."""
    rows = range(len(batch["x"]))
    return [Piece({name: column[row : row + 1] for name, column in batch.items()}, part=row) for row in rows]


def one_row(learner: Learner, objective: Objective, chunks: Sequence[Piece]) -> RowsOfPiece:
    """The reference: an ordinary backward pass on a batch of one row."""
    losses = []
    for chunk in chunks:
        loss = objective.loss(learner.view(chunk))
        loss.total.sum().backward()
        losses.append((loss.total.detach(), loss.denominator, dict(loss.shares)))
    gradients = RowGradients(learner.context.dtype, learner.gradients(fill=False))
    learner.set_gradients({})
    return gradients, Loss(*tree_map(lambda *parts: sum(parts), *losses)), None


def many_rows(learner: Learner, objective: Objective, piece: Piece) -> RowsOfPiece:
    """The same for all rows of a piece at once. Raises RuntimeError for a model or loss that `vmap` cannot run."""
    weights = learner.context.layout.weights
    rows = len(piece.batch["x"])
    trainable = {number: tensor for number, tensor in enumerate(weights.tensors) if tensor.requires_grad}
    gradients = RowGradients(learner.context.dtype)
    observer = learner.observer
    caller = _Caller(learner.context.module)
    copies = {number: gradients.copies(number, each.expand(rows, *each.shape)) for number, each in trainable.items()}

    def loss_of_row(row_weights: dict[int, Tensor], row: Batch) -> tuple[Any, ...]:
        outputs: list[Any] = []
        if observer:  # it gets the outputs once they have left vmap
            learner.observer = lambda output, _: outputs.append(output)
        named = {f"module.{weights.names[number]}": tensor for number, tensor in row_weights.items()}
        shared = {id(row_weights[number]): (number, weight) for number, weight in trainable.items()}
        with _SharedWeights(gradients, shared):
            loss = functional_call(caller, named, (lambda: objective.loss(learner.view(Piece(row))),))
        return loss.total, loss.denominator, dict(loss.shares), outputs

    batches = {name: column[:, None] for name, column in piece.batch.items()}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # an operation that vmap runs row by row
            results = vmap(loss_of_row, randomness="different")(copies, batches)
    finally:
        learner.observer = observer
    total, denominator, shares, outputs = tree_map(lambda each: each.flatten(0, 1), results)
    gradients.backward(total, unwatched=list(trainable.values()))
    for output in outputs:
        observer(output, piece)  # type: ignore[misc]
    return gradients, Loss(total.detach(), denominator, shares), None


class _Caller(nn.Module):
    """Lets `functional_call` replace the module's weights for a whole function, since a loss may read them too."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[[], Loss]) -> Loss:
        return function()


class _SharedWeights(TorchFunctionMode):
    """Runs linear layers and convolutions with the one weight that all rows share, which is far faster than copies."""

    def __init__(self, gradients: RowGradients, weights: dict[int, tuple[int, Tensor]]) -> None:
        """`weights` has each weight's number and values, under the id of a row's copy."""
        super().__init__()
        self.gradients = gradients
        self.weights = weights

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.max_pool2d and args[0].is_cpu and not kwargs.get("return_indices"):
            channels_last = args[0].movedim(-3, -1).contiguous().movedim(-1, -3)  # several times faster on a CPU
            return func(channels_last, *args[1:], **kwargs).contiguous()
        if func is F.embedding and (padding := kwargs.get("padding_idx")) is not None:
            y = func(*args, **kwargs | {"padding_idx": None})  # vmap would honour it for the first row only
            return y.where((args[0] != padding % len(args[1]))[..., None], y.detach())
        is_layer = func in (F.linear, F.conv1d, F.conv2d, F.conv3d) and len(args) > 1 and args[1].dim() > 1
        if is_layer and id(args[1]) in self.weights:
            return self._layer(func, args, kwargs)
        return func(*args, **kwargs)

    def _layer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        x, copy = args[:2]
        number, weight = self.weights[id(copy)]
        bias = args[2] if len(args) > 2 else kwargs.get("bias")
        settings = kwargs.copy()
        settings.pop("bias", None)
        convolution = None if func is F.linear else Convolution(*args[3:], **settings)

        def layer(rows: Tensor) -> Tensor:
            leading = rows.shape[: 1 - weight.dim()]
            y = func(rows.flatten(0, len(leading) - 1), weight.detach(), None, *args[3:], **settings)
            y = y.unflatten(0, leading)
            return self.gradients.tap(number, weight.shape, convolution, rows, y) if torch.is_grad_enabled() else y

        y = _OnAllRows.apply(layer, x, copy)
        return y if bias is None else y + bias.to(y.dtype).view(-1, *[1] * (weight.dim() - 2))


class _OnAllRows(torch.autograd.Function):
    """Inside `vmap`, calls a function on the values of all rows. `copy` only ensures that `vmap` has an axis to see."""

    @staticmethod
    def forward(function: Callable[[Tensor], Tensor], x: Tensor, copy: Tensor) -> Tensor:
        raise RuntimeError("A layer is called inside another of torch's transforms.")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: Any, function: Callable[[Tensor], Tensor], x: Tensor, copy: Tensor) -> tuple[Tensor, int]:
        rows = x.expand(info.batch_size, *x.shape) if axes[1] is None else x.movedim(axes[1], 0)
        return function(rows), 0

"""How an algorithm changes a local step: with a loss of its own, or with a rule for the gradient."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fl_experiments.core.layout import Model
from fl_experiments.core.loss import Batch, Loss
from fl_experiments.core.mixup import PARTNER_SHARE, mixed_loss


@dataclass(frozen=True, eq=False)
class Pass:
    """What an objective's loss sees: the rows of all clients in a block, as one ordinary batch.

    Compute row by row. For anything over a client's batch, use `client_total` or `per_client`: the batch holds other
    clients' rows and padding too. A loss that is found to mix rows otherwise is trained one client at a time.

    Attributes:
        task: The run's `Task`. `task.training_loss(output, batch)` is the ordinary loss.
        batch: The columns `x` and `y`, and `key`, an int64 for each row from which to draw random numbers.
    """

    task: Any
    batch: Batch
    _run: Callable[[Batch, str | None, bool], Any]
    _clients: int
    _real: Tensor | None
    _constants: Mapping[str, Tensor]

    def forward(self, x: Tensor | None = None, features: bool = False) -> Any:
        """Run the model that is being trained.

        Args:
            x: Another view of the batch's rows, such as an augmented one. By default, `batch["x"]`.
            features: Whether to give the input of the model's head too.

        Returns:
            The logits, of shape (rows, outputs). With `features`, the pair of logits and features.
        """
        return self._run(self.batch if x is None else self.batch | {"x": x}, None, features)

    @torch.no_grad()
    def teacher(self, name: str, x: Tensor | None = None, features: bool = False) -> Any:
        """As `forward`, for the model `Objective.teachers[name]`, in eval mode and without a gradient."""
        return self._run(self.batch if x is None else self.batch | {"x": x}, name, features)

    def number(self, name: str) -> Tensor:
        """`Objective.numbers[name]` for each row, of shape (rows,)."""
        return self._for_rows(self._constants[name])

    def tensor(self, name: str, index: Tensor | None = None) -> Tensor:
        """Give each row its client's part of one of the objective's `tensors` or `variables`.

        Args:
            name: The name of a tensor of shape (clients, n, ...).
            index: An entry among the n for each row, such as its label.

        Returns:
            A tensor of shape (rows, n, ...), or with an index (rows, ...).
        """
        values = self._constants[name]
        if index is None:
            return self._for_rows(values)
        return values[self._for_rows(torch.arange(self._clients, device=index.device)), index]

    def client_total(self, values: Tensor) -> Tensor:
        """For each row, the sum of `values`, of shape (rows,), over its client's rows in this batch."""
        return self._for_rows(self.sum_by_client(values))

    def sum_by_client(self, values: Tensor) -> Tensor:
        """The sum of `values`, of shape (rows,), over each client's rows. The result has the shape (clients,)."""
        values = values.view(self._clients, -1)
        return (values if self._real is None else values.where(self._real, 0)).sum(1)

    def per_client(self, function: Callable[..., Tensor], *columns: Tensor) -> Tensor:
        """Compute a number from each client's batch as a whole, such as a penalty on its features' correlation.

        Args:
            function: From one client's rows of each column, without padding, to a scalar tensor.
            columns: Tensors of shape (rows, ...).

        Returns:
            For each row its client's number, of shape (rows,). `Loss.plus` takes it as it is.
        """
        width = len(columns[0]) // self._clients
        counts = [width] * self._clients if self._real is None else self._real.sum(1).clamp(min=1).tolist()
        batches = zip(counts, *(column.split(width) for column in columns), strict=True)
        return self._for_rows(torch.stack([function(*(part[:count] for part in parts)) for count, *parts in batches]))

    def _for_rows(self, values: Tensor) -> Tensor:
        return values.repeat_interleave(len(self.batch["x"]) // self._clients, dim=0)


def supervised(step: Pass) -> Loss:
    """The task's ordinary loss."""
    return step.task.training_loss(step.forward(), step.batch)


def loss_of(objective: "Objective", step: Pass) -> Loss:
    """The objective's loss. Under mixup it is taken with both labels of each row, so no loss needs to know of mixup."""
    if PARTNER_SHARE not in step.batch:
        return objective.loss(step)
    # The pass with the partners' labels reuses the outputs of the first, and so has the same dropout masks.
    outputs: dict[tuple[str | None, bool], list[Any]] = defaultdict(list)

    def with_labels(labelled: Batch) -> Loss:
        def run(batch: Batch, teacher: str | None, features: bool) -> Any:
            if batch["x"] is not step.batch["x"]:  # another view of the rows may depend on their labels
                return step._run(batch, teacher, features)
            kept = outputs[teacher, features]
            if labelled is not step.batch:
                return kept.pop(0) if kept else step._run(batch, teacher, features)
            kept.append(step._run(batch, teacher, features))
            return tree_map_only(Tensor, torch.clone, kept[-1])  # a loss may change its logits in place

        return objective.loss(replace(step, batch=labelled, _run=run))

    return mixed_loss(with_labels, step.batch)


@dataclass(frozen=True, eq=False)
class Objective:
    """What clients minimise in a `fit`.

    Attributes:
        loss: A function from a `Pass` to a `Loss`. A sweep's jobs train together if theirs are equal, so pass
            settings through `numbers` rather than in a closure.
        numbers: Constants by name, each one number or one for each client. See `Pass.number`.
        teachers: Frozen models by name, each one model or one for each client. See `Pass.teacher`.
        may_skip: Whether a batch's denominator can be 0, in which case that client makes no step.
        tensors: Constants by name, of shape (clients, ...), or (1, ...) if all clients share one. See `Pass.tensor`.
        variables: Start values, shaped and read as `tensors` are, of what changes in the fit beside the model. The
            optimizer trains those that the loss uses, without a pull or clipping. Under a gradient rule, only
            `Step.assign` changes them. Their last values come back in `Trained.variables`.
    """

    loss: Callable[[Pass], Loss] = supervised
    numbers: Mapping[str, Any] = field(default_factory=dict)
    teachers: Mapping[str, Model] = field(default_factory=dict)
    may_skip: bool = False
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    variables: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Step:
    """What a gradient rule sees: one local step of a block of clients.

    The rule returns the gradient, of shape (clients, weights), that takes the place of the ordinary one. A pull, a
    shift, clipping and the optimizer with its state then apply as always.

    Attributes:
        weights: The clients' weights before the step, of shape (clients, weights).
    """

    weights: Tensor
    _gradient: Callable[[Tensor, int], Tensor]
    _constants: Mapping[str, Tensor]
    _variables: Mapping[str, Tensor]

    def gradient(self, weights: Tensor, batch: int = 0) -> Tensor:
        """The gradient of the objective on this step's batch.

        Only the first call of a step moves buffers such as BatchNorm's statistics, and gives the recorded loss.
        All calls on one batch use the same dropout masks, so they differentiate the same function.

        Args:
            weights: Where to take it, of shape (clients, weights), or (weights,) for all clients.
            batch: Which of the step's batches to use, after `fit(batches_per_step=...)`. 0 is the ordinary one.

        Returns:
            A tensor of the same shape. It is 0 for tensors that this fit does not train.
        """
        return self._gradient(weights, batch)

    def number(self, name: str) -> Tensor:
        """`Objective.numbers[name]`, of shape (clients, 1)."""
        return self._constants[name][:, None]

    def tensor(self, name: str) -> Tensor:
        """One of the objective's `tensors`, or a copy of one of its `variables`, of shape (clients, ...)."""
        return self._variables[name].clone() if name in self._variables else self._constants[name]

    def assign(self, name: str, value: Tensor) -> None:
        """Give one of the objective's `variables` a new value, of shape (clients, ...), for the steps to come."""
        self._variables[name].copy_(value)


def unit(vectors: Tensor) -> Tensor:
    """Scale each client's vector to the length 1. A vector of zeros stays one.

    Args:
        vectors: A tensor of shape (clients, weights).

    Example:
        >>> import torch
        >>> from fl_experiments.algorithms import unit
        >>> unit(torch.tensor([[3.0, 4.0], [0.0, 0.0]]))
        tensor([[0.6000, 0.8000],
                [0.0000, 0.0000]])
    """
    return vectors / (torch.linalg.vector_norm(vectors, dim=-1, keepdim=True) + 1e-12)

"""Checks that an algorithm's own loss or gradient rule keeps the clients of a block apart, and ignores padding.

Each function is tried once, on clients together and alone. Since it may act otherwise later, the first step of every
request is also checked for operations that reduce over the block's rows.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fl_experiments.core.layout import Model
from fl_experiments.core.loss import LOSS, Loss
from fl_experiments.core.objective import Pass, Step, supervised
from fl_experiments.core.plan import PADDING, Plan
from fl_experiments.core.randomness import GlobalGenerators, key
from fl_experiments.core.requests import Fit, Fitted, code_of, computed, in_float64, ratios, select
from fl_experiments.engines.stacked.layers import Unstackable
from fl_experiments.models.structure import tensors_in

MIXES_CLIENTS = "the algorithm's loss or gradient rule would mix the clients of a block"


def keeps_clients_apart(plain_fit: Callable[[Fit], Fitted], request: Fit, float64: bool = False) -> bool | None:
    """Take one step of three clients together, and of two of them alone. `plain_fit` must train with plain SGD.

    The second client's batch is padded, and the third client's weights are NaN, which survives even a factor of 0.
    Some client of the request must have a step to take. Gives None if a step raises an error.
    """
    stepping = np.flatnonzero(request.plan.steps)
    firsts = request.plan.first_batches()
    fullest = np.resize(np.argsort((firsts == PADDING).sum(1), kind="stable"), 3)
    batches = firsts[fullest]
    probe = select(request, stepping[fullest])
    if float64:
        probe = in_float64(probe)
    least = request.batches_per_step  # a row for each of the step's batches
    width = np.count_nonzero(batches[0] != PADDING)
    batches[1, max(width - least, least) :] = PADDING
    weights = torch.cat([probe.start.weights[:2], probe.start.weights[2:] * torch.nan])
    start = Model(weights, probe.start.buffers)
    plan = Plan(batches, np.arange(3), np.ones(3, np.int64))
    probe = replace(probe, start=start, plan=plan, rate=np.ones(3), optimizer_state=None)

    generators = GlobalGenerators()
    tolerance = 1e-8 if weights.dtype == torch.float64 else 1e-3
    try:
        together = plain_fit(probe)
        for client in range(2):
            alone = plain_fit(select(probe, slice(client, client + 1)))
            rounding = 10 * torch.finfo(weights.dtype).eps * weights[client].norm()
            allowed = tolerance * (computed(alone.weights)[0] - weights[client]).norm() + rounding
            same_loss = torch.allclose(_loss(together)[client], _loss(alone)[0], rtol=tolerance / 10)
            gap = (computed(together.weights)[client] - computed(alone.weights)[0]).norm()
            if not (same_loss and gap <= allowed):
                return False
    except Exception:  # if it is a mistake of the algorithm's, the loop engine will meet it too
        return None
    finally:
        generators.restore()
    return True


def verdict_name(request: Fit) -> str:
    """The name under which the verdict on a request's loss and rule is stored. It is the same in every process."""
    codes: list[Any] = [code_of(each) for each in (request.objective.loss, request.gradient) if each]
    names = [getattr(each, "co_qualname", None) or each.__qualname__ for each in codes]
    # Two lambdas have one name, so the place and the instructions count too.
    marks = [getattr(each, part, None) for each in codes for part in ("co_firstlineno", "co_code", "co_names")]
    return f"clients stay apart in {' and '.join(names)} ({key(repr(marks)):x})"


def _loss(fitted: Fitted) -> Tensor:
    return ratios(fitted.metric_sums[LOSS])


def with_reduction_checks(request: Fit) -> Fit:
    """The request with a loss and a rule that raise Unstackable if they reduce over their leading axis."""
    objective = request.objective
    rule = request.gradient
    if objective.loss is not supervised:
        objective = replace(objective, loss=partial(_checked_loss, objective.loss))
    return replace(request, objective=objective, gradient=rule and partial(_checked_rule, rule))


def _checked_loss(loss: Callable[[Pass], Loss], view: Pass) -> Loss:
    mark = partial(_mark, rows=len(view.batch["x"]))
    batch = view.batch
    if "y" in batch:
        batch = batch | {"y": mark(batch["y"])}
    changes: dict[str, Any] = {"batch": batch, "_run": lambda *arguments: mark(view._run(*_unmark(arguments)))}
    result = loss(_CheckedPass(**vars(view) | changes))
    return Loss(*_unmark((result.total, result.denominator, dict(result.shares))))


def _checked_rule(rule: Callable[[Step], Tensor], step: Step) -> Tensor:
    mark = partial(_mark, rows=len(step.weights))

    def gradient(weights: Tensor, batch: int) -> Tensor:
        return mark(step.gradient(_unmark(weights), batch))

    return _unmark(rule(replace(step, weights=mark(step.weights), _gradient=gradient)))


class _CheckedPass(Pass):
    """A pass whose methods for a client's whole batch are not checked, since they keep the clients apart."""

    def sum_by_client(self, values: Tensor) -> Tensor:
        return super().sum_by_client(_unmark(values))

    def per_client(self, function: Callable[..., Tensor], *columns: Tensor) -> Tensor:
        return super().per_client(function, *_unmark(columns))


class _ByRow(Tensor):
    """A tensor with an axis of `rows`. What is computed from it must keep that axis, or only rearrange the values."""

    rows: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            source = next(each for each in tensors_in((args, kwargs)) if isinstance(each, cls))
            result = func(*args, **kwargs or {})
            for part in tensors_in(result):
                if source.rows not in part.shape and part.numel() != source.numel() and func is not torch.cat:
                    raise Unstackable(MIXES_CLIENTS)
            return _mark(result, source.rows) if tensors_in(result) else result


def _mark(tree: Any, rows: int) -> Any:
    def mark(tensor: Tensor) -> Tensor:
        marked = tensor if isinstance(tensor, _ByRow) else tensor.as_subclass(_ByRow)
        marked.rows = rows
        return marked

    return tree_map_only(Tensor, mark, tree)


def _unmark(tree: Any) -> Any:
    return tree_map_only(_ByRow, lambda tensor: tensor.as_subclass(Tensor), tree)

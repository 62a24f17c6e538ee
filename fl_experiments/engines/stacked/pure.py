"""The general step as a pure function of fixed shapes, which `torch.compile` can take whole.

One step is recorded as a graph of torch's operations, with its backward pass and its optimizer. The graph works on
tensors of its own, which never move, so that a GPU can replay it as a CUDA graph. A smaller block or batch is padded.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.randomness import key
from fl_experiments.core.requests import map_tensors
from fl_experiments.core.transfer import to_device
from fl_experiments.engines.feed import Chunk
from fl_experiments.engines.learner import ClientConstants, MetricSums, Piece
from fl_experiments.engines.stacked.general import StackedLearner
from fl_experiments.engines.step import step
from fl_experiments.errors import first_line, is_out_of_memory
from fl_experiments.models.accelerated import training_settings
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)

TOLERANCES = {torch.float64: 1e-6, torch.float32: 0.02, torch.bfloat16: 0.2}
"""The part of a step's change that rounding explains. Rounding flips some ReLUs, and Adam magnifies small gradients."""
AGREES = "the compiled step agrees"
MakeLearner = Callable[..., StackedLearner]


class NotCompiled(Exception):
    """The step cannot be compiled. `PureSteps.obstacle` says why."""


def compile_graph(graph: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """`torch.compile`, with CUDA graphs on a GPU. It may not choose kernels by timing, since they round differently."""
    wanted = {"deterministic": True, "triton.cudagraphs": device.type == "cuda"}
    options: dict[str, Any] = {name: on for name, on in wanted.items() if name in torch._inductor.list_options()}
    return torch.compile(graph, dynamic=False, fullgraph=True, options=options)


class PureSteps:
    """A run's compiled steps, one for each kind of request. `obstacle` says why it has none, if so."""

    def __init__(self, context: TrainingContext, clients: int, width: int, verdicts: dict[str, bool]) -> None:
        """A step has `clients` × `width` rows. Either is doubled until it fits. `verdicts` are stored with the run."""
        self.context = context
        self.clients = clients
        self.width = width
        self.verdicts = verdicts
        self.steps: dict[str, _CompiledStep] = {}
        reasons = {
            "sequences have no fixed shape": context.task.spec.sequential,
            "a task of your own may not be a pure function": not context.task.is_built_in,
            "it failed earlier in this run": verdicts.get(AGREES) is False,
        }
        self.obstacle = ""
        if reason := next((reason for reason, holds in reasons.items() if holds), None):
            self._give_up(reason)

    def _give_up(self, reason: str) -> None:
        self.obstacle = f"the step is not compiled: {reason}"
        log.warning("engine.compile has no effect, because %s.", reason)

    def learner(self, make_learner: MakeLearner, settings: Any, block: int, *parts: Any) -> "PureLearner":
        """A learner for the active clients of a request that has `block` clients in all.

        `settings` must hold whatever the step reads from `make_learner`, since it is recorded into the graph.
        """
        return PureLearner(self, make_learner, repr(settings), _doubled_until(self.clients, block), list(parts))

    def step_for(
        self, make_learner: MakeLearner, kind: str, parts: list[Any], batch: dict[str, Tensor]
    ) -> "_CompiledStep":
        """The step for state and batches of these shapes. A new one is compiled, and tried against the plain step."""
        shapes = map_tensors(lambda tensor: (tensor.shape[1:], tensor.dtype), [parts, batch])
        kind += repr(shapes) + str(batch["real"].shape)
        if kind not in self.steps:
            name = f"{AGREES} ({key(kind):x})"
            log.info("Compiling the step for %d clients of %d rows", *batch["real"].shape)
            try:
                compiled = _CompiledStep(self.context, make_learner, parts, batch)
                if name not in self.verdicts:  # a resumed run must not decide otherwise
                    compiled.require_agreement()
            except Exception as error:  # a compiler may raise anything
                if is_out_of_memory(error):
                    raise
                log.debug("The step cannot be compiled", exc_info=True)
                self.verdicts[AGREES] = False
                self._give_up(first_line(error).rstrip("."))
                raise NotCompiled from error
            self.verdicts[name] = True
            self.steps[kind] = compiled
        return self.steps[kind]


def _doubled_until(size: int, needed: int) -> int:
    while size < needed:
        size *= 2
    return size


def _tensors_of(tree: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, tree)
    return tensors


class PureLearner:
    """Takes a chunk's steps in a compiled step's tensors. Its spare clients train too, and are ignored."""

    def __init__(self, steps: PureSteps, make_learner: MakeLearner, kind: str, clients: int, parts: list[Any]) -> None:
        self.steps = steps
        self.make_learner = make_learner
        self.kind = kind
        self.clients = clients
        self.parts = parts

    def train(self, chunk: Chunk) -> Iterator[MetricSums]:
        """Take the chunk's steps, and give each one's loss and diagnostics."""
        count, active, width = chunk.rows.shape
        device = self.steps.context.device
        rows = np.arange(_doubled_until(self.steps.width, width))
        real = torch.ones(chunk.rows.shape, dtype=torch.bool, device=device) if chunk.real is None else chunk.real
        columns = chunk.batch | {"real": real}
        if (active, width) != (self.clients, len(rows)):
            owners = to_device(np.arange(self.clients) % active, device)
            places = to_device(rows, device)
            is_given = places < width
            sources = places.where(is_given, 0)  # padding repeats the first row
            columns = {name: column[:, owners[:, None], sources] for name, column in columns.items()}
            columns["real"] = columns["real"] & is_given
        first = {name: each[0] for name, each in columns.items()}
        tensors = _tensors_of(self.parts)
        pure = self.steps.step_for(self.make_learner, self.kind, self.parts, first)
        held = [each[:active] for each in pure.state]
        torch._foreach_copy_(held, tensors)
        for number in range(count):
            torch._foreach_copy_(pure.batch, [each[number] for each in columns.values()])
            sums = pure.run()[..., :active].clone()
            yield dict(zip(pure.names, map(tuple, sums), strict=True))
        constants = set(map(id, _tensors_of([each for each in self.parts if isinstance(each, ClientConstants)])))
        changed = [number for number, each in enumerate(tensors) if id(each) not in constants]
        torch._foreach_copy_([tensors[number] for number in changed], [held[number] for number in changed])


class _CompiledStep:
    """`run` takes a step on `batch`, and changes `state`. It gives the metric sums, as `names` × 2 × clients."""

    def __init__(
        self, context: TrainingContext, make_learner: MakeLearner, parts: list[Any], batch: dict[str, Tensor]
    ) -> None:
        from torch.fx.experimental.proxy_tensor import make_fx

        self.context = context
        self.make_learner = make_learner
        self.columns = list(batch)
        self.shape = map_tensors(lambda each: each.new_empty(0), parts)
        owners = to_device(np.arange(len(batch["real"])), context.device)
        self.state = [each[owners % len(each)].contiguous() for each in _tensors_of(parts)]
        self.batch = [each.clone(memory_format=torch.contiguous_format) for each in batch.values()]
        self.names: list[str] = []
        self._plain_step(self.state, self.batch)  # from here on the optimizer's state is not all zeros
        record = make_fx(lambda state, batch: self._plain_step(state, batch))
        graph = record([tensor.clone() for tensor in self.state], self.batch)
        self.function = compile_graph(graph, context.device)
        for tensor in (*self.state, *self.batch):
            torch._dynamo.mark_static_address(tensor)
        self.run()

    def _plain_step(self, state: Sequence[Tensor], batch: Sequence[Tensor]) -> Tensor:
        remaining = iter(state)
        learner = self.make_learner(*map_tensors(lambda _: next(remaining), self.shape))
        columns = dict(zip(self.columns, batch, strict=True))
        real = columns.pop("real")
        piece = Piece({name: each.flatten(0, 1) for name, each in columns.items()}, real)
        metric_sums = step(learner, learner.request, [piece])
        self.names = list(metric_sums)
        return torch.stack(
            [torch.stack([each.to(self.context.dtype) for each in pair]) for pair in metric_sums.values()]
        )

    @torch.no_grad()
    def run(self) -> Tensor:
        # Otherwise a CPU's threads would add an embedding's gradients in any order.
        with training_settings(True, False) if self.context.device.type == "cpu" else nullcontext():
            return self.function(self.state, self.batch)

    def require_agreement(self) -> None:
        """Raise a ValueError unless a step changes the weights and all else as the plain step does."""
        before = [tensor.clone() for tensor in self.state]
        plain = [tensor.clone() for tensor in self.state]
        expected = self._plain_step(plain, self.batch)
        actual = self.run()
        tolerance = TOLERANCES[torch.bfloat16 if self.context.bfloat16 else self.context.dtype]
        comparisons = [([actual], [expected], [torch.zeros_like(actual)])]
        weights = len(self.shape[0])
        for span in (slice(weights), slice(weights, None)):
            comparisons.append((self.state[span], plain[span], before[span]))
        for ours, theirs, start in comparisons:
            rounding = 10 * torch.finfo(self.context.dtype).eps * _distance(start, [0 * each for each in start])
            if _distance(ours, theirs) > tolerance * _distance(theirs, start) + rounding:
                raise ValueError("the compiled step differs from the plain one")
        if any(not torch.equal(a.isfinite(), b.isfinite()) for a, b in zip(self.state, plain, strict=True)):
            raise ValueError("the compiled step overflows where the plain one does not")


def _distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    """The Euclidean distance over the values that are finite, since a client may have diverged."""
    squares = [(a - b).nan_to_num(0, 0, 0).square().sum() for a, b in zip(first, second, strict=True)]
    return float(sum(squares)) ** 0.5

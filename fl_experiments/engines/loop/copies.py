"""The loop engine for several cores: each worker has its own copy of the module, and its own random generator."""

import threading
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fl_experiments.core.loss import Batch
from fl_experiments.core.randomness import GlobalGenerators
from fl_experiments.core.requests import Engine, Fit, Fitted, Request
from fl_experiments.engines.feed import cloned
from fl_experiments.engines.loop.engine import LoopEngine
from fl_experiments.engines.loop.learner import batch_norm_guarded
from fl_experiments.errors import InputError
from fl_experiments.models.copying import faithful_copy
from fl_experiments.models.state import HiddenState, left_unchanged
from fl_experiments.models.structure import hooked_part
from fl_experiments.tasks.context import TrainingContext

_drawing = threading.Lock()


class CopyingLoop(LoopEngine):
    """A loop engine whose module is known to train as its copies do."""

    def __init__(self, context: TrainingContext, block: int | None, random_functions: Collection[Any]) -> None:
        super().__init__(context, block)
        self.random_functions = random_functions

    def for_workers(self, count: int) -> list[Engine]:
        """An engine for each worker thread. Only the first warns of bad gradients."""
        return [_Worker(self.context, self.random_functions, warns=number == 0) for number in range(count)]

    def is_divisible(self, request: Request) -> bool:
        """Scheduled sampling draws in ways that the trial has not seen, so it stays on one core."""
        return not (isinstance(request, Fit) and request.sampling_rate)


def copying_loop(context: TrainingContext, batch: Batch, block: int | None) -> CopyingLoop | None:
    """Watch the module on a batch. None if it holds a hook, keeps a state, or draws in a way that copies cannot."""
    module = context.module
    finder = _FindDraws()
    if not context.task.is_built_in or hooked_part(module) or HiddenState(module).unknown:
        return None
    try:
        faithful_copy(module, shared=(*module.parameters(), *module.buffers()))
    except InputError:
        return None
    for training in (False, True):
        with left_unchanged(module) as state, torch.no_grad():
            module.train(training)
            generators = GlobalGenerators()
            with batch_norm_guarded(module), finder:
                context.task.forward(module, cloned(batch))
            if state.changed() or generators.have_moved() or (finder.functions and not training):
                return None
    if (
        finder.functions
    ):  # activation checkpointing, for one, draws again from the global generator in the backward pass
        own_draws = _OwnDraws(finder.functions)
        expected = _gradients(context, batch, torch.default_generator, nullcontext())
        if not all(map(torch.equal, expected, _gradients(context, batch, own_draws.generator, own_draws))):
            return None
    return CopyingLoop(context, block, finder.functions)


def _gradients(
    context: TrainingContext, batch: Batch, generator: torch.Generator, draws: AbstractContextManager[Any]
) -> list[Tensor]:
    """The gradients of a training step whose draws come from this generator."""
    module = context.module
    tensors = context.layout.weights.tensors
    with left_unchanged(module), batch_norm_guarded(module), torch.enable_grad():
        module.train()
        torch.default_generator.manual_seed(0)
        generator.manual_seed(1)
        with draws:
            context.task.training_loss(context.task.forward(module, cloned(batch)), batch).total.sum().backward()
        gradients = [tensor.grad.to_dense() for tensor in tensors if tensor.grad is not None]
        module.zero_grad()
    return gradients


class _FindDraws(TorchFunctionMode):
    """Notes the torch functions that draw, and undoes their draws."""

    def __init__(self) -> None:
        super().__init__()
        self.functions: set[Any] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **kwargs or {})
        if not torch.equal(before, torch.get_rng_state()):
            self.functions.add(func)
            torch.set_rng_state(before)
        return result


class _OwnDraws(TorchFunctionMode):
    """Gives a worker a generator of its own, and so the same dropout masks as the loop engine.

    While a function draws, torch's one global generator takes on that generator's state.
    """

    def __init__(self, functions: Collection[Any]) -> None:
        super().__init__()
        self.functions = functions
        self.generator = torch.Generator()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in self.functions:
            return func(*args, **kwargs or {})
        with _drawing:
            shared = torch.get_rng_state()
            torch.set_rng_state(self.generator.get_state())
            try:
                return func(*args, **kwargs or {})
            finally:
                self.generator.set_state(torch.get_rng_state())
                torch.set_rng_state(shared)


class _Worker(LoopEngine):
    """A loop engine on its own copy of the module, which shares the frozen tensors."""

    def __init__(self, context: TrainingContext, random_functions: Collection[Any], warns: bool) -> None:
        module: Any = faithful_copy(context.module, shared=tuple(context.layout.frozen.values()))
        if hasattr(module, "sampling_rate"):  # as the workers' requests will have it
            module.sampling_rate = 0.0
        super().__init__(replace(context, module=module))
        self.own_draws = _OwnDraws(random_functions)
        self.learner.generator = self.own_draws.generator
        self.learner.watch.has_warned = not warns

    def fit(self, request: Fit) -> Fitted:
        with self.own_draws if self.own_draws.functions else nullcontext():
            return super().fit(request)

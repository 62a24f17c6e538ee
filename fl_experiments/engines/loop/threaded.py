"""The loop engine with a few clients at once, each on its own thread and its own copy of the module.

torch's threads share out one operation, which gains little where operations are small, as a recurrent layer's are.
"""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from typing import Any

import torch

from fl_experiments.core.requests import Fit, Trained, select
from fl_experiments.engines.division import divided, reunited
from fl_experiments.engines.loop.copies import Generators, hidden_state, is_self_contained
from fl_experiments.engines.loop.engine import LoopEngine
from fl_experiments.tasks.context import TrainingContext

MOST_WORKERS = 4
"""About a quarter of a small step is Python's, which runs on one thread at a time."""


class ThreadedLoop(LoopEngine):
    def __init__(self, context: TrainingContext, block: int | None = None) -> None:
        super().__init__(context, block)
        self.workers: list[tuple[ThreadPoolExecutor, LoopEngine]] = []
        self.possible = is_self_contained(context.module) and type(context.task).__module__.startswith(
            "fl_experiments."
        )

    def fit(self, request: Fit) -> Trained:
        """A model that draws, as for dropout, or that keeps a state of its own, is found out and trained on one."""
        count = min(torch.get_num_threads(), MOST_WORKERS)
        if self.possible and min(count, len(request)) > 1 and not request.sampling_rate:
            self.workers = self.workers or [self._worker(number, count) for number in range(count)]
            generators, states = Generators(), self._hidden_states()
            trained = self._side_by_side(request)
            if states == self._hidden_states() and not generators.have_moved():
                return trained
            generators.restore()
            self.possible, self.workers = False, []
        return super().fit(request)

    def _worker(self, number: int, count: int) -> tuple[ThreadPoolExecutor, LoopEngine]:
        frozen = {id(tensor): tensor for tensor in self.context.layout.frozen.values()}
        module: Any = copy.deepcopy(self.context.module, frozen)
        if hasattr(module, "sampling_rate"):  # as the workers' requests will have it
            module.sampling_rate = 0.0
        engine = LoopEngine(replace(self.context, module=module), self.block)
        engine.learner.seeds, engine.learner.warned = False, number > 0
        return ThreadPoolExecutor(1, initializer=_use_threads, initargs=(torch.get_num_threads() // count,)), engine

    def _hidden_states(self) -> list[Any]:
        return [hidden_state(engine.context.module) for _, engine in self.workers]

    def _side_by_side(self, request: Fit) -> Trained:
        parts = [part for part in divided(self.context, request, len(self.workers)) if len(part)]
        coming = [
            thread.submit(copy_context().run, engine.fit, select(request, part))
            for (thread, engine), part in zip(self.workers, parts, strict=False)
        ]
        return reunited(parts, [result.result() for result in coming])


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # or torch would set this thread's count again at its first operation
    torch.set_num_threads(count)

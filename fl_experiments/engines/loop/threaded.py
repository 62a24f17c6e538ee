"""The loop engine with a few clients at once, each on its own thread and its own copy of the module.

torch's threads share out one operation, which gains little where operations are small, as a recurrent layer's are.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from typing import Any

import torch

from fl_experiments.core.randomness import GlobalGenerators
from fl_experiments.core.requests import Fit, Trained, with_fields
from fl_experiments.core.trees import select
from fl_experiments.engines.division import divided, reunited
from fl_experiments.engines.loop.engine import LoopEngine
from fl_experiments.errors import InputError
from fl_experiments.models.copying import faithful_copy
from fl_experiments.models.state import HiddenState
from fl_experiments.models.structure import hooked_part
from fl_experiments.tasks.context import TrainingContext

MOST_WORKERS = 4
"""About a quarter of a small step is Python's, which runs on one thread at a time."""


class ThreadedLoop(LoopEngine):
    """Falls back to one thread for good if copies of the module turn out not to train as it would."""

    def __init__(self, context: TrainingContext, block: int | None = None) -> None:
        super().__init__(context, block)
        self.workers: list[tuple[ThreadPoolExecutor, LoopEngine]] = []
        built_in_task = type(context.task).__module__.startswith("fl_experiments.")
        self.possible = built_in_task and not hooked_part(context.module) and not HiddenState(context.module).unknown

    def fit(self, request: Fit) -> Trained:
        """A model that draws, as for dropout, or that keeps a state of its own, is found out and trained on one."""
        count = min(torch.get_num_threads(), MOST_WORKERS)
        if self.possible and min(count, len(request)) > 1 and not request.sampling_rate:
            with suppress(InputError):  # it cannot be copied; any other refusal comes again below
                self.workers = self.workers or [self._worker(number, count) for number in range(count)]
                generators = GlobalGenerators()
                states = [HiddenState(engine.context.module) for _, engine in self.workers]
                trained = self._side_by_side(request)
                if not generators.have_moved() and not any(state.changed() for state in states):
                    return with_fields(trained, path=f"{len(self.workers)} clients at a time, each on its own thread")
                generators.restore()
                for state in states:  # the copies share classes and globals with the module
                    state.restore()
            self.possible, self.workers = False, []
        return super().fit(request)

    def _worker(self, number: int, count: int) -> tuple[ThreadPoolExecutor, LoopEngine]:
        module: Any = faithful_copy(self.context.module, shared=tuple(self.context.layout.frozen.values()))
        if hasattr(module, "sampling_rate"):  # as the workers' requests will have it
            module.sampling_rate = 0.0
        engine = LoopEngine(replace(self.context, module=module), self.block)
        engine.learner.seeds, engine.learner.warned = False, number > 0
        return ThreadPoolExecutor(1, initializer=_use_threads, initargs=(torch.get_num_threads() // count,)), engine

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

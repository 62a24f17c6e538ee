"""The loop engine with a few clients at once, each on its own thread and its own copy of the module.

torch's threads share out one operation, which gains little where operations are small, as a recurrent layer's are.
"""

import copy
import logging
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace

import torch

from fl_experiments.engines.division import divided, reunited
from fl_experiments.engines.kit import Kit
from fl_experiments.engines.loop import LoopEngine
from fl_experiments.engines.requests import Fit, Trained, select

log = logging.getLogger(__name__)

MOST_WORKERS = 4
"""About a quarter of a small step is Python's, which runs on one thread at a time."""


class ThreadedLoop(LoopEngine):
    def __init__(self, kit: Kit, block: int | None = None) -> None:
        super().__init__(kit, block)
        self.workers: list[tuple[ThreadPoolExecutor, LoopEngine]] = []
        self.possible = True

    def fit(self, request: Fit) -> Trained:
        """torch has one generator for all threads. So a model that draws, as for dropout, trains on one."""
        count = min(torch.get_num_threads(), MOST_WORKERS)
        if min(count, len(request)) > 1 and not request.sampling_rate and self._has_workers(count):
            before, trained = torch.get_rng_state(), self._side_by_side(request)
            if torch.equal(before, torch.get_rng_state()):
                return trained
            self.possible, self.workers = False, []
        return super().fit(request)

    def _has_workers(self, count: int) -> bool:
        while self.possible and len(self.workers) < count:
            frozen = {id(tensor): tensor for tensor in self.kit.layout.frozen.values()}
            try:
                module, task = copy.deepcopy((self.kit.module, self.kit.task), frozen)
            except Exception:  # a user's module may hold anything
                log.debug("The model cannot be copied, so its clients train one at a time", exc_info=True)
                self.possible = False
            else:
                engine = LoopEngine(replace(self.kit, module=module, task=task), self.block)
                engine.learner.seeds, engine.learner.warned = False, bool(self.workers)
                share = torch.get_num_threads() // count
                self.workers.append((ThreadPoolExecutor(1, initializer=_use_threads, initargs=(share,)), engine))
        return self.possible

    def _side_by_side(self, request: Fit) -> Trained:
        parts = [part for part in divided(self.kit, request, len(self.workers)) if len(part)]
        coming = [
            thread.submit(copy_context().run, engine.fit, select(request, part))
            for (thread, engine), part in zip(self.workers, parts, strict=False)
        ]
        return reunited(parts, [result.result() for result in coming])


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # or torch would set this thread's count again at its first operation
    torch.set_num_threads(count)

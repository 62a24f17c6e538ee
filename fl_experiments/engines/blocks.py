"""Cuts a cohort into the blocks that an engine takes, and into smaller ones when the memory runs out."""

import gc
import logging
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from fl_experiments.core.device_memory import Kept
from fl_experiments.core.ranks import from_all, ranks
from fl_experiments.core.requests import Engine
from fl_experiments.errors import is_out_of_memory

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def blocks_of(clients: int, engine: Engine) -> list[slice]:
    """Slices that cut this many clients into as few blocks as possible, of even sizes.

    A block is shared by all ranks, and follows the smallest `engine.block` among them.
    """
    count = -(-clients // (min(from_all(engine.block)) * ranks()))
    return [slice(clients * number // count, clients * (number + 1) // count) for number in range(count)]


def within_memory(
    blocks: Iterable[np.ndarray], engine: Engine, work: Callable[[np.ndarray], Result]
) -> Iterator[Result]:
    """The result of `work` for each block. One that does not fit is done in halves, and `engine.block` stays halved.

    Before any halving, the client state on the device is moved to the host.
    `work` must change nothing when it fails. Ranks that share each block do not try again: they would fall out of step.
    """
    waiting = deque(blocks)
    while waiting:
        block = waiting.popleft()
        if len(block) > engine.block * ranks():
            waiting.extendleft(np.array_split(block, -(-len(block) // engine.block))[::-1])
            continue
        try:
            results = [work(block)]
        except RuntimeError as error:
            if not is_out_of_memory(error) or (len(block) == 1 and not Kept.used) or ranks() > 1:
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the failed attempt's tensors
            results = []
        if results:  # popped, so that this generator does not keep a result alive during the next block
            yield results.pop()
            continue
        gc.collect()
        if Kept.evict():
            log.warning("Out of memory. What clients keep moves from the device to the host, which changes no result.")
        else:
            engine.block = -(-len(block) // 2)
            log.warning(
                "Out of memory. Going on with engine.block=%d, which changes results by rounding.", engine.block
            )
        waiting.appendleft(block)

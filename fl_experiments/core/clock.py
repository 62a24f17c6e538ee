"""The clock that times a job, also while several jobs take turns on one thread."""

import time

from greenlet import getcurrent, greenlet


class TimedGreenlet(greenlet):
    """A coroutine that knows how long it has run. The code that switches to it updates both attributes."""

    seconds = 0.0
    """Its running time before the present turn."""
    resumed_at = 0.0
    """The value of `time.perf_counter` when the present turn began."""


def clock() -> float:
    """Seconds for timing a job. They stand still while other jobs of its sweep run."""
    job = getcurrent()
    now = time.perf_counter()
    return job.seconds + now - job.resumed_at if isinstance(job, TimedGreenlet) else now

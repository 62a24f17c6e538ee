"""The length of an asynchronous job, which must be known at its start, before its client has been trained."""

import logging
from dataclasses import dataclass

import numpy as np

from fl_experiments.algorithms import Clients
from fl_experiments.parts.part import Block
from fl_experiments.parts.timing.system import Fleet

log = logging.getLogger(__name__)

TOLERANCE = 0.05
"""The relative error in a job's samples beyond which the user is warned."""


@dataclass(eq=False)
class JobTimer:
    """Times a job by its planned batches, and by what the algorithm did in one job that was tried before the run."""

    fleet: Fleet
    fits: float
    """The samples that the algorithm processes for each one of an ordinary fit: 1 for FedProx, 2 for Ditto."""
    bytes_up: int
    bytes_down: int
    has_warned: bool = False

    @staticmethod
    def from_rehearsal(fleet: Fleet, block: Block) -> "JobTimer":
        """The timer for jobs like this block's, which holds one client."""
        planned = _planned_samples(block.clients)[0]
        fits = float(block.samples[0] / planned) if planned else 1.0
        return JobTimer(fleet, fits, int(block.bytes_up[0]), block.bytes_down)

    def __call__(self, clients: Clients) -> tuple[np.ndarray, np.ndarray]:
        """For each client, the seconds until its job ends, and whether its upload arrives."""
        samples = self.fits * _planned_samples(clients)
        return self.fleet.jobs(clients.ids, clients.keys, samples, self.bytes_up, self.bytes_down)

    def compare(self, clients: Clients, samples: np.ndarray) -> None:
        """Warn once if the samples that clients have processed are not those that their jobs were timed for."""
        assumed = self.fits * _planned_samples(clients)
        is_off = abs(samples - assumed) > TOLERANCE * assumed
        if is_off.any() and not self.has_warned:
            self.has_warned = True
            first = is_off.argmax()
            log.warning(
                "simulated/seconds is only an estimate: a job was timed for %d samples, but processed %d. An "
                "asynchronous job is timed at its start, as %.3g times the work of the local keys.",
                assumed[first],
                samples[first],
                self.fits,
            )


def _planned_samples(clients: Clients) -> np.ndarray:
    """The samples that each client would process in an ordinary fit."""
    context = clients.context
    plan = clients.plan
    work = context.work
    samples = plan.samples(context.task.units(clients.rows))
    if context.bptt.mode != "streaming":
        return samples
    # A stream's plan holds whole sequences, and the stream ends once it has done its steps or its samples.
    if work.steps and context.bptt.length:
        sizes = clients.federation.train.sizes[clients.ids]
        samples = np.minimum(samples, plan.steps * work.batch_for(sizes) * context.bptt.length)
    return samples.clip(max=work.max_samples or np.inf)

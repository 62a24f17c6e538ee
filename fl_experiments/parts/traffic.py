"""The count of the bytes that travel."""

from collections.abc import Mapping
from typing import Any

from fl_experiments.parts.messages import Shared
from fl_experiments.parts.part import BACKHAUL, DOWN, UP, Part, RoundRecord


class Traffic(Part):
    """Adds up the uploads that counted, and the downloads of all jobs that began."""

    name = "traffic"

    def __init__(self, shared: Shared) -> None:
        self.model_bytes = shared.weights.bytes + shared.buffers.bytes
        self.number_bytes = shared.layout.weights.dtype.itemsize
        self.bytes = {UP: 0, DOWN: 0}

    def finish(self, round: RoundRecord) -> None:
        """A client that the sampler asks gets the model, which it keeps if it is chosen, and sends one number."""
        self.bytes[UP] += round.counts.totals[UP] + round.polled * self.number_bytes
        self.bytes[DOWN] += round.counts.totals[DOWN] + round.polled_not_selected * self.model_bytes
        if backhaul := round.counts.totals[BACKHAUL]:
            self.bytes[BACKHAUL] = self.bytes.get(BACKHAUL, 0) + backhaul
        round.metrics |= self.bytes

    def state(self) -> dict[str, Any]:
        return dict(self.bytes)

    def restore(self, state: Mapping[str, Any]) -> None:
        self.bytes = dict(state)

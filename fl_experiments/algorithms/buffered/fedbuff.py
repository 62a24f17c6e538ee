from dataclasses import dataclass, field

from fl_experiments.algorithms import Asynchronous


@dataclass(frozen=True, kw_only=True)
class FedBuff(Asynchronous):
    """Buffered asynchronous aggregation (Nguyen et al., AISTATS 2022).

    The pseudo-gradient is the sum of weight(staleness) * update over a buffer, divided by its size and not by the sum
    of the weights. Each update is measured from the model that its client downloaded.
    """

    buffer: int = field()  # without this, it would inherit a default

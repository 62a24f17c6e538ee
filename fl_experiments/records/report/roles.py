"""What a swept key is in a sweep's table."""

from enum import Enum


class KeyRole(Enum):
    """A key's default place in the table. The key's line in `conf/` declares it."""

    METHOD = "method"
    """Chooses what is compared, as `algo` does. It makes rows."""
    CONDITION = "condition"
    """Changes the problem, as `partition.alpha` does. It makes columns, and is never tuned."""
    RESOURCE = "resource"
    """A condition that the experimenter may be free to choose, such as the model. It is tuned only on request."""
    TUNED = "tuned"
    """A hyperparameter. Each cell takes the value with the best mean validation score."""

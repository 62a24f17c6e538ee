"""Which settings cannot be combined. Each part says what it does to a round, and what it rules out."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Flag, auto

from fl_experiments.errors import InputError

log = logging.getLogger(__name__)


class Fact(Flag):
    """Something that may be true of a run's rounds."""

    # Who takes part
    OTHER_SAMPLER = auto()
    SURVEY = auto()
    """The sampler chooses by what it learns about the clients."""
    OFFLINE = auto()
    OVER_SELECTION = auto()
    DEADLINE = auto()
    QUEUE = auto()
    DROPS_STRAGGLERS = auto()
    DROPS_THE_SLOW = auto()
    """Whether or when an upload counts depends on how long its client takes."""
    DROPS_NON_FINITE = auto()
    DROPS_BY_DATA = auto()

    # What they send
    BUFFERS = auto()
    WHOLE_MODELS = auto()
    SLOTS = auto()
    ALTERS_UPLOADS = auto()
    FAULTS = auto()
    FORGES_FROM_HONEST = auto()

    # How the uploads are weighed
    WEIGHTING = auto()
    """The key is set, to any value."""
    UNEQUAL_WEIGHTS = auto()
    CHANGING_WEIGHTS = auto()
    OWN_WEIGHTS = auto()
    """The algorithm's traits say that it weighs uploads by what clients report."""
    OWN_WEIGHTS_IN_MEAN = auto()
    """Some result has `log_weights`."""
    DELAYS = auto()
    ROBUST = auto()
    """The aggregator is no weighted mean."""
    MIXES_UPLOADS = auto()

    # What the server does
    SERVER_STEP = auto()
    """Some setting changes the server's step, or the model after it."""
    USES_EVERY_MODEL = auto()
    """Something goes on from each round's model, or decides by its score."""
    SEVERAL_MODELS = auto()
    SEVERAL_ARCHITECTURES = auto()
    TOPOLOGY = auto()
    OWN_ROUND = auto()
    OWN_COHORT = auto()
    DIVIDES_COHORT = auto()
    """Some uploads are reduced over only a part of the cohort."""
    SEVERAL_EXCHANGES = auto()
    SEES_EACH = auto()
    BYPASSES_AGGREGATOR = auto()
    """The algorithm gets single uploads that a faulty client may have spoilt."""
    READS_CLIENTS = auto()
    """Something that a client holds reaches the model without being an upload."""
    READS_ROWS = auto()
    """Training rows act otherwise than through a client's steps."""


@dataclass(frozen=True)
class Does:
    """Facts that a part brings about.

    Attributes:
        what: They themselves in words, such as "Krum is no weighted mean".
        fix: How to end them, such as "use aggregator=mean".
        is_tolerated: Whether a conflict is only warned of, because a stored run began with it.
    """

    facts: Fact
    what: str
    fix: str = ""
    is_tolerated: bool = False


@dataclass(frozen=True)
class RulesOut:
    """Facts that a part cannot work with, with the reason and perhaps a way to do without the part."""

    facts: Fact
    why: str
    fix: str = ""


class Rules:
    """All that a run's parts rule out."""

    def __init__(self, rules: Iterable[RulesOut]) -> None:
        self.rules = list(rules)

    def allow(self, facts: Fact) -> bool:
        """Whether no part rules any of them out."""
        return not any(rule.facts & facts for rule in self.rules)

    def check(self, *done: Does) -> None:
        """Raise an InputError that names the first conflict and its fixes, if there is one."""
        for rule in self.rules:
            for each in done:
                if not rule.facts & each.facts:
                    continue
                fixes = ", or ".join(filter(None, (each.fix, rule.fix))) or "use another algo"
                message = f"{rule.why}, but {each.what}. {fixes[0].upper()}{fixes[1:]}."
                if not each.is_tolerated:
                    raise InputError(message)
                log.warning("This run goes on as it began, but a new one would be refused: %s", message)

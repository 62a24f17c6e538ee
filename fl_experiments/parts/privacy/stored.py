"""What a stored private run has spent."""

from collections.abc import Mapping
from typing import Any

from fl_experiments.errors import InputError
from fl_experiments.parts.privacy.accountant import Account
from fl_experiments.parts.privacy.dp_sgd.ledger import histories_in
from fl_experiments.parts.privacy.gaussian import LocalPrivacy


def stored_account(checkpoint: Mapping[str, Any], clients: int) -> Account:
    """What the private run of a checkpoint has spent by itself. `clients` is the number of its clients that train."""
    parts = checkpoint["trainer"]["parts"]
    if "dp_sgd" in parts:
        histories = set(histories_in(parts["dp_sgd"]).values())
        return parts["dp_sgd"]["noise"], tuple(histories)

    config = checkpoint["config"]
    noise = parts["privacy"]["noise"]
    if noise is None:
        noise = config["privacy"]["noise"]
    if noise is None:
        raise InputError("The checkpoint of init_from does not record its noise. Resume that run once, to add it.")
    if config["privacy"]["_target_"] == "fl_experiments/privacy/local":
        noise = noise / LocalPrivacy.sensitivity
        rate = 1.0
        releases = max((count for _, count in parts["privacy"]["releases"]), default=0)
    else:
        cohort = config["clients_per_round"] or clients
        rate = min(cohort / clients, 1.0)
        releases = checkpoint["round"]
    history = ((rate, releases),)
    return noise, (history,)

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
        return parts["dp_sgd"]["noise"], tuple(set(histories_in(parts["dp_sgd"]).values()))
    config = checkpoint["config"]
    noise = config["privacy"]["noise"] if parts["privacy"]["noise"] is None else parts["privacy"]["noise"]
    if noise is None:
        raise InputError("The checkpoint of init_from does not record its noise. Resume that run once, to add it.")
    if config["privacy"]["_target_"] == "fl_experiments/privacy/local":
        releases = max((count for _, count in parts["privacy"]["releases"]), default=0)
        return noise / LocalPrivacy.sensitivity, (((1.0, releases),),)
    return noise, (((min((config["clients_per_round"] or clients) / clients, 1.0), checkpoint["round"]),),)

"""`data.holdout_clients=each`: a sweep in which each client is left out of training in turn."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fl_experiments.app.config.composer import Composer, Override, parse, quoted, target_key
from fl_experiments.app.config.hydra_keys import literal
from fl_experiments.app.config.overrides import each_value, without_swept
from fl_experiments.app.terminal import collect_log
from fl_experiments.errors import InputError
from fl_experiments.records.report.settings import LEFT_OUT

if TYPE_CHECKING:
    from fl_experiments.data.dataset import Dataset

MOST_CLIENTS = 100


def with_each_left_out(composer: Composer, overrides: Sequence[Override], given: "Dataset | None") -> list[Override]:
    """The overrides, with `each` replaced by the data's clients. That loads the data, unless it is `given`."""
    others = [each for each in overrides if target_key(each) != LEFT_OUT]
    stated = [each for each in overrides if each not in others]
    if stated:
        is_asked = not stated[-1].is_sweep_override() and stated[-1].value() == "each"
    else:
        is_asked = composer.base(without_swept(overrides)).data.get("holdout_clients") == "each"
    if not is_asked:
        return list(overrides)
    import torch

    from fl_experiments.app.run.build_data import build_federation, forget_data

    first = [each_value(each)[0] for each in others]
    first = [each for each in first if each not in composer.lacking(first)]
    config = composer.job(composer.compose([*first, *parse([f"{LEFT_OUT}=0"])])).config
    forget_data()
    with collect_log(logging.ERROR):
        federation = build_federation(config, torch.device("cpu"), given)
    names = [federation.names[client] for client in federation.trainable.tolist()]
    if not 1 < len(names) <= MOST_CLIENTS:
        raise InputError(
            f"{LEFT_OUT}=each needs 2 to {MOST_CLIENTS} clients, and the data has {len(names):,}. Name the clients' "
            f"column in data.client, or leave out a share of them with {LEFT_OUT}=0.2."
        )
    return [*others, *parse([f"{LEFT_OUT}={','.join(f'[{quoted(literal(name))}]' for name in names)}"])]

"""Before a federated run under DP-SGD: refuse what would void it, and foresee what each client will be charged."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fl_experiments.errors import InputError
from fl_experiments.parts.privacy.accountant import History
from fl_experiments.rounds.blocks import train_block
from fl_experiments.rounds.dp_sgd.fits import PrivateEngine
from fl_experiments.rounds.dp_sgd.ledger import with_steps

if TYPE_CHECKING:
    from fl_experiments.rounds.federated import Federated


def foreseen_histories(trainer: "Federated") -> set[History]:
    """Upper bounds on the clients' histories at the end of the run. Only `privacy.epsilon` needs them."""
    _check_settings(trainer)
    setup, federation = trainer.setup, trainer.setup.federation
    if trainer.selector.surveys:  # it may ask for sizes, but not for losses
        trainer.selector.draw(1, partial(trainer.score, 1))
    if setup.privacy is None or setup.privacy.epsilon is None:
        sizes = federation.train.sizes, federation.unlabelled.sizes
        _steps_in_a_round(trainer, np.unique([each.argmax() for each in sizes if each.any()]))
        return set()

    # Clients with the same numbers of rows train alike, so the most frequent one stands for them all.
    frequent: dict[tuple[int, int], tuple[int, int]] = {}
    for client, visits in trainer.participations().most_common():
        frequent.setdefault((federation.train.sizes[client], federation.unlabelled.sizes[client]), (client, visits))
    steps = _steps_in_a_round(trainer, np.array([client for client, _ in frequent.values()], np.int64))
    return {
        with_steps((), [(rate, count * visits) for rate, count in steps[client].items()])
        for client, visits in frequent.values()
    }


def _steps_in_a_round(trainer: "Federated", ids: np.ndarray) -> dict[int, Counter[float]]:
    """Let the algorithm try the first and the last round. Gives each client's most steps in either, by rate."""
    most = {client: Counter[float]() for client in ids.tolist()}
    for round in {1, max(trainer.setup.horizon, 1)}:
        server = trainer.server_state(round)
        for block in trainer.blocks(len(ids)):
            clients = trainer.clients(ids[block], "trial", round, trainer.context.optimizer.rate, 0.0)
            train_block(trainer.algorithm, replace(clients, paths=None), server, seed=0)
            assert isinstance(clients.engine, PrivateEngine) and clients.engine.trial
            steps = {client: Counter[float]() for client in ids[block].tolist()}
            for charge in clients.engine.trial.pending:
                steps[charge.client][charge.rate] += charge.steps
            for client, counts in steps.items():
                most[client] |= counts
        if trainer.personal and len(ids):
            trainer.algorithm.personal(trainer.clients(ids[:1], "scoring", round, 0.0, 0.0), server)
    return most


def _check_settings(trainer: "Federated") -> None:
    """The parts of a round that read rows or losses without going through `Clients`."""
    settings, has_lengths = trainer.settings, trainer.context.task.units(trainer.setup.federation.rows) is not None
    conflicts = [
        (settings.replay, "the server would train on its rows without noise. Remove replay.fraction"),
        (settings.token_privacy, "the token_privacy metrics would read the rows without noise. Remove them"),
        (settings.drop_non_finite, "being dropped would give a client's rows away. Remove drop_non_finite"),
        (settings.system and has_lengths, "simulated time would give the rows' lengths away. Remove system"),
    ]
    for holds, reason in conflicts:
        if holds:
            raise InputError(f"Under privacy=example, {reason}.")

"""A client's personal model, rebuilt from a run's checkpoint by the run's own algorithm."""

import csv
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.aggregation.client_state import ClientState
from fl_experiments.algorithms import Clients, Federation, Model, TrainingContext
from fl_experiments.app.config.job import Config
from fl_experiments.app.config.targets import make
from fl_experiments.app.run.build_data import build_federation, forget_data, traits_of
from fl_experiments.app.run.build_engine import build_engine
from fl_experiments.app.run.earlier_data import as_it_began
from fl_experiments.core import randomness
from fl_experiments.core.requests import Engine
from fl_experiments.engines import machine
from fl_experiments.engines.loop.engine import LoopEngine
from fl_experiments.errors import InputError, suggest
from fl_experiments.records import checkpoints
from fl_experiments.records.checkpoints import CLIENT_NAMES
from fl_experiments.records.storage import inert
from fl_experiments.trainers.server import restored_state


def personal_model(folder: Path, best: bool, config: Config, context: TrainingContext, client: str) -> Model:
    """The model that the run scored as this client's own, in its best round or its last.

    The training data is read only if that is needed: by the algorithm, or to find the client's number.
    """
    if not traits_of(config).personal:
        raise InputError(f"The algorithm of {folder} keeps no personal models. Leave the client out.")
    checkpoint = checkpoints.read(folder / checkpoints.BEST) if best else checkpoints.read_newest(folder)
    if checkpoint is None:
        raise InputError(f"{folder} has no checkpoint, and only those hold the personal models. Restore checkpoints/.")
    saved, round = checkpoint["trainer"], checkpoint["round"]
    state = ClientState(config["client_state"]["memory_mb"] * 1e6)
    context.layers_as_declared = not checkpoint["fixed"].get("layers_by_use")
    state.restore(saved)
    server = restored_state(context.layout.from_named(saved["model"]), saved, round)

    @cache
    def federation() -> Federation:
        forget_data()
        found = None
        if "given" not in config["data"]:
            found = build_federation(as_it_began(config, checkpoint | checkpoint["fixed"], folder), context.device)
        if found is None or found.fingerprint != checkpoint["fingerprint"]:
            raise InputError(
                "This personal model needs the run's training data, which came from Python or has changed."
            )
        return found

    names = _stored_names(folder, config) or [inert(name) for name in federation().names]
    if inert(client) not in names:
        raise InputError(f"The run has no client '{client}'. {suggest(client, names)}")
    ids = np.array([names.index(inert(client))])
    keys = randomness.mix(randomness.key(config["seed"], "scoring", round), ids)
    data: tuple[Any, Any] = _OnDemand(federation), _OnDemand(lambda: federation().rows)
    engine: Engine = LoopEngine(context)
    if traits_of(config).adapts:  # only the run's own engine repeats its dropout masks
        cpu = machine.cpu(dtype=config["device"]["dtype"])
        engine = build_engine(config, context, federation(), cpu, False, checkpoint["fixed"])[0]
    rate, decay = context.optimizer.rate or saved["rate"], context.optimizer.weight_decay
    clients = Clients(ids, keys, *data, context, engine, state, server.buffers, rate, decay)
    return make(config["algo"], "algo").personal(clients, server).for_clients(1).at(0)


def _stored_names(folder: Path, config: Config) -> list[str]:
    """The clients' names in the order of their numbers. Format 1 has them only in clients.csv, and maybe not all."""
    if (folder / CLIENT_NAMES).exists():
        return [inert(name) for name in json.loads((folder / CLIENT_NAMES).read_bytes())]
    if not (folder / "clients.csv").exists():
        return []
    with (folder / "clients.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))[1:]
    return [row[0] for row in rows] if len(rows) < config["eval"]["max_clients"] else []


class _OnDemand:
    """Stands for an object that is made only when one of its attributes is read."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def __getattr__(self, name: str) -> Any:
        return getattr(self._make(), name)

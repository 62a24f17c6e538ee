"""The clients' personal models, rebuilt from a run's checkpoint by the run's own algorithm."""

import csv
import json
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fl_experiments.algorithms import Clients, Federation, TrainingContext
from fl_experiments.app.config.job import Config
from fl_experiments.app.config.targets import make
from fl_experiments.app.run.build_data import build_federation, forget_data, traits_of
from fl_experiments.app.run.build_engine import build_engine
from fl_experiments.app.run.earlier_data import original_data_config
from fl_experiments.app.run.stored import trains_global_model
from fl_experiments.core import randomness
from fl_experiments.core.layout import MAIN
from fl_experiments.core.requests import Engine
from fl_experiments.engines import machine
from fl_experiments.engines.loop.engine import LoopEngine
from fl_experiments.errors import InputError, suggest
from fl_experiments.records import checkpoints
from fl_experiments.records.checkpoints import CLIENT_NAMES
from fl_experiments.records.client_state import ClientState
from fl_experiments.records.outcome import saved_best
from fl_experiments.records.storage import escape_formula
from fl_experiments.rounds.federated import restored_state


class PersonalModels:
    """The models that a run scored as its clients' own, in its best round or its last.

    The training data is read only if that is needed: by the algorithm, or to find a client's number.
    """

    def __init__(self, folder: Path, best: bool, config: Config, contexts: Mapping[str, TrainingContext]) -> None:
        """`contexts` has one for each architecture: first the config's `model`, then its `client_models`."""
        context = contexts[MAIN]
        best = best or saved_best(folder)
        checkpoint = checkpoints.read(folder / checkpoints.BEST) if best else checkpoints.read_newest(folder)
        if checkpoint is None:
            raise InputError(
                f"{folder} has no checkpoint, and only those hold the personal models. Restore checkpoints/."
            )
        context.layers_as_declared = not checkpoint["fixed"].get("layers_by_use")
        self.has_global_model = trains_global_model(config, context.layout)
        traits = traits_of(config)
        if self.has_global_model and not (traits.personal or traits.own_models or len(contexts) > 1):
            raise InputError(f"The algorithm of {folder} keeps no personal models. Leave the client out.")
        self.folder = folder
        self.config = config
        self.contexts = contexts
        self._engines: dict[str, Engine] = {}
        self.checkpoint = checkpoint
        self.round: int = checkpoint["round"]
        self.algorithm = make(config["algo"], "algo")

        saved = checkpoint["trainer"]
        self.state = ClientState(config["client_state"]["memory_mb"] * 1e6)
        self.state.restore(saved["client_state"])
        self.server = restored_state(context.layout.from_named(saved["model"]), saved, self.round)
        names = _stored_names(folder, config) or [escape_formula(name) for name in self._federation.names]
        self.numbers = {name: number for number, name in enumerate(names)}

    def load(self, client: str) -> TrainingContext:
        """Write the named client's model into its architecture's module, and return that architecture's context."""
        ids = np.array([self._number(client)])
        name = list(self.contexts)[ids[0] % len(self.contexts)]
        context = self.contexts[name]
        optimizer = context.optimizer
        clients = Clients(
            ids=ids,
            keys=randomness.mix(randomness.key(self.config["seed"], "scoring", self.round), ids),
            federation=_on_demand(lambda: self._federation),
            rows=_on_demand(lambda: self._federation.rows),
            context=context,
            engine=self._engine(name),
            memory=self.state,
            buffers=self.server.model_of(name).buffers,
            rate=optimizer.rate or self.checkpoint["trainer"]["rate"],
            weight_decay=optimizer.weight_decay,
            architecture=name,
        )
        context.layout.write(self.algorithm.personal(clients, self.server).for_clients(1).at(0))
        return context

    def is_untrained(self, client: str) -> bool:
        """Whether the client has never trained, so that its own tensors still have their random initial values."""
        number = self._number(client)
        starts_trained = self.has_global_model or self.config["init_from"]
        return not starts_trained and number not in self._clients_with_state

    def _number(self, client: str) -> int:
        if escape_formula(client) not in self.numbers:
            raise InputError(f"The run has no client '{client}'. {suggest(client, self.numbers)}")
        return self.numbers[escape_formula(client)]

    @cached_property
    def _clients_with_state(self) -> set[int]:
        return self.state.clients()

    @cached_property
    def _federation(self) -> Federation:
        forget_data()
        if "given" not in self.config["data"]:
            config = original_data_config(self.config, self.checkpoint | self.checkpoint["fixed"], self.folder)
            federation = build_federation(config, self.contexts[MAIN].device)
            if federation.fingerprint == self.checkpoint["fingerprint"]:
                return federation
        raise InputError("This personal model needs the run's training data, which came from Python or has changed.")

    def _engine(self, name: str) -> Engine:
        context = self.contexts[name]
        if not self.algorithm.traits.adapts:
            return LoopEngine(context)
        if name not in self._engines:  # only the run's own engine repeats its dropout masks
            cpu = machine.cpu(dtype=self.config["device"]["dtype"])
            fixed = self.checkpoint["fixed"]
            self._engines[name] = build_engine(self.config, context, self._federation, cpu, False, fixed, name)[0]
        return self._engines[name]


def _stored_names(folder: Path, config: Config) -> list[str]:
    """The clients' names in the order of their numbers. Format 1 has them only in clients.csv, and maybe not all."""
    if (folder / CLIENT_NAMES).exists():
        return [escape_formula(name) for name in json.loads((folder / CLIENT_NAMES).read_bytes())]
    if not (folder / "clients.csv").exists():
        return []
    with (folder / "clients.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))[1:]
    return [row[0] for row in rows] if len(rows) < config["eval"]["max_clients"] else []


def _on_demand(make: Callable[[], Any]) -> Any:
    """A stand-in for an object that is made only when one of its attributes is read."""

    class OnDemand:
        def __getattr__(self, name: str) -> Any:
            return getattr(make(), name)

    return OnDemand()

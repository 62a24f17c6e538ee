"""The tiny federation on which the algorithms are tested, and the product's random draws for the transcriptions."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from fl_experiments.core import randomness
from fl_experiments.core.plan import Groups, Work, plan_training
from fl_experiments.data.federation import Role
from tests.algorithms import families
from tests.helpers import ALL_TRAIN, NEED_LORA, LoraNet, clients_of, cohort_of

DATA = clients_of([13, 4, 9, 22, 6, 2])  # the last client lacks a class
WORLD = f"{ALL_TRAIN} clients_per_round=3 local.epochs=2 local.batch_size=4"
NEEDS = {
    "apfl": "algo.adaptive=true",
    "fedlabels": "algo.burn_in=2 algo.threshold=0.45 algo.student_steps=3 algo.student_batch_size=4",
    "fedprox": "algo.mu=0.5",
    "fedbuff": "algo.buffer=2",
    "fixmatch": "algo.threshold=0.5",
    "feddf": "algo.steps=3 algo.batch_size=4 algo.lr=0.02 data.server_fraction=0.15",
    "fltrust": "data.server_fraction=0.15",
    "heterofl": "algo.widths=[1,0.6,0.4]",
    "fedrep": "algo.head_epochs=3",
    "fedbabu": "algo.finetune_epochs=3",
    "per_fedavg": "algo.alpha=0.2 algo.hessian_free=true",
    "pfedme": "algo.lam=2 algo.personal_lr=0.1 algo.personal_steps=2",
} | families.merged("NEEDS")
"""The settings that make each algorithm act within three rounds of so few rows."""


def model(norm=nn.LayerNorm):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), norm(5), nn.ReLU(), nn.Linear(5, 3))


def model_for(name, norm=nn.LayerNorm):
    return LoraNet(norm) if name in NEED_LORA else model(norm)


def overrides(name, more=""):
    return f"{WORLD} algo={name} {NEEDS.get(name, '')} {more}"


def personal_weights(made):
    everyone = made.scored_clients(made.setup.federation.trainable, 3)
    return made.algorithm.personal(everyone, made.server_state(3)).weights


class World:
    """A trainer's rows, its first state, and what it will draw in rounds 1 to 3. A batch is a pair of x and y.

    Attributes:
        sizes: Each client's number of training rows.
        rows: Each client's training rows, as one batch.
        rounds: For each round, the batches of each client of its cohort.
        keys: For each round, the random key of each client of its cohort.
    """

    def __init__(self, made):
        self.made = made
        self.federation = made.setup.federation
        self.sizes = dict(enumerate(self.federation.train.sizes.tolist()))
        self.rows = {k: self._take(self.federation.train[k]) for k in self.sizes}
        self.models = made.held.models and list(made.held.models.weights)
        self.memory = dict(made.held.memory)
        self.frozen = list(made.context.layout.frozen.values())
        self.shuffled = np.random.default_rng(0).permutation(len(self.sizes))
        self._cohorts = [made.clients(cohort_of(made, round), "batches", round, 0.0, 0.0) for round in (1, 2, 3)]
        self.rounds = [self._by_client(clients.plan, clients.ids) for clients in self._cohorts]
        self.keys = [dict(zip(clients.ids.tolist(), clients.keys, strict=True)) for clients in self._cohorts]

    @cached_property
    def unlabelled(self):
        """For each round, three batches of each client's unlabelled rows."""
        return self._unlabelled_batches(replace(self.made.context.work, epochs=None, steps=3))

    @cached_property
    def streams(self):
        """For each round, each client's unlabelled inputs in the order in which they join its batches."""
        rounds = self._unlabelled_batches(Work(steps=100, batch_size=1))
        return [{k: [x[0] for x, _ in batches] for k, batches in cohort.items()} for cohort in rounds]

    def generator(self, purpose, round):
        return randomness.generator(self.made.setup.seed, "server's draws", purpose, round)

    def batches(self, k, round, purpose="batches", epochs=2, shuffle=0):
        """One client's batches for other work than the round's ordinary fit."""
        ids = np.array([k])
        keys = self.made.clients(ids, purpose, round, 0.0, 0.0).keys
        if shuffle:
            keys = randomness.mix(keys, randomness.key("batch", shuffle))
        plan = plan_training(self.federation.train.of(ids), keys, Work(epochs, batch_size=4), None)
        return self._by_client(plan, ids)[k]

    def servers_batches(self, round, work):
        rows = Groups.single(np.flatnonzero(self.federation.role == Role.SERVER))
        keys = randomness.mix(randomness.key(self.made.setup.seed, "server's batches", round), 0)
        return self._by_client(plan_training(rows, keys, Work(**work), None), np.zeros(1, int))[0]

    @staticmethod
    def view_draws(client_key, step, rows):
        """The normal draws of the weak view and the uniform ones of the strong view, for a batch of so many rows."""
        keys = torch.from_numpy(randomness.mix(randomness.mix(client_key, step), np.arange(rows)).view(np.int64))
        return randomness.normal(keys, "weak view", 4).double(), randomness.uniform(keys, "strong view", 4)

    def _unlabelled_batches(self, work):
        rounds = []
        for clients in self._cohorts:
            rows = self.federation.unlabelled.of(clients.ids)
            plan = plan_training(rows, randomness.mix(clients.keys, 1), work, None)
            rounds.append(self._by_client(plan, clients.ids))
        return rounds

    def _by_client(self, plan, ids):
        return {k: [self._take(batch[batch >= 0]) for batch in plan.of(n)] for n, k in enumerate(ids.tolist())}

    def _take(self, index):
        return tuple(self.federation.rows.take(index).values())

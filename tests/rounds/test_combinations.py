"""Options combine, or are refused with the reason: every pair of them, and random configs of many."""

import itertools
import random
from collections import ChainMap, defaultdict
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fl_experiments import InputError, run, sweep
from tests.helpers import COMPOSER, EXACT, NEED_LORA, clients_of, job, metrics_of, trainer

pytestmark = pytest.mark.usefixtures("without_drawing")

MORE = {
    "algo=fedlabels": "algo.burn_in=1 algo.student_steps=1",
    "algo=fedbuff": "algo.buffer=7",
    "algo=pfedme": "algo.personal_steps=2",
    "algo=fedrep": "algo.head_epochs=1",
    "algo=fedbabu": "algo.finetune_epochs=1",
    "algo=feddf": "algo.steps=1",
    "algo=heterofl": "algo.widths=[1,0.5]",
    "algo=fedrolex": "algo.widths=[1,0.5]",
    "algo=ccvr": "algo.every=2 algo.samples=2 algo.epochs=1",
    "algo=fedala": "algo.max_epochs=1",
    "algo=fedtgp": "algo.server_epochs=1",
    "system=uniform": "system.dropout=0.2 system.availability=0.8 system.period=0.3",
    "system=lognormal": "system.deadline=0.3",
}


def options(group, without=()):
    names = [f"{group}={name}" for name in COMPOSER.options(group) if name not in (*without, "none")]
    return [f"{name} {MORE.get(name, '')}".strip() for name in names]


CHOICES = {
    "algo": options("algo", without=(*NEED_LORA, "fedavg")),
    "privacy": options("privacy"),
    "compression": options("compression"),
    "aggregator": options("aggregator", without=["mean"]),
    "mixing": options("mixing"),
    "sampler": options("sampler", without=["uniform"]),
    "system": [*options("system", without=["trace"]), "system=lognormal system.over_selection=0.2"],
    "shift": options("shift"),
    "faults": [
        f"faults.kind={kind} faults.fraction=0.2" + " faults.z=1" * (kind == "alie")
        for kind in ("sign_flip", "label_flip", "noise", "alie", "ipm", "backdoor")
    ],
}
DATA = clients_of([9, 5, 12, 4, 7, 11, 6, 8, 5, 6], shape=(1, 4, 4))
SMALL = "model.hidden=[4] clients_per_round=7"


@cache
def changes(choice):
    """The parts of the config that a choice changes. Composing each choice once, not each pair, saves minutes."""
    plain, chosen = job(EXACT).config, job(f"{EXACT} {choice}").config
    return {key: node for key, node in chosen.items() if node != plain[key]}


def short(choice):
    return "over_selection" if "over_selection" in choice else choice.split()[0].partition("=")[2]


def every(group):
    return {short(choice) for choice in CHOICES[group]}


ALONE, WEIGHING = {"centralized", "local"}, {"dga", "fednova", "fedlabels", "qffl", "fedcm", "ccvr"}
SEND_MODELS = {"fedamp", "gossip", "gradient_tracking"}
SEND_CLASS_MEANS = {"fedproto", "fedpac", "fedgh", "fedtgp"}
DIVIDE_THE_COHORT = {"heterofl", "fedrolex", "hierfavg", "splitfed"}
SEE_EACH_UPLOAD = {"fltrust", "feddf", "fedvarp", "cfl", "fedpac", "fedgh", "fedtgp"}
SEVERAL_EXCHANGES = {"fedamp", "ccvr", "fedpac", *DIVIDE_THE_COHORT}
NEED_THE_MEAN = {*ALONE, *WEIGHING, *SEND_MODELS, *DIVIDE_THE_COHORT, *SEE_EACH_UPLOAD}
NEED_THE_MEAN |= {"fedexp", "scaffold", "feddyn", "fedspeed", "fedasync"}
ASYNCHRONOUS = {"fedbuff", "fedasync"}
READ_THEIR_ROWS = {
    *SEND_CLASS_MEANS,
    "ccvr",
    "fedala",
    "feddecorr",
    "splitfed",
    "ifca",
    "qffl",
    "dga",
    "fedlabels",
    "fixmatch",
    "fedlc",
    "fedrod",
    "fedbabu",
    "per_fedavg",
}
REFUSED = {
    ("algo", "privacy"): [
        ({*ALONE, *WEIGHING, *SEND_CLASS_MEANS, "fedexp", "ifca", "splitfed"}, {"central", "local"}),
        (SEND_MODELS, {"central", "local"}),
        ({*ASYNCHRONOUS, *SEE_EACH_UPLOAD, *DIVIDE_THE_COHORT}, {"central"}),
        ({*READ_THEIR_ROWS, "fltrust", "feddf"}, {"example"}),
    ],
    ("algo", "compression"): [({*ALONE, "fedexp", "splitfed"}, every("compression")), (SEND_MODELS, {"top_k"})],
    ("algo", "aggregator"): [(NEED_THE_MEAN, every("aggregator")), ({"ifca", "fedproto"}, {"foolsgold"})],
    ("algo", "mixing"): [(NEED_THE_MEAN, every("mixing"))],
    ("algo", "sampler"): [({"centralized"}, every("sampler"))],
    ("algo", "system"): [
        ({"centralized"}, every("system")),
        ({*ASYNCHRONOUS, *SEVERAL_EXCHANGES, *SEND_MODELS}, {"over_selection"}),
        ({"ccvr"}, {"lognormal"}),
    ],
    ("algo", "faults"): [
        ({*ALONE, "splitfed"}, every("faults")),
        ({"fedasync"}, {"alie"}),
        (DIVIDE_THE_COHORT, {"alie", "ipm"}),
    ],
    ("privacy", "aggregator"): [({"central"}, every("aggregator"))],
    ("privacy", "faults"): [({"central"}, {"alie", "ipm"})],
    ("privacy", "mixing"): [({"central"}, every("mixing"))],
    ("privacy", "sampler"): [({"central", "local"}, {"by_size"}), (every("privacy"), {"power_of_choice"})],
    # Here `uniform` has clients that are offline, and `lognormal` has a deadline.
    ("privacy", "system"): [({"central"}, {"uniform", "over_selection"}), ({"local"}, {"lognormal", "over_selection"})],
    ("aggregator", "mixing"): [
        ({"krum", "bulyan"}, {"bucketing"}),  # seven clients make too few buckets
        ({"foolsgold"}, every("mixing")),
    ],
}
"""For two groups, pairs of sets: each option of the one is refused with each of the other."""


GROUP_OF = {choice: group for group, choices in CHOICES.items() for choice in choices}
ALTER_THE_REST = ("privacy", "system")
"""With them the model has no BatchNorm, or few uploads arrive. So such a run counts only for their own pairs."""


def is_refused(a, b):
    sides = REFUSED.get((GROUP_OF[a], GROUP_OF[b]), ())
    return any(short(a) in firsts and short(b) in seconds for firsts, seconds in sides)


def pairs_in(choices):
    in_order = sorted(choices, key=lambda choice: list(CHOICES).index(GROUP_OF[choice]))
    return [(a, b) for a, b in itertools.combinations(in_order, 2) if GROUP_OF[a] != GROUP_OF[b]]


def trainer_with(*choices):
    norm = "group" if "privacy" in map(GROUP_OF.get, choices) else "batch"
    if "algo=centralized" in choices:  # the config's own checks refuse it
        return trainer(f"{' '.join(choices)} model.hidden=[4] model.norm={norm}", data=DATA)
    nodes = [changes(choice) for choice in choices]
    assert sum(map(len, nodes)) == len(ChainMap(*nodes)), "two choices change the same part of the config"
    return trainer(f"{SMALL} data.public=true model.norm={norm}", data=DATA, **ChainMap(*nodes))


@pytest.mark.parametrize("groups", REFUSED, ids="-".join)
def test_a_pair_that_cannot_work_is_refused_with_a_fix(groups):
    pairs = [pair for pair in itertools.product(*map(CHOICES.get, groups)) if is_refused(*pair)]
    assert {tuple(map(short, pair)) for pair in pairs} == {
        pair for sides in REFUSED[groups] for pair in itertools.product(*sides)
    }
    for pair in pairs:
        with pytest.raises(InputError, match=r"(?i)use |remove |raise "):
            trainer_with(*pair)


def runs_that_cover_all_pairs():
    """Runs of several choices each, by the first of them. Every pair that is not refused is together in some run."""
    left = dict.fromkeys(pair for pair in pairs_in(GROUP_OF) if not is_refused(*pair))
    runs = defaultdict(list)
    while left:
        first = next(iter(left))
        chosen = list(first)
        altering = {choice for choice in first if GROUP_OF[choice] in ALTER_THE_REST}
        checked = [first]
        for group in (group for group in CHOICES if group not in (*ALTER_THE_REST, *map(GROUP_OF.get, first))):
            gains = {}
            for choice in CHOICES[group]:
                pairs = [pair for other in chosen for pair in pairs_in([other, choice])]
                if not any(is_refused(*pair) for pair in pairs):
                    gains[choice] = [pair for pair in pairs if pair in left and altering <= set(pair)]
            if any(gains.values()):
                chosen.append(max(gains, key=lambda choice: len(gains[choice])))
                checked += gains[chosen[-1]]
        for pair in checked:
            del left[pair]
        runs[short(first[0])].append((chosen, checked))
    return runs


RUNS = runs_that_cover_all_pairs()


@pytest.mark.parametrize("first", RUNS)
def test_every_other_pair_trains(first):
    for choices, pairs in RUNS[first]:
        try:
            trainers = {tuple(choices): trainer_with(*choices)}
        except InputError:  # three choices may conflict although no two of them do
            trainers = {pair: trainer_with(*pair) for pair in pairs}
        for chosen, made in trainers.items():
            for round in (1, 2):
                made.advance(round)
            scored = "test/loss" if made.has_global_model else "test/personal/loss"
            assert np.isfinite(made.evaluate(2).metrics[scored]), chosen
            if "privacy" not in map(GROUP_OF.get, chosen):
                state = made.context.layout.named(made.model)
                assert (state["hidden1_norm.running_var"] > 0).all(), chosen
                assert state["hidden1_norm.num_batches_tracked"].dtype == torch.int64


@pytest.mark.parametrize("privacy", ["central", "local"])
def test_privacy_refuses_batch_statistics_unless_the_clients_keep_them(privacy):
    for algo in ("fedbn", "lg_fedavg"):
        trainer(f"{SMALL} model.norm=batch privacy={privacy} algo={algo}", data=DATA).advance(1)
    for algo in ("fedavg", "fedper", "ditto"):
        with pytest.raises(InputError, match="running_mean"):
            trainer(f"{SMALL} model.norm=batch privacy={privacy} algo={algo}", data=DATA)


OTHER_CHOICES = {
    "optimizer": ["optimizer.momentum=0.5", "optimizer=adam optimizer.eps=0.01", "optimizer.weight_decay=0.01"],
    "server": ["server_optimizer=fedadam", "server_clip_norm=0.1", "replay.fraction=0.1"],
    "scheduler": ["scheduler=exponential", "scheduler=plateau scheduler.patience=0"],
    "stragglers": ["stragglers.fraction=0.4 local.epochs=2", "stragglers.fraction=0.3 stragglers.keep=false"],
    "model": ["model.norm=batch", "model.norm=group", "model.dropout=0.2"],
    "work": ["local.clip_norm=0.5", "local.micro_batch_size=2", "local.max_samples=5"],
    "engine": ["engine=loop", "engine.block=3"],
    "select": ["select.fall_back=true", "eval.finetune_steps=1", "weighting=processed"],
}


def random_config(rng):
    """Asynchronous training has a queue of its own, so it gets a third of the draws."""
    algorithms = [each for each in CHOICES["algo"] if ("fedbuff" in each or "fedasync" in each) or rng.random() < 0.13]
    groups = [choices for group, choices in (CHOICES | OTHER_CHOICES).items() if group != "algo"]
    chosen = [rng.choice(algorithms), *(rng.choice(choices) for choices in groups if rng.random() < 0.3)]
    if "fedbuff" in chosen[0] and rng.random() < 0.5:
        chosen.append(f"+algo@algo.client={rng.choice(['fedsam', 'ditto', 'fedper', 'moon', 'fedrep', 'fedbn'])}")
    return " ".join([EXACT, SMALL, "local.batch_size=3 data.public=true", *chosen]).split()


def weights_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("seed", range(12))
def test_a_random_config_resumes_exactly_and_packed_equals_alone(seed, tmp_path):
    rng, given = random.Random(seed), {"data": DATA, "quiet": True}
    for attempt in itertools.count():
        config = random_config(rng)
        try:
            whole = run(*config, "rounds=4", folder=tmp_path / f"whole{attempt}", **given)
            break
        except InputError:  # any other error would reach the user as a traceback
            assert attempt < 30
    assert whole.status == "finished", config

    parts = run(*config, "rounds=2", folder=tmp_path / "parts", **given).folder
    run(f"resume={parts}", "rounds=4", **given)
    assert metrics_of(parts) == metrics_of(whole.folder)
    assert (parts / "model.safetensors").read_bytes() == (whole.folder / "model.safetensors").read_bytes()

    sweep(*config, "rounds=4", "seed=1,0", "hydra.launcher.processes=1", folder=tmp_path / "sweep", **given)
    packed = tmp_path / "sweep" / "seed-0"
    torch.testing.assert_close(weights_of(packed), weights_of(whole.folder), rtol=0, atol=1e-8)
    assert metrics_of(packed)[-1] == pytest.approx(metrics_of(whole.folder)[-1], abs=1e-7)

"""What every algorithm promises. A new file in conf/algo is tested here at once, and needs a transcription."""

from functools import cache, partial

import pytest
import torch
from torch import nn

from fl_experiments import run
from fl_experiments.app.config.schemas import OPTIONS
from tests.algorithms import families
from tests.algorithms.world import DATA, NEEDS, WORLD, World, model, model_for, overrides, personal_weights
from tests.helpers import (
    COMPOSER,
    NEED_LORA,
    LoraNet,
    assert_same_model,
    clients_of,
    job,
    metrics_of,
    trained,
    trainer,
)

ALGORITHMS = [name for name in COMPOSER.options("algo") if name != "centralized"]
AS_TRANSCRIBED = {
    "fednova": "optimizer.momentum=0.5",
    "fedsam": "optimizer.momentum=0.5",
    "fedrod": "optimizer.momentum=0.5",
    "ifca": "algo.clusters=3",
    "fedexp": "weighting=uniform",
    "fedacg": "weighting=uniform algo.mu=0.3",
    "fedntd": "algo.beta=3 algo.temperature=2",
    "qffl": "algo.q=2.5",
    "fedbuff": "algo.buffer=1 algo.mu=0.4",
    "pfedme": "server_optimizer.lr=1.5",
    "feddyn": "weighting=uniform",
    "fedamp": "algo.alpha=0.4 algo.sigma=0.6 algo.lam=0.7 clients_per_round=4",
    "feddf": "algo.temperature=2",
    "diloco": "optimizer.lr=0.01 optimizer.eps=0.001",
    "gossip": "clients_per_round=5",
    "fedlabels": "algo.noise=0 algo.strong_view=false algo.server_rule=half algo.temperature=0.7 algo.kl_weight=2",
    "fixmatch": "data.labelled_fraction=0.6 algo.weight=0.7 algo.unlabelled_ratio=3 algo.noise=0.3",
    "strong_view": "data.labelled_fraction=0.6 algo.noise=0.3",
} | families.merged("AS_TRANSCRIBED")
VARIANTS = [
    ("apfl", "algo.adaptive=false"),
    ("apfl", "algo.alpha_steps=null"),
    ("fedproto", "clients_per_round=6"),
    ("fedproto", "clients_per_round=6 algo.predict=all_prototypes"),
    ("fedproto", "algo.predict=trained_head"),
    ("ifca", "algo.clusters=4"),
    ("ifca", "algo.start=reinitialised"),
    ("per_fedavg", "algo.hessian_free=false"),
    ("lg_fedavg", "algo.shared_layers=2"),
    ("fedexp", "algo.epsilon=1"),
    ("gossip", "clients_per_round=null"),
    ("heterofl", "algo.mask_classes=true clients_per_round=6"),
    ("heterofl", "algo.scaler=false algo.widths=[0.8,0.4]"),
    *families.joined("VARIANTS"),
]
RESUMED_WITH = {
    "centralized": "optimizer=adam",
    "dga": "algo.late_probability=0.5",
    "fedproto": "compression=top_k",
    "fixmatch": "algo.threshold=0.2",
    "fedamp": "compression=quantize",
    "gossip": "topology=regular",
    **dict.fromkeys(("fedlabels", "local", "fedexp", "fedacg", "feddf", "diloco"), ""),
} | families.merged("RESUMED_WITH")
OTHER_VALUES = {
    "confidence": "entropy",
    "kl_target": "loser",
    "server_rule": "half",
    "statistic": "variance",
    "student_lr": 0.01,
    "finetune_lr": 0.01,
    "pad": 1,
    "staleness": "constant",
    "predict": "trained_head",
    "start": "reinitialised",
    "widths": "[1,0.4]",
} | families.merged("OTHER_VALUES")
IMAGES = clients_of([13, 9, 22], (1, 2, 2), mirror=True)


def settings_of(config):
    return {key: value for key, value in job(config).config["algo"].items() if key != "_target_"}


@pytest.mark.parametrize(("name", "variant"), [(name, "") for name in ALGORITHMS] + VARIANTS)
def test_it_matches_its_equations(name, variant):
    config = overrides(name, f"{AS_TRANSCRIBED.get(name, '')} {variant}")
    made = trainer(config, model_for(name), DATA)
    weights, personal = families.transcription(name)(made.model.weights, World(made), **settings_of(config))
    for round in (1, 2, 3):
        made.advance(round)
    torch.testing.assert_close(made.model.weights, weights, rtol=0, atol=1e-11)
    assert made.personal == (personal is not None)
    if personal:
        torch.testing.assert_close(personal_weights(made), torch.stack(personal), rtol=0, atol=1e-11)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_engines_and_block_sizes_agree(name):
    """The clients take from two to six steps, and one has a last batch of a single row."""
    config = overrides(name, "data.val_fraction=0.2 stragglers.fraction=0.4 local.batch_size=6")
    loop, *others = (
        trained(config, 3, model_for(name, nn.BatchNorm1d), DATA, engine=job(f"engine={engine}").config["engine"])
        for engine in ("loop", "stacked", "stacked engine.block=2")
    )
    expected = loop.evaluate(3).metrics
    for other in others:
        assert_same_model(loop, other, 1e-9)
        assert other.evaluate(3).metrics == pytest.approx(expected)
        assert not any("one client" in path for path in other.paths)


def norm_and_dropout(width):
    return nn.Sequential(nn.BatchNorm1d(width), nn.Dropout(0.2))


@pytest.mark.parametrize("name", [*ALGORITHMS, "centralized"])
def test_it_resumes_bit_for_bit(name, tmp_path):
    module = LoraNet(nn.BatchNorm1d) if name in NEED_LORA else model(norm_and_dropout)
    given = {"model": module, "data": DATA}
    config = f"algo={name} {NEEDS.get(name, '')} {RESUMED_WITH.get(name, 'server_optimizer=adam')} eval.every=2"
    if name != "centralized":
        config += " clients_per_round=3"
    whole = run(*config.split(), "rounds=4", folder=tmp_path / "whole", quiet=True, **given).folder
    parts = run(*config.split(), "rounds=2", folder=tmp_path / "parts", quiet=True, **given).folder
    run(f"resume={parts}", "rounds=4", quiet=True, **given)
    assert metrics_of(parts) == metrics_of(whole)
    assert (parts / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


@cache
def fedavg_with(settings):
    return trained(f"{WORLD} {settings}", 3, model(), DATA)


@pytest.mark.parametrize(
    ("name", "special", "common"),
    [
        ("fedprox", "algo.mu=0", ""),
        ("moon", "algo.mu=0", ""),
        ("fedsam", "algo.rho=0", "optimizer=adam"),
        ("fedlc", "algo.tau=0", ""),
        ("ifca", "algo.clusters=1", ""),
        ("fedper", "algo.personal_layers=0", ""),
        ("ditto", "", ""),
        ("fedntd", "algo.beta=0", ""),
        ("fedacg", "algo.mu=0 algo.lam=0", ""),
        ("qffl", "algo.q=0", ""),
        ("per_fedavg", "algo.alpha=0", "optimizer=adam stragglers.fraction=0.4 local.micro_batch_size=3"),
        ("apfl", "", ""),
        ("fednova", "", "local.epochs=null local.steps=3 optimizer.momentum=0.9 optimizer.nesterov=true"),
        ("scaffold", "", "local.epochs=null local.steps=1 clients_per_round=6"),
        ("dga", "algo.beta=0", ""),
        ("feddf", "algo.steps=0", "data.server_fraction=0.15"),
        ("heterofl", "algo.widths=[1,1]", "weighting=examples stragglers.fraction=0.4"),
        ("gossip", "topology=complete", "clients_per_round=6"),
        ("diloco", "", "optimizer=sgd server_optimizer=sgd"),
        ("fedlabels", "algo.threshold=1 algo.server_rule=sum", "data.labelled_fraction=0.5"),
        ("fixmatch", "algo.weight=0 algo.noise=0", "data.labelled_fraction=0.5 stragglers.fraction=0.4"),
        ("strong_view", "algo.magnitude=0 algo.noise=0", "data.labelled_fraction=1"),
        *families.joined("IDENTITIES"),
    ],
)
def test_it_reduces_to_fedavg(name, special, common):
    counts_alike = name in ("dga", "ifca", "qffl", "gossip", "cfl", "gradient_tracking")
    fedavg = fedavg_with(f"{common} weighting=uniform" if counts_alike else common)
    assert_same_model(trained(overrides(name, f"{special} {common}"), 3, model(), DATA), fedavg)


def changing(key, value):
    """The override that gives one of an algorithm's keys another value."""
    if key == "client":
        return "+algo@algo.client=fedsam"
    if isinstance(value, bool):
        other = not value
    elif key in OTHER_VALUES:
        other = OTHER_VALUES[key]
    elif isinstance(value, int):
        other = value + 1
    else:
        other = value * 0.5 + 0.31
    return f"algo.{key}={other}"


def lets_it_act(key):
    """The overrides without which a key has nothing to act on."""
    if key.startswith("hinge"):
        return "algo.staleness=hinge algo.hinge_after=0"
    if key == "mask_classes":
        return "clients_per_round=6"  # the last client lacks a class
    return ""


@pytest.mark.parametrize(
    "name", [name for name in ALGORITHMS if OPTIONS["algo", name].keys.keys() - {"clients_per_round"}]
)
def test_each_setting_changes_the_result(name):
    @cache
    def outcome(more, on_images):
        data = IMAGES if on_images else DATA
        module = nn.Sequential(nn.Flatten(), model_for(name, partial(nn.GroupNorm, 1)))
        made = trained(overrides(name, f"local.epochs=1 local.batch_size=6 {more}"), 3, module, data)
        return personal_weights(made) if made.personal else made.model.weights

    settings = settings_of(overrides(name))
    assert settings
    for key, value in settings.items():
        on_images = key in ("pad", "mirror")
        usual = outcome(lets_it_act(key), on_images)
        changed = outcome(f"{lets_it_act(key)} {changing(key, value)}", on_images)
        assert not torch.allclose(changed, usual, rtol=0, atol=1e-9), key

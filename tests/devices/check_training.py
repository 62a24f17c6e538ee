"""Every algorithm and every way to train gives the CPU's numbers on the accelerator, and resumes there to the bit."""

import itertools
import os
import zlib

import pytest
import torch
from safetensors.torch import load_file

from fl_experiments import load_model, run
from fl_experiments.app.run.build import PythonParts, build
from fl_experiments.records import checkpoints
from tests.devices import accelerator
from tests.devices.accelerator import memory_limit, without_tf32
from tests.engines.modules import Branching, Encoder, Packing
from tests.helpers import COMPOSER, DEVICE, NEED_LORA, LoraNet, clients_of, job, metrics_of

SMALL = "device.threads=1 data.val_fraction=0.2 data.test_fraction=0.2 local.batch_size=4"
SIZES = [13, 6, 9]
OWN_SETTINGS = {
    "fedbn": "model.norm=batch",
    "fedlabels": "algo.burn_in=0 algo.student_steps=1 algo.threshold=0.3 data.labelled_fraction=0.5",
    "fixmatch": "algo.threshold=0.3 data.labelled_fraction=0.5",
    "feddf": "algo.steps=2",
    "heterofl": "algo.widths=[1,0.5]",
    "fedrolex": "algo.widths=[1,0.5]",
    "ccvr": "algo.every=1 algo.samples=4 algo.epochs=1",
    "fedala": "algo.max_epochs=2",
    "fedtgp": "algo.server_epochs=2 algo.lam=1",
    "cfl": "algo.mean_below=10 algo.largest_above=0 algo.burn_in=0",
    "dga": "algo.late_probability=0.5",
    "fedbuff": "algo.buffer=4 system=lognormal model.norm=batch",
}
MEMORY = 1 << 30
"""Far more than these models need. CUDA's libraries take a part of it for themselves."""
FLOAT32_TOLERANCE = 1e-4


@pytest.fixture(params=["float64", "float32"])
def dtype(request):
    """Both types, without TF32, whose rounding a few steps can amplify beyond any tolerance."""
    with without_tf32():
        yield request.param


def in_turns(cases):
    """Each case with each type. On the slow stand-in each gets one, unless FL_EXPERIMENTS_TEST_BOTH_TYPES is set."""
    types = ["float64", "float32"]
    if accelerator.is_standin and not os.environ.get("FL_EXPERIMENTS_TEST_BOTH_TYPES"):
        return [(case, types[zlib.crc32(case.encode()) % 2]) for case in cases]
    return list(itertools.product(cases, types))


def numbers(loop, round):
    """Train and score a round, and give all that it measured but the time."""
    metrics = loop.trainer.advance(round) | loop.trainer.evaluate(round).metrics
    return {name: value for name, value in metrics.items() if not name.startswith("time/")}


def assert_agrees_and_resumes(overrides, folder, model=None, data=None, tolerance=1e-8, dtype="float64"):
    """Two rounds on the CPU, two on the device, and the second again from a checkpoint. Gives the device's trainer."""
    given = PythonParts(model, data)
    small = f"device.dtype={dtype} {SMALL}"
    if dtype == "float32":
        tolerance = FLOAT32_TOLERANCE
    on_device = job(f"device={DEVICE} {small} {overrides}").config
    reference = build(on_device | {"device": job(f"device=cpu {small}").config["device"]}, given)[0]
    reference.trainer.advance(1)
    expected = numbers(reference, 2)

    with memory_limit(MEMORY):
        whole, fixed = build(on_device, given)
        whole.trainer.advance(1)
        path = folder / checkpoints.LATEST
        path.parent.mkdir()
        path.write_bytes(checkpoints.encode(whole.trainer.state(), folder))
        found = numbers(whole, 2)
        resumed = build(on_device, given, fixed, whole.trainer.context.layout.frozen)[0]
        resumed.trainer.restore(checkpoints.read(path))
        assert numbers(resumed, 2) == found

    assert whole.trainer.model.weights.device.type != "cpu"
    assert whole.trainer.setup.engine.name == reference.trainer.setup.engine.name
    assert whole.trainer.paths == reference.trainer.paths
    assert found == pytest.approx(expected, abs=100 * tolerance)
    for part in ("weights", "buffers"):
        ours, again, theirs = (getattr(each.trainer.model, part).cpu() for each in (whole, resumed, reference))
        assert torch.equal(ours, again)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
    return whole.trainer


@pytest.mark.parametrize(("algo", "dtype"), in_turns(COMPOSER.options("algo")), indirect=["dtype"])
def test_every_algorithm(algo, dtype, tmp_path):
    overrides = f"algo={algo} model.hidden=[5] local.batch_size=5 {OWN_SETTINGS.get(algo, '')}"
    model = LoraNet() if algo in NEED_LORA else None
    assert_agrees_and_resumes(overrides, tmp_path, model, clients_of(SIZES), dtype=dtype)


@pytest.mark.parametrize(
    ("overrides", "path"),
    [
        ("engine=loop algo=moon optimizer=adam optimizer.eps=0.01 model.norm=batch", "one client at a time"),
        ("engine=loop algo=fedsam local.micro_batch_size=3 loss.weight=[0,1,2]", "one client at a time"),
        ("algo=fedprox optimizer.weight_decay=0.1 engine.block=2 model.hidden=[5]", "the fused SGD step"),
        ("optimizer=adamw optimizer.eps=0.01 local.clip_norm=0.5 gradients.statistics=true", "the general step"),
    ],
)
def test_every_engine_path(overrides, path, dtype, tmp_path):
    (taken,) = assert_agrees_and_resumes(overrides, tmp_path, data=clients_of(SIZES), dtype=dtype).paths
    assert taken.startswith(path)


def test_a_first_layer_in_factors(tmp_path):
    (taken,) = assert_agrees_and_resumes("model.hidden=[200]", tmp_path, data=clients_of(SIZES, (400,))).paths
    assert "factors" in taken


def test_a_model_through_vmap(tmp_path):
    made = assert_agrees_and_resumes("engine=stacked", tmp_path, Branching(), clients_of(SIZES))
    assert made.setup.engine.engine.training.path == "vmap"


def test_stacked_attention_with_dropout(tmp_path):
    assert_agrees_and_resumes("local.steps=1", tmp_path, Encoder(dropout=0.2), clients_of(SIZES))


def test_stacked_recurrence_on_packed_rows(tmp_path, sensors):
    made = assert_agrees_and_resumes(f"{sensors} local.steps=1 eval.batch_size=64", tmp_path, Packing())
    assert made.setup.engine.name == "stacked"


@pytest.mark.skipif(accelerator.is_standin, reason="torch.compile has no backend for the stand-in")
def test_the_compiled_step(tmp_path):
    overrides = "engine.compile=true model.norm=batch model.dropout=0.2 optimizer=adam optimizer.eps=0.01"
    assert assert_agrees_and_resumes(overrides, tmp_path, data=clients_of(SIZES)).paths == ["the compiled step"]


def test_augmented_images(dtype, tmp_path):
    views = "algo=fixmatch algo.threshold=0.3 data.labelled_fraction=0.5 augment.pad=1 augment.subtract_mean=true"
    overrides = f"model=cnn model.hidden=[4] model.norm=batch {views}"
    data = clients_of(SIZES, (2, 8, 8), mirror=True)
    assert_agrees_and_resumes(overrides, tmp_path, data=data, tolerance=1e-6, dtype=dtype)


@pytest.mark.parametrize(
    ("overrides", "dtype"),
    in_turns(
        [
            "privacy=central privacy.noise=0.1 compression=quantize compression.stochastic=true "
            "server_optimizer=fedadam",
            "privacy=local privacy.noise=0.1 aggregator=median faults.fraction=0.4 faults.kind=noise",
            "privacy=example local.batch_size=2 engine=stacked",
            "privacy=example local.batch_size=2 engine=loop",
            "privacy=central privacy.noise=0.1 privacy.clip_quantile=0.5",
            "compression=top_k faults.fraction=0.4 faults.kind=label_flip client_state.memory_mb=0.001",
            "sampler=power_of_choice clients_per_round=2 replay.fraction=0.2 eval.finetune_steps=1 "
            "server_clip_norm=0.01",
            "aggregator=krum aggregator.fraction=0 stragglers.fraction=0.4 local.epochs=2",
            "aggregator=centered_clip mixing=bucketing faults.fraction=0.4 faults.kind=alie faults.z=1 shift=noise",
            "aggregator=geometric_median mixing=nnm faults.fraction=0.4 faults.kind=backdoor faults.target=1",
            "aggregator=bulyan aggregator.fraction=0 faults.fraction=0.4 faults.kind=ipm",
            "aggregator=foolsgold audit=membership data.val_fraction=0.4",
        ]
    ),
    indirect=["dtype"],
)
def test_the_way_of_an_upload(overrides, dtype, tmp_path):
    overrides = f"model=linear data.public=true {overrides}"
    assert_agrees_and_resumes(overrides, tmp_path, data=clients_of(SIZES), dtype=dtype)


@pytest.mark.parametrize(
    "overrides",
    [
        "{sensors} bptt.mode=chunked bptt.length=6 local.steps=1",
        "{sensors} algo=centralized bptt.mode=streaming bptt.length=4 local.steps=2",
        "{verses} model=lstm_lm model.hidden=[4] model.embedding=4 local.steps=1 clients_per_round=1 "
        "token_privacy.extraction=true token_privacy.leakage=true eval.batch_size=64",
    ],
    ids=["chunked", "streaming", "language"],
)
def test_sequences(overrides, tmp_path, sensors, verses):
    assert_agrees_and_resumes(overrides.format(sensors=sensors, verses=verses), tmp_path)


def test_a_whole_run_with_dropout_resumes_and_its_model_loads(tmp_path):
    settings = f"device={DEVICE} algo=scaffold engine=loop model.dropout=0.3 clients_per_round=2 local.steps=2".split()
    whole = run(*settings, "rounds=2", folder=tmp_path / "whole", quiet=True)
    run(*settings, "rounds=1", folder=tmp_path / "parts", quiet=True)
    parts = run(f"resume={tmp_path / 'parts'}", "rounds=2", quiet=True)
    assert whole.status == parts.status == "finished" and metrics_of(whole.folder) == metrics_of(parts.folder)
    saved = load_file(whole.folder / "model.safetensors")
    loaded = {name: tensor.cpu() for name, tensor in load_model(parts.folder).state_dict().items()}
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)

"""The jobs of a sweep share a large frozen base, and lose nothing by it."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from fl_experiments import InputError, load_model, run, sweep
from fl_experiments.records import shared_tensors
from tests.helpers import metrics_of
from tests.models.test_export import saved

OWN = """
import torch

def net(inputs, outputs, file):
    base = torch.nn.Sequential(torch.nn.Linear(inputs, 1100), torch.nn.ReLU(), torch.nn.Linear(1100, 1100))
    base.load_state_dict(torch.load(file))
    return torch.nn.Sequential(torch.nn.Flatten(), base.requires_grad_(False), torch.nn.Linear(1100, outputs))
"""


@pytest.fixture
def any_base_is_shared(monkeypatch):
    monkeypatch.setattr(shared_tensors, "SMALLEST_BASE", 0)
    monkeypatch.setattr(shared_tensors, "SMALLEST_TENSOR", 0)


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def write_base(seed):
    torch.manual_seed(seed)
    base = torch.nn.Sequential(torch.nn.Linear(64, 1100), torch.nn.ReLU(), torch.nn.Linear(1100, 1100))
    torch.save(base.state_dict(), "base.pt")


def test_jobs_of_a_users_own_model_are_small_and_outlast_a_move_and_a_changed_base(cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "with_base.py").write_text(OWN)
    (tmp_path / "own/model").mkdir(parents=True)
    (tmp_path / "own/model/based.yaml").write_text("_target_: with_base.net\nfile: base.pt\n")
    write_base(0)
    config = "--config-dir own model=based engine=loop clients_per_round=2 local.steps=1"
    assert cli(config, "rounds=2 hydra.run.dir=alone")[0] == 0
    assert cli(config, "-m seed=0,1 rounds=1 hydra.sweep.dir=study hydra.sweep.subdir=jobs/${seed}")[0] == 0
    base = (tmp_path / "base.pt").stat().st_size
    assert size(tmp_path / "alone") > 2 * base and size(tmp_path / "study/jobs") < base / 4
    assert size(tmp_path / "study/frozen_tensors") == pytest.approx(base, rel=0.01)

    expected = load_model("study/jobs/0").state_dict()
    shutil.copytree("study/jobs/0", "taken_out")
    torch.testing.assert_close(load_model("taken_out").state_dict(), expected, rtol=0, atol=0)
    shutil.copytree("study", "copy")
    shutil.rmtree("study")
    write_base(1)
    torch.testing.assert_close(load_model("copy/jobs/0", best=True).state_dict(), expected, rtol=0, atol=0)
    assert cli("--config-dir own resume=copy/jobs/0 rounds=2")[0] == 0
    assert metrics_of(tmp_path / "copy/jobs/0") == metrics_of(tmp_path / "alone")
    assert size(tmp_path / "copy/jobs") < base / 4
    torch.testing.assert_close(load_model("copy/jobs/0").state_dict(), load_model("alone").state_dict())
    with pytest.raises(InputError, match="frozen_tensors/ into its folder"):
        load_model("taken_out")
    shutil.copytree("copy/frozen_tensors", "taken_out/frozen_tensors")
    shutil.rmtree("copy")
    assert cli("--config-dir own resume=taken_out rounds=2")[0] == 0
    assert metrics_of(tmp_path / "taken_out") == metrics_of(tmp_path / "alone")


def test_a_job_that_is_taken_out_finds_a_base_that_no_config_rebuilds(tmp_path, any_base_is_shared):
    source = run("rounds=1", folder=tmp_path / "source", quiet=True)
    config = f"init_from={source.folder}", "params.freeze=[hidden1.weight]", "rounds=1", "seed=0"
    sweep(*config, folder=tmp_path / "study", quiet=True)
    job = next((tmp_path / "study").glob(f"*/{shared_tensors.NOTE}")).parent.rename(tmp_path / "best")
    assert torch.equal(load_model(job).hidden1.weight, source.model.hidden1.weight)
    assert torch.equal(run(f"resume={job}", "rounds=2", quiet=True).model.hidden1.weight, source.model.hidden1.weight)


def test_a_job_that_was_killed_while_it_wrote_the_base_starts_again_in_its_folder(
    tmp_path, monkeypatch, any_base_is_shared
):
    config = "params.freeze=[hidden1.weight]", "rounds=1", "seed=0,1", "hydra.launcher.processes=1"
    write = shared_tensors.write_atomically

    def copy_then_write(*arguments, **options):
        if not (tmp_path / "killed").exists():
            shutil.copytree(tmp_path / "whole", tmp_path / "killed")
        write(*arguments, **options)

    monkeypatch.setattr(shared_tensors, "write_atomically", copy_then_write)
    for name in ("whole", "killed"):
        sweep(*config, folder=tmp_path / name, quiet=True)
    assert sorted(job.name for job in tmp_path.glob("killed/seed*")) == ["seed-0", "seed-1"]
    assert (tmp_path / "killed/table.md").read_text() == (tmp_path / "whole/table.md").read_text()


def test_a_lora_job_has_its_adapter_and_no_copy_of_the_base(verses, tmp_path, any_base_is_shared):
    config = f"{verses} model=hf_causal_lm model.name={saved('llama', tmp_path / 'base')} model.lora.rank=2".split()
    config += ["rounds=1", "local.steps=1", "seed=0"]
    jobs = {}
    for name, more in (("shared", []), ("whole", ["checkpoint.share_frozen=false"])):
        sweep(*config, *more, folder=tmp_path / name, quiet=True)
        jobs[name] = next((tmp_path / name).glob("*/adapter")).parent
    assert (jobs["whole"] / "pretrained").exists() and not (jobs["shared"] / "pretrained").exists()
    torch.testing.assert_close(*(load_model(job).state_dict() for job in jobs.values()), rtol=0, atol=0)
    load_model(jobs["shared"]).export(tmp_path / "merged")
    merged = load_file(tmp_path / "merged/model.safetensors")
    whole = load_file(jobs["whole"] / "pretrained/model.safetensors")
    torch.testing.assert_close(merged, whole, rtol=0, atol=0)
    with pytest.raises(InputError, match="one run"):
        run(*config, "checkpoint.share_frozen=false")


def test_equal_bytes_in_another_shape_stay_with_the_job_and_a_damaged_file_is_written_anew(tmp_path):
    tensors = {"wide": torch.zeros(64, 128), "tall": torch.zeros(128, 64)}
    shared_tensors.store_shared(tensors, tmp_path, tmp_path / "job")
    next((tmp_path / "frozen_tensors").glob("*.safetensors")).write_bytes(b"cut")
    kept = shared_tensors.store_shared(tensors, tmp_path, tmp_path / "job")
    assert sorted(kept) == ["tall", "wide#sha256"]
    torch.testing.assert_close(shared_tensors.with_shared(kept, tmp_path / "job"), tensors)

import re
import time
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from joblib.externals.loky import get_reusable_executor
from safetensors.torch import load_file

from fl_experiments import load_results, run
from fl_experiments.app.cli import main
from fl_experiments.app.config.composer import parse
from fl_experiments.app.sweep import grid, launched
from fl_experiments.app.sweep.grid import sweep_jobs
from fl_experiments.engines import packing
from fl_experiments.engines.stacked.engine import StackedEngine
from fl_experiments.records import checkpoints
from fl_experiments.rounds.federated import Federated
from tests.helpers import COMPOSER, EXACT, forked, job, metrics_of, result_of, wait_until

QUICK = f"{EXACT} model=linear local.steps=2"


def names(*overrides):
    return list(sweep_jobs(COMPOSER, parse(overrides, sweeping=True)))


def test_keys_apply_where_they_exist_and_each_config_runs_once(cli):
    code, output, _ = cli("algo=fedavg,fedprox,fedlabels algo.mu=0.01,1 -m algo.temperature=0.5,2 seed=0,1 rounds=1")
    (sweep,) = Path("outputs").iterdir()
    assert code == 0 and "algo.mu applies to 4 of the 10 jobs" in output and len(load_results(sweep)) == 10
    assert "Up to 10 jobs trained as one computation" in output
    assert result_of(sweep / "algo-fedprox_mu-1_seed-0")["settings"]["algo.mu"] == 1
    assert pd.read_csv(sweep / "summary.csv")["finished"].tolist() == [2] * 5 and (sweep / "report.html").exists()
    assert "algo.temperature=2" in (sweep / "algo-fedlabels_temperature-2_seed-1/.hydra/overrides.yaml").read_text()


def test_keys_without_effect_are_left_out_too():
    assert names("algo=fedprox,moon", "algo.mu=1,1.0") == ["algo-fedprox_mu-1", "algo-moon_mu-1"]
    assert names("scheduler=none,regime", "optimizer.lr=0.1,0.2") == [
        "scheduler-none_lr-0.1",
        "scheduler-none_lr-0.2",
        "scheduler-regime",
    ]
    assert len(names("algo=fedavg,centralized", "server_optimizer=sgd,fedadam", "server_optimizer.tau=0.1,1")) == 4


def test_awkward_values_give_valid_distinct_folders():
    values = ["a/b", "a b", "a[b]", "a-b", "A-b", "..", "é" * 300, "é" * 301, "x" * 300, "x" * 301]
    found = names("data=table", "data.label=" + ",".join(f"'{value}'" for value in values))
    assert len({name.lower() for name in found}) == 10
    assert all(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name) for name in found)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("algo=fedavg,scaffold algo.mu=1,2", "has no key 'algo.mu'"),
        ("optimizer.lr=0.1,-1", "at least 0"),
        ("algo=fedavg,scaffold optimizer=adam", "Job algo-scaffold: SCAFFOLD counts the steps"),
        ("optimizer.lr=interval(0,1)", "optuna"),
    ],
)
def test_a_bad_job_stops_the_sweep_before_any_starts(cli, arguments, message):
    code, _, error = cli(f"-m {arguments}")
    assert code == 2 and message in error and not Path("outputs").exists()


@pytest.mark.parametrize(
    ("swept", "merged"),
    [
        ("algo=fedavg,fedprox algo.mu=0.1,1 optimizer.lr=0.1,1e200 seed=0,1", 120),
        (
            "algo=fedlabels algo.burn_in=1 algo.threshold=0.1 algo.temperature=0.5,2 seed=0,1 "
            "model.dropout=0.2 model.norm=batch",
            40,
        ),
        (
            "algo=scaffold,feddyn,ditto,moon,apfl,fedper,dga,fednova local.steps=2 scheduler=regime_drops,regime_warm "
            "eval.finetune_steps=0",
            40,
        ),
        ("optimizer=adamw optimizer.weight_decay=0,1 data=synthetic data.rows=20 data.seed=0,1", 40),
        ("params.freeze=[hidden1] seed=0,1", 10),
    ],
)
def test_a_packed_job_equals_the_same_job_alone(cli, monkeypatch, swept, merged):
    sizes = []
    fit = StackedEngine.fit

    def counting_fit(engine, request):
        sizes.append(len(request))
        return fit(engine, request)

    monkeypatch.setattr(StackedEngine, "fit", counting_fit)
    keys = f"{EXACT} model.hidden=[8] local.batch_size=16 rounds=3 eval.every=3 {swept}"
    assert cli("-m", keys, "hydra.sweep.dir=sweep")[0] == 0 and max(sizes) >= merged
    for name, planned in sweep_jobs(COMPOSER, parse(keys.split())).items():
        packed = Path("sweep") / name
        alone = run(*planned.overrides, folder=name, quiet=True)
        assert result_of(packed)["status"] == alone.status == ("diverged" if "e-200" in name else "finished")
        if alone.status == "finished":
            weights = load_file(packed / "model.safetensors")
            torch.testing.assert_close(weights, alone.model.state_dict(), rtol=0, atol=1e-9)
            assert metrics_of(packed)[-1] == pytest.approx(metrics_of(alone.folder)[-1])


def test_only_so_many_jobs_are_alive_at_once():
    class Idle:
        name = "idle"
        block = 9

        def score(self, request):
            return {}

    class Request(list):
        def kind(self):
            return object()

    alive = set()
    most = []

    def work(number):
        alive.add(number)
        packing.Packed(Idle(), "same").score(Request([0]))
        most.append(len(alive))
        alive.remove(number)

    packing.run_together([lambda number=number: work(number) for number in range(10)], at_once=4)
    assert (len(most), max(most)) == (10, 4)


def test_test_labels_change_neither_the_winner_nor_the_best_checkpoint(cli):
    found = []
    x = np.random.default_rng(0).normal(size=(400, 4))
    np.savez("train.npz", x=x[:300], y=x[:300].argmax(1))
    for name, y in (("true", x[300:].argmax(1)), ("wrong", x[300:].argmin(1))):
        np.savez(f"{name}.npz", x=x[300:], y=y)
        cli(
            f"-m data=arrays data.path=train.npz data.test_path={name}.npz rounds=8",
            f"optimizer.lr=0.001,0.3 hydra.sweep.dir={name}",
        )
        found.append((pd.read_csv(f"{name}/summary.csv"), checkpoints.read(Path(name, "lr-0.3", checkpoints.BEST))))
    assert found[0][0]["winner"].tolist() == found[1][0]["winner"].tolist() == [False, True]
    assert [summary["test_mean"].idxmax() for summary, _ in found] == [1, 0]
    torch.testing.assert_close(*(best["trainer"]["model"] for _, best in found), rtol=0, atol=0)


def test_a_failed_job_harms_no_other_and_is_tried_again(cli, monkeypatch):
    fit = StackedEngine.fit
    with monkeypatch.context() as broken:
        broken.setattr(
            StackedEngine, "fit", lambda engine, request: 1 / 0 if 0.2 in request.rate else fit(engine, request)
        )
        code, output, _ = cli(QUICK, "-m rounds=2 optimizer.lr=0.1,0.2,0.3 hydra.sweep.dir=s")
    assert code == 1 and "Failed: s/lr-0.2: ZeroDivisionError" in output
    assert "Traceback" in Path("s/lr-0.2/run.log").read_text()
    assert load_results("s")["status"].tolist() == ["finished", "failed", "finished"]
    assert "ZeroDivision" not in Path("s/lr-0.1/run.log").read_text()

    before = result_of(Path("s/lr-0.1"))
    code, output, _ = cli(QUICK, "-m rounds=2 optimizer.lr=0.1,0.2,0.3 hydra.sweep.dir=s")
    assert code == 0 and "Skipping 2 jobs" in output
    code, output, _ = cli(QUICK, "-m rounds=2 optimizer.lr=0.1,0.2 seed=4 hydra.sweep.dir=s")
    assert code == 0 and "holds 3 jobs of other configs" in output and result_of(Path("s/lr-0.1")) == before


def main_stalling_in_round_4(arguments):
    """The command line, in a process of its own. Its jobs stall one round after a checkpoint."""
    advance = Federated.advance

    def stalling(trainer, round):
        if round == 4:
            Path("stalled").touch()
            time.sleep(600)
        return advance(trainer, round)

    Federated.advance = stalling
    return main(arguments)


def test_a_killed_sweep_ends_with_the_same_summary(cli, tmp_path):
    arguments = f"-m {QUICK} algo=fedprox,scaffold seed=0,1,2 rounds=4 checkpoint.every=2 hydra.launcher.at_once=4"
    in_workers = [*arguments.split(), "hydra.launcher.processes=2", "hydra.sweep.dir=killed"]
    with forked(main_stalling_in_round_4, in_workers, cwd=tmp_path) as process:
        wait_until((tmp_path / "stalled").exists, process)
        workers = psutil.Process(process.pid).children()
        process.kill()
        assert len(workers) == 2 and wait([process.sentinel], 60)  # this pipe ends once the workers are gone too
        psutil.wait_procs(workers, timeout=0.5)
    assert set(load_results("killed")["status"]) == {"interrupted"}
    assert not Path("killed/summary.csv").exists()
    assert cli(arguments, "hydra.sweep.dir=killed")[0] == cli(arguments, "hydra.sweep.dir=whole")[0] == 0
    assert any("Resuming after round 2" in log.read_text() for log in Path("killed").glob("*/run.log"))
    pd.testing.assert_frame_equal(pd.read_csv("killed/summary.csv"), pd.read_csv("whole/summary.csv"))


@pytest.mark.parametrize("launcher", ["basic", "joblib hydra.launcher.n_jobs=2"])
def test_hydras_launchers_give_the_same_summary(cli, launcher):
    arguments = f"-m {QUICK} algo=fedavg,fedprox algo.mu=1 rounds=3"
    code, output, _ = cli(arguments, f"hydra/launcher={launcher} hydra.sweep.dir=theirs")
    get_reusable_executor().shutdown()  # or joblib's workers would outlive the test
    assert code == 0 and "Winner" in output
    cli(arguments, "hydra.sweep.dir=ours")
    pd.testing.assert_frame_equal(pd.read_csv("theirs/summary.csv"), pd.read_csv("ours/summary.csv"))


def test_optuna_maximises_the_validation_score(cli, tmp_path):
    search = "-m hydra/sweeper=optuna hydra.sweeper.n_trials=4 hydra.sweeper.n_jobs=1 optimizer.lr=interval(0.001,0.5)"
    assert cli(search, QUICK, "rounds=2 hydra.sweep.dir=s")[0] == 0
    summary = pd.read_csv(tmp_path / "s/summary.csv")
    best = float(re.search(r"best_value: (.*)", (tmp_path / "s/optimization_results.yaml").read_text())[1])
    assert len(summary) == 4 and summary["val_mean"].nunique() > 1
    assert best == pytest.approx(summary["val_mean"].max(), abs=1e-5)


def test_jobs_at_the_same_time_take_different_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with launched._free_gpu(job(""), tmp_path) as first, launched._free_gpu(job(""), tmp_path) as second:
        assert (first, second) == (0, 1)
    with launched._free_gpu(job(""), tmp_path) as again, launched._free_gpu(job("device=cpu"), tmp_path) as none:
        assert (again, none) == (0, None)


def test_resumed_jobs_keep_their_own_frozen_tensors(cli):
    for seed in (1, 2):
        run(f"seed={seed}", "rounds=0", folder=f"start{seed}", quiet=True)
    arguments = (
        f"-m {EXACT} init_from=start1,start2 params.freeze=[hidden1] rounds=4 checkpoint.every=2 hydra.sweep.dir=s"
    )
    cli(arguments)
    unbroken = {folder: metrics_of(folder) for folder in Path("s").glob("init_from*")}
    for folder in unbroken:
        (folder / checkpoints.LATEST).unlink()
        (folder / "result.json").unlink()
    assert cli(arguments)[0] == 0 and len(unbroken) == 2
    assert [metrics_of(folder)[-1] for folder in unbroken] == [pytest.approx(each[-1]) for each in unbroken.values()]


def test_a_finished_sweep_takes_more_rounds_unless_its_schedule_was_fitted_to_them(cli, tmp_path):
    for folder, rounds in (("raised", 2), ("raised", 3), ("whole", 3)):
        assert cli(f"-m {QUICK} seed=0,1 rounds={rounds} hydra.sweep.dir={folder}")[0] == 0
    assert metrics_of(tmp_path / "raised/seed-1") == metrics_of(tmp_path / "whole/seed-1")
    assert cli(f"-m {QUICK} seed=0,1 rounds=2 hydra.sweep.dir=whole")[0] == 0
    assert load_results("whole")["rounds_done"].tolist() == [3, 3, 2, 2]
    for rounds in (4, 5):
        assert (
            cli(QUICK, f"-m scheduler=warmup_cosine scheduler.warmup=2 rounds={rounds} hydra.sweep.dir=fitted")[0] == 0
        )
    assert load_results("fitted")["rounds_done"].tolist() == [4, 5]


@pytest.mark.parametrize("more", ["", "partition.seed=${seed}", "hydra.sweep.subdir=n${hydra.job.num}"])
def test_a_further_seed_gives_the_job_that_composing_gives(more, monkeypatch):
    overrides = parse(f"seed=0,1,2,3 algo=fedavg,fedprox algo.mu=1,2 hydra.sweep.dir=s {more}".split(), sweeping=True)
    copied = sweep_jobs(COMPOSER, overrides)
    monkeypatch.setattr(grid, "_is_plain_seed", lambda override: False)
    composed = sweep_jobs(COMPOSER, overrides)
    assert len(copied) == 12 and [*copied] == [*composed]
    assert [vars(each) for each in copied.values()] == [
        {name: value for name, value in vars(theirs).items() if name in vars(ours)}
        for ours, theirs in zip(copied.values(), composed.values(), strict=True)
    ]

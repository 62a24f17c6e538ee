"""Sweeps under submitit. Its local executor signals and requeues jobs as it does on Slurm."""

import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import submitit
from submitit.core.utils import UncompletedJobError

from fl_experiments import load_results
from fl_experiments.app.config import hydra_keys
from fl_experiments.app.run import build_data
from fl_experiments.app.sweep import sweeping
from fl_experiments.app.sweep.launched import run_launched
from fl_experiments.errors import InputError
from fl_experiments.records import checkpoints
from fl_experiments.rounds.federated import Federated
from tests.helpers import EXACT, ROOT, job, result_of

SLURM = "-m hydra/launcher=submitit_slurm hydra.sweep.dir=s"
CLUSTER = """
import os, signal
def events():
    def after(round):
        plan = {(0, 2): signal.SIGKILL, (1, 1): signal.SIGTERM, (1, 3): signal.SIGUSR2}
        if (number := plan.get((round.settings["seed"], round.number))) and "SUBMITIT_EXECUTOR" in os.environ:
            os.kill(os.getpid(), number)
    return after
"""


def test_a_preempted_job_is_requeued_and_a_killed_one_does_not_cost_the_summary(cli, monkeypatch):
    Path("own/tracker").mkdir(parents=True)
    Path("own/cluster_events.py").write_text(CLUSTER)
    Path("own/tracker/events.yaml").write_text("_target_: cluster_events.events")
    monkeypatch.setattr(submitit.Job, "_results_timeout_s", 0)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    grid = f"-m {EXACT} model=linear local.steps=1 seed=0,1 rounds=5 --config-dir own tracker=events"
    code, output, _ = cli(grid, "hydra/launcher=submitit_local hydra.sweep.dir=theirs")
    assert code == 1 and "died" in output and "1 of the 2 jobs did not finish" in output
    assert pd.read_csv("theirs/summary.csv")["finished"].tolist() == [1]
    assert load_results("theirs")["status"].tolist() == ["interrupted", "finished"]
    log = Path("theirs/seed-1/run.log").read_text()
    assert "Resuming after round 1" in log and "Resuming after round 3" in log
    assert "Requeued job" in "".join(file.read_text() for file in Path("theirs/.submitit").glob("*/*.out"))
    assert cli(grid, "hydra.sweep.dir=theirs")[0] == cli(grid, "hydra.sweep.dir=ours")[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("theirs/summary.csv"), pd.read_csv("ours/summary.csv"))


@pytest.mark.parametrize(("round_ends", "saved"), [(True, 3), (False, 2)])
def test_a_job_that_is_not_requeued_stays_interrupted_at_a_checkpoint(tmp_path, monkeypatch, round_ends, saved):
    def warned(trainer, round):
        if round == 3:
            signal.raise_signal(signal.SIGUSR2)
            while not round_ends:
                signal.pause()
        return advance(trainer, round)

    def too_often(*_):
        asked.append(checkpoints.read_latest(tmp_path)["round"])
        raise UncompletedJobError("Job not requeued")

    advance = Federated.advance
    asked = []
    before = signal.signal(signal.SIGUSR2, too_often)
    monkeypatch.setattr(Federated, "advance", warned)
    monkeypatch.setattr(hydra_keys, "submitit_notice", lambda: 2)
    try:
        assert np.isnan(run_launched(job("model=linear checkpoint.every=2"), tmp_path))
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert asked == [saved] and result_of(tmp_path)["status"] == "interrupted"


@pytest.fixture
def submitted(monkeypatch):
    """What would go to Slurm: the launcher's keys, and the function that runs a job on its node."""
    calls = []
    monkeypatch.setattr(sweeping, "launch", lambda jobs, root, *more: calls.append((root.hydra.launcher, more[-1])))
    return calls


def test_a_login_node_needs_neither_the_gpu_nor_the_data(cli, submitted):
    grid = f"{SLURM} device=cuda data=arrays data.path=/on/the/nodes.npz seed=0,1"
    cli(grid)
    cli(grid, "hydra.launcher.max_num_timeout=0")
    assert [launcher.max_num_timeout for launcher, _ in submitted] == [10, 0]
    code, _, error = cli(grid, "hydra.launcher.timeout_min=2")
    assert code == 2 and "signal_delay_s" in error


def test_the_nodes_check_the_data_of_a_repeated_sweep(cli, submitted, monkeypatch):
    x = np.random.default_rng(0).normal(size=(200, 3))
    np.savez("rows.npz", x=x, y=x.argmax(1))
    grid = "data=arrays data.path=rows.npz partition=iid rounds=1"
    assert cli("-m hydra.sweep.dir=s seed=0,1", grid)[0] == 0
    np.savez("rows.npz", x=-x, y=x.argmax(1))
    with monkeypatch.context() as patch:
        patch.setattr(build_data, "make", None)
        cli(SLURM, grid, "seed=0,1,2,3")
    for number in (0, 1):
        with pytest.raises(InputError, match=r"rows\.npz has changed"):
            submitted[0][1](number)
    code, _, error = cli(SLURM, grid, "seed=0,1")
    assert code == 2 and "has changed" in error and not Path("s/seed-2").exists()


def test_a_requeued_trial_of_a_search_resumes_and_a_finished_job_is_left_alone(cli, monkeypatch):
    def stopped(trainer, round):
        if round == 2:
            signal.raise_signal(signal.SIGTERM)
        return advance(trainer, round)

    search = "-m hydra/sweeper=optuna hydra.sweeper.n_trials=1 hydra.sweeper.sampler.seed=0 hydra.sweep.dir=s"
    search += " model=linear rounds=3 optimizer.lr=interval(0.01,0.1)"
    advance = Federated.advance
    with monkeypatch.context() as patch:
        patch.setattr(Federated, "advance", stopped)
        assert cli(search)[0] == 130
    assert cli(search)[0] == 0
    (log,) = Path("s").glob("*/run.log")
    text = log.read_text()
    assert "Resuming after round 2" in text
    monkeypatch.setattr(hydra_keys, "submitit_notice", lambda: 2)
    rate = result_of(log.parent)["settings"]["optimizer.lr"]
    assert run_launched(job(f"model=linear rounds=3 optimizer.lr={rate}"), log.parent) > 0 and log.read_text() == text

"""One contender on one workload, in a process of its own, so that its peak memory is its own.

For each line `THREADS ROUNDS` on standard input it trains from the start, and prints what it measured.
"""

import contextlib
import copy
import gc
import io
import json
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from plain import PlainLanguageLoop, PlainLoop, accuracy_of

Trial = tuple[float, float, int]
"""Seconds, the final accuracy, and threads."""


def product(workload: dict[str, Any], threads: int, rounds: int) -> Trial:
    """The real command, with its default logging, checkpoints and threads.

    Unless the workload says otherwise, start-up and evaluation are taken off. A sweep's jobs overlap, so there that is
    done by the clock: the time of the same sweep with one round stands for them.
    """
    seconds, accuracy, threads = _command(workload, rounds)
    if "-m" in workload["words"] and rounds > 1:
        seconds = (seconds - _command(workload, 1)[0]) * rounds / (rounds - 1)
    return seconds, accuracy, threads


def _command(workload: dict[str, Any], rounds: int) -> Trial:
    from fl_experiments import load_results
    from fl_experiments.app.cli import main

    is_sweep = "-m" in workload["words"]
    with tempfile.TemporaryDirectory() as folder:
        words = [*workload["words"], f"rounds={rounds}", f"hydra.{'sweep' if is_sweep else 'run'}.dir={folder}"]
        began = time.perf_counter()
        if workload["whole_command"]:
            subprocess.run([sys.executable, "-m", "fl_experiments", *words], check=True, capture_output=True)
        elif main(words):
            raise SystemExit("The run failed.")
        seconds, results = time.perf_counter() - began, load_results(folder)
        threads = json.loads(next(Path(folder).rglob("result.json")).read_text()).get("threads", 0)
    if not is_sweep and not workload["whole_command"]:
        seconds = (results["seconds/total"] - results["seconds/evaluate"] * (not workload["scored"])).sum()
    return seconds, results["test/accuracy"].mean(), threads


def plain(workload: dict[str, Any], threads: int, rounds: int) -> Trial:
    torch.set_num_threads(threads)
    seconds, accuracies = 0.0, []
    for job in workload["jobs"]:
        kind = PlainLanguageLoop if job["language"] else PlainLoop
        settings = (job[name] for name in ("clients", "rate", "momentum", "epochs", "batch", "mu"))
        loop = kind(copy.deepcopy(job["model"]), *settings)
        began = time.perf_counter()
        for cohort in job["cohorts"][:rounds]:
            loop.round(cohort)
            accuracy = loop.accuracy(*job["test"]) if workload["scored"] else None
        float(next(iter(loop.state.values())).sum())  # waits for an accelerator
        seconds += time.perf_counter() - began
        is_whole_trial = rounds == len(job["cohorts"])
        accuracies.append(accuracy or (loop.accuracy(*job["test"]) if is_whole_trial else 0))
    return seconds, np.mean(accuracies), threads


def pfl(workload: dict[str, Any], threads: int, rounds: int) -> Trial:
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.aggregate.weighting import WeightByDatapoints
    from pfl.algorithm import FederatedAveraging, FedProx, FedProxParams, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import FederatedDataset
    from pfl.data.dataset import Dataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics, Weighted
    from pfl.model.pytorch import PyTorchModel

    torch.set_num_threads(threads)
    rounds = max(rounds, 2)
    (job,), ends = workload["jobs"], []

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
            if workload["scored"]:
                accuracy_of(net, *job["test"])
            ends.append(time.perf_counter())
            return False, Metrics()

    net = copy.deepcopy(job["model"])
    net.loss = lambda x, y, **_: F.cross_entropy(net(x), y)
    net.metrics = lambda x, y, **_: {"rows": Weighted(len(y), 1)}
    order = iter(np.concatenate(job["cohorts"]).tolist() * 2)
    clients = FederatedDataset(lambda client: Dataset(job["clients"][client], user_id=str(client)), lambda: next(order))
    common = {"central_num_iterations": rounds, "evaluation_frequency": 10**9, "val_cohort_size": 0}
    common["train_cohort_size"] = len(job["cohorts"][0])
    (FedProx() if job["mu"] else FederatedAveraging()).run(
        algorithm_params=FedProxParams(**common, mu=job["mu"]) if job["mu"] else NNAlgorithmParams(**common),
        backend=SimulatedBackend(clients, None, postprocessors=[WeightByDatapoints()]),
        model=PyTorchModel(
            net, partial(torch.optim.SGD, momentum=job["momentum"]), torch.optim.SGD(net.parameters(), 1.0)
        ),
        model_train_params=NNTrainHyperParams(
            local_learning_rate=job["rate"], local_num_epochs=job["epochs"], local_batch_size=job["batch"]
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=None),
        callbacks=[Clock()],
        send_metrics_to_platform=False,
    )
    seconds = (ends[-1] - ends[0]) * rounds / (rounds - 1)  # pfl evaluates in its first round, so that is not timed
    return seconds, accuracy_of(net, *job["test"]) if rounds == len(job["cohorts"]) else 0, threads


def peak_megabytes() -> float:
    """On Linux, `ru_maxrss` would include the parent's size at the fork."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main(name: str, source: str) -> None:
    # The file is the benchmark's own, and holds modules.
    workload = json.loads(source) if name == "product" else torch.load(source, weights_only=False)
    for line in sys.stdin:
        gc.collect()  # the last trial's data would count toward the peak
        with contextlib.redirect_stdout(io.StringIO()):
            seconds, accuracy, threads = globals()[name](workload, *map(int, line.split()))
        print(json.dumps([float(seconds), float(accuracy), threads, peak_megabytes()]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

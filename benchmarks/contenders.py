"""One contender on one workload, in a process of its own, so that its peak memory is its own.

For each line `THREADS ROUNDS` on standard input it trains from the start, and prints what it measured.
"""

import contextlib
import copy
import io
import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from plain import PlainLanguageLoop, PlainLoop

Trial = tuple[float, float]


def product(workload: dict[str, Any], threads: int, rounds: int) -> Trial:
    """The real command, with its default logging, checkpoints and threads. Start-up and evaluation are taken off."""
    from fl_experiments import load_results
    from fl_experiments.app.cli import main

    with tempfile.TemporaryDirectory() as folder:
        place = f"hydra.{'sweep' if '-m' in workload['overrides'] else 'run'}.dir={folder}"
        if main([*workload["overrides"], f"rounds={rounds}", place]):
            raise SystemExit("The run failed.")
        results = load_results(folder)
    return (results["seconds/total"] - results["seconds/evaluate"]).sum(), results["test/accuracy"].mean()


def plain(workload: dict[str, Any], threads: int, rounds: int) -> Trial:
    torch.set_num_threads(threads)
    seconds, accuracies = 0.0, []
    for job in workload["jobs"]:
        kind = PlainLanguageLoop if job["language"] else PlainLoop
        loop = kind(copy.deepcopy(job["model"]), job["clients"], job["rate"], job["epochs"], job["batch"], job["mu"])
        began = time.perf_counter()
        for cohort in job["cohorts"][:rounds]:
            loop.round(cohort)
        seconds += time.perf_counter() - began
        accuracies.append(loop.accuracy(*job["test"]))
    return seconds, np.mean(accuracies)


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
    (job,), ends = workload["jobs"], []

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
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
        model=PyTorchModel(net, torch.optim.SGD, torch.optim.SGD(net.parameters(), 1.0)),
        model_train_params=NNTrainHyperParams(
            local_learning_rate=job["rate"], local_num_epochs=job["epochs"], local_batch_size=job["batch"]
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=None),
        callbacks=[Clock()],
        send_metrics_to_platform=False,
    )
    x, y = job["test"]
    with torch.no_grad():  # pfl evaluates in its first round, so that one is not timed
        return (ends[-1] - ends[0]) * rounds / (rounds - 1), float((net.eval()(x).argmax(1) == y).float().mean())


def peak_megabytes() -> float:
    """On Linux, `ru_maxrss` would include the parent's size at the fork."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main(name: str, source: str) -> None:
    # The file is the benchmark's own, and holds modules.
    workload = {"overrides": json.loads(source)} if name == "product" else torch.load(source, weights_only=False)
    for line in sys.stdin:
        with contextlib.redirect_stdout(io.StringIO()):
            seconds, accuracy = globals()[name](workload, *map(int, line.split()))
        print(json.dumps([float(seconds), float(accuracy), torch.get_num_threads(), peak_megabytes()]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Divides a sweep's jobs among processes. A pack is the jobs that one process runs side by side."""

import json
import logging
import multiprocessing
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import psutil
import torch
from torch import nn

from fl_experiments.app.config.job import Job
from fl_experiments.app.config.targets import make
from fl_experiments.app.run.caller import Caller
from fl_experiments.app.run.execution import Execution
from fl_experiments.app.terminal import collect_log
from fl_experiments.engines import machine
from fl_experiments.engines.packing import Packed
from fl_experiments.engines.workload import measure_workload
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

LARGE_STEP = 10_000_000
"""Multiply-adds in a client's forward pass from which threads speed a job up. Smaller steps are bound by Python."""
ROUNDS_FOR_A_NEW_PYTHON = 5_000
"""From this many rounds of all jobs together, workers pay even if each is a new interpreter that must import torch."""
MODEL_COPIES = 16
"""A job's memory, in copies of its model: weights, gradients, optimizer state, uploads and checkpoints."""
_WORKLOAD_KEYS = ("model", "data", "partition", "local", "rounds", "clients_per_round")


@dataclass(frozen=True)
class Resources:
    """What a job needs of the machine. The defaults are for one that could not be built, and will fail at once."""

    merges: bool = False
    """Whether its training can merge with that of other jobs."""
    cores: int = 1
    """The cores that it keeps busy by itself."""
    memory: int = 0
    """The bytes that it needs beside its data."""
    on_cpu: bool = True
    validates: bool = True
    """Whether it has a validation score."""


@dataclass(frozen=True)
class Division:
    """How a sweep's jobs are run: in so many processes, which take the `packs` of job names in turn."""

    processes: int
    packs: Sequence[Sequence[str]]
    fork: bool
    """Whether the processes are copies of this one. Otherwise each is a new interpreter."""


def try_building(jobs: Mapping[str, Job], caller: Caller, run_elsewhere: bool = False) -> dict[str, Resources]:
    """Refuse the sweep if any job would be refused, and give what each job needs. One seed stands for the others.

    Jobs that `run_elsewhere` are tried on the CPU, since a process holds memory on a GPU that it has once used.
    """
    kinds = {name: json.dumps(job.config | {"seed": 0}) for name, job in jobs.items()}
    resources: dict[str, Resources] = {}
    for name, kind in kinds.items():
        if kind in resources:
            continue
        try:
            with collect_log(logging.ERROR):
                job = jobs[name]
                on_cpu = make(job.config["device"], "device").device.type == "cpu"
                tried = _for_the_cpu(job) if run_elsewhere and not on_cpu else job
                resources[kind] = replace(_measure(Execution(tried, caller.given)), on_cpu=on_cpu)
        except InputError as error:
            raise InputError(f"Job {name}: {error}") from error
        except Exception:  # not the config's fault: the job will fail by itself, with the traceback in its log
            log.debug("Job %s cannot be built", name, exc_info=True)
            resources[kind] = Resources()
    return {name: resources[kind] for name, kind in kinds.items()}


def _for_the_cpu(job: Job) -> Job:
    config = job.config
    device = {key: config["device"].get(key) for key in ("threads", "dtype")}
    device["_target_"] = "fl_experiments/device/cpu"
    engine = dict(config["engine"])
    if "kernels" in engine:
        engine["kernels"] = False
    return replace(job, config=config | {"device": device, "engine": engine})


def _measure(execution: Execution) -> Resources:
    context = execution.setup.context
    federation = execution.setup.federation
    batch = np.resize(federation.train.rows, context.work.batch_size or federation.train.sizes.max())
    workload = measure_workload(context, federation.rows, batch)
    uses_threads = workload.products >= LARGE_STEP or execution.job.config["device"].get("threads")
    return Resources(
        merges=isinstance(execution.setup.engine, Packed),
        cores=execution.fixed["threads"] if uses_threads else 1,
        memory=workload.footprint + MODEL_COPIES * sum(each.nbytes for each in context.module.parameters()),
        validates=execution.loop.metric is not None,
    )


def divide(
    jobs: Mapping[str, Job], resources: Mapping[str, Resources], at_once: int, wanted: int | None, caller: Caller
) -> Division:
    """Choose the number of processes, unless it is `wanted`, and make the packs. Memory holds `at_once` jobs in all."""
    tracked = any(job.choices.get("tracker", "none") != "none" for job in jobs.values())
    fork = can_fork() and not tracked  # a tracker's connections must not be shared
    if wanted is None:
        rounds = sum(job.until or job.config["rounds"] for job in jobs.values())
        pays = fork or (rounds >= ROUNDS_FOR_A_NEW_PYTHON and not caller.from_python)
        # Callbacks, trackers and hooks may keep what they see, and compare jobs with each other.
        watched = tracked or caller.callbacks or _has_hooks(caller.given.model)
        wanted = 1
        if jobs and pays and not watched:
            wanted = _workers_that_fit([resources[name] for name in jobs])
    elif wanted > 1 and caller.callbacks:
        raise InputError("callbacks= are called in this process. Remove them, or hydra.launcher.processes.")
    elif wanted > 1 and not fork and (caller.given.model is not None or caller.given.data is not None):
        raise InputError(
            "model= and data= reach other processes only on Linux, without a GPU or a tracker, and not from a "
            "multiprocessing pool. Remove hydra.launcher.processes, or name your parts by a _target_ in config_dir=."
        )
    processes = min(wanted, at_once, len(jobs))
    if processes <= 1:
        return Division(1, [[*jobs]], fork)

    merging = [name for name in jobs if resources[name].merges]
    wave = at_once // processes * processes
    packs = []
    for first in range(0, len(merging), wave):
        packs += _balanced_packs({name: jobs[name] for name in merging[first : first + wave]}, processes)
    packs += [[name] for name in jobs if not resources[name].merges]
    return Division(processes, packs, fork)


def can_fork() -> bool:
    """Whether workers may be forked, which takes milliseconds. GPU drivers and macOS's libraries do not survive it."""
    if multiprocessing.current_process().daemon:  # multiprocessing allows a pool's worker no children
        return False
    return sys.platform == "linux" and not torch.accelerator.is_available()


def _has_hooks(model: nn.Module | None) -> bool:
    layers = () if model is None else model.modules()
    return any(hooks for layer in layers for name, hooks in vars(layer).items() if name.endswith("_hooks"))


def _workers_that_fit(resources: Sequence[Resources]) -> int:
    """How many workers the cores and memory allow. Each may grow as large as this process, with its own data."""
    if not all(each.on_cpu for each in resources):
        return 1
    memory = psutil.Process().memory_info().rss + max(each.memory for each in resources)
    cores = max(each.cores for each in resources)
    return min(machine.ALL_THREADS // cores, psutil.virtual_memory().available // memory)


def _balanced_packs(jobs: Mapping[str, Job], count: int) -> list[list[str]]:
    """Up to `count` packs that take about equally long, since each gets its part of every size of job.

    Jobs of one seed stay together. They share a split and their cohorts, so their steps merge best.
    """
    by_workload: dict[str, list[str]] = {}
    for name in sorted(jobs, key=lambda name: jobs[name].config["seed"]):
        workload = json.dumps([jobs[name].config[key] for key in _WORKLOAD_KEYS])
        by_workload.setdefault(workload, []).append(name)
    packs: list[list[str]] = [[] for _ in range(count)]
    for names in by_workload.values():
        for pack, part in zip(sorted(packs, key=len), np.array_split(names, count), strict=True):
            pack += part.tolist()
    return [pack for pack in packs if pack]

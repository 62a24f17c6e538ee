"""From a config to the engine, with the choices that a resumed run must repeat."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.app.config.job import Config
from fl_experiments.app.config.targets import is_option, make
from fl_experiments.app.run.build_numerics import numerics_of, settle_determinism
from fl_experiments.app.run.limits import clients_for_other_fits, clients_to_plan_at_once
from fl_experiments.app.run.try_out import try_out
from fl_experiments.app.terminal import collect_log
from fl_experiments.core.layout import MAIN
from fl_experiments.core.ranks import from_first, is_connected
from fl_experiments.core.requests import Engine
from fl_experiments.data.dataset import fingerprint
from fl_experiments.data.federation import Federation
from fl_experiments.data.rows import Rows
from fl_experiments.engines import distributed
from fl_experiments.engines.choice import STACKING_IS_FASTER, TWO_FIT, on_cores, request_size, workers_for
from fl_experiments.engines.cores import AcrossCores
from fl_experiments.engines.guard import checked_on_host
from fl_experiments.engines.loop.copies import CopyingLoop
from fl_experiments.engines.machine import Machine, keep_freed_memory, with_threads
from fl_experiments.engines.packing import Packed
from fl_experiments.engines.stacked.engine import StackedEngine
from fl_experiments.engines.workload import Workload, measure_workload
from fl_experiments.errors import InputError
from fl_experiments.models.state import own_attributes, reachable
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)


def build_engine(
    config: Config,
    context: TrainingContext,
    federation: Federation,
    machine: Machine,
    pooled: bool,
    fixed: Mapping[str, Any],
    name: str = MAIN,
) -> tuple[Engine, dict[str, Any]]:
    """The engine, and the choices that a resumed run passes back as `fixed`. This also sets torch's threads.

    `pooled` says that all rows train together, with no clients. `name` is that of the architecture.
    """
    largest = len(federation.train.rows) if pooled else federation.train.sizes.max()
    # The rows are one client's, so that not even a trial shows a task the rows of two as a batch.
    one_client = federation.train[int(federation.train.sizes.argmax())]
    sample = np.resize(one_client, min(context.work.batch_size or largest, largest))
    most_clients = min(
        clients_to_plan_at_once(context.work, int(largest), "local"),
        clients_for_other_fits(config, context.work, federation),
    )
    with checked_on_host(context.device):
        try_out(config, context, federation.rows, sample, is_resumed=bool(fixed))
    settle_determinism(context, machine, federation.rows, sample)

    cohort = 1 if pooled else cohort_size(config, federation)
    workload = _workload(config, context, federation, sample, cohort)
    if name == MAIN:
        workload = replace(workload, began_with=fixed.get("engine"))
    verdicts = fixed.get("verdicts", {})
    has_verdicts = context.device.type != "cpu" or config["engine"].get("compile")
    if has_verdicts:
        workload = replace(workload, verdicts=_verdicts_of(name, verdicts, config, fixed))

    node = _engine_node(config, pooled, fixed)
    block = node["block"]
    if "block" in fixed and block and min(block, most_clients) != fixed["block"]:
        log.warning("The block was %d, so results agree with the unbroken run's only to rounding.", fixed["block"])
    engine: Engine = make(node, "engine", context=context, workload=workload)
    has_kernels = isinstance(engine, StackedEngine) and engine.has_kernels

    parallel_clients = cohort if isinstance(engine, StackedEngine | CopyingLoop) else 1
    request_clients = min(cohort, block or cohort, most_clients)
    workers = partial(workers_for, engine, context, workload, cohort=request_clients)
    threads = from_first(
        machine.threads or fixed.get("threads") or machine.threads_for(workload.products * parallel_clients, workers)
    )
    engine = on_cores(engine, context, workload, threads, request_clients)
    default_block = request_size(context, engine) if isinstance(engine, AcrossCores) else engine.block
    engine.block = min(block or default_block, most_clients)

    # The horizon is the number of rounds that schedules are fitted to. A run of 0 rounds gets one when it is extended.
    horizon = fixed.get("horizon") or config["rounds"]
    chosen: dict[str, Any] = {"threads": threads, "block": engine.block, "horizon": horizon, "engine": engine.name}
    if has_kernels:
        chosen["kernels"] = True
    chosen = from_first(chosen) | numerics_of(context, fixed)
    if has_verdicts:
        chosen["verdicts"] = verdicts

    keep_freed_memory(context.layout.weights.size * context.dtype.itemsize, min(engine.block, cohort))
    if is_connected():
        engine.block = chosen["block"]
        engine = distributed.AcrossRanks(engine, context)
    elif engine.name == "stacked":
        signature = name, _signature(config, context, chosen, federation.rows)
        engine = Packed(engine, signature, not context.task.spec.sequential)
    return engine, chosen


def _workload(
    config: Config, context: TrainingContext, federation: Federation, sample: np.ndarray, cohort: int
) -> Workload:
    """The cost of a step on the `sample`, and how much work the whole run has."""
    sizes = federation.train.sizes[federation.trainable]
    mean_client_rows = float(context.work.rows_for(sizes.mean()))
    largest_in_cohort = np.quantile(sizes, cohort / (cohort + 1))  # what a random cohort's largest client has
    largest_client_rows = float(context.work.rows_for(largest_in_cohort))
    return replace(
        measure_workload(context, federation.rows, sample),
        is_private=is_option(config["privacy"], "privacy/example"),
        client_rows=mean_client_rows,
        run_rows=config["rounds"] * mean_client_rows * cohort,
        run_steps=config["rounds"] * largest_client_rows / len(sample),
        cohort=cohort,
    )


def _engine_node(config: Config, pooled: bool, fixed: Mapping[str, Any]) -> Config:
    """The config's `engine` section, with the block and the kernels that a resumed run began with."""
    node = dict(config["engine"])
    if pooled:
        if is_option(node, "engine/stacked"):
            raise InputError("engine=stacked trains many clients at once, and algo=centralized has none. Remove it.")
        node["_target_"] = "fl_experiments/engine/loop"
    node["block"] = node["block"] or fixed.get("block")
    if fixed:
        node["kernels"] = bool(fixed.get("kernels"))
    return node


def _verdicts_of(
    name: str, verdicts: dict[str, dict[str, bool]], config: Config, fixed: Mapping[str, Any]
) -> dict[str, bool]:
    """One architecture's entry among the run's `verdicts`. Its engine adds to it, and each checkpoint holds it."""
    entry = verdicts.setdefault(name, {})
    if "code" in config["allow_changed"]:  # a loss may have been edited
        entry = {key: verdict for key, verdict in entry.items() if key in (STACKING_IS_FASTER, TWO_FIT)}
        verdicts[name] = entry
    # A run that began without a timing goes on as it began. Plain steps say nothing about the speed of DP-SGD's.
    if (fixed and "verdicts" not in fixed) or is_option(config["privacy"], "privacy/example"):
        entry[STACKING_IS_FASTER] = True
    return entry


def cohort_size(config: Config, federation: Federation) -> int:
    """The number of clients in a round."""
    return int(min(config["clients_per_round"] or np.inf, len(federation.trainable)))


def build_further_engine(
    config: Config,
    federation: Federation,
    machine: Machine,
    chosen: Mapping[str, Any],
    name: str,
    context: TrainingContext,
) -> Engine:
    """The engine of another architecture than the config's `model`, whose threads and kernels it shares."""
    model = (config["client_models"] or {}).get(name, config["model"])
    fixed = {key: value for key, value in chosen.items() if key != "block"}
    with with_threads(torch.get_num_threads()), collect_log(logging.ERROR):
        engine = build_engine(config | {"model": model}, context, federation, machine, False, fixed, name)[0]
    log.info("Engine of %s: %s", name, engine.name)
    return engine


def _signature(config: Config, context: TrainingContext, chosen: Mapping[str, int], rows: Rows) -> str:
    """A hash that is equal for jobs that one engine can train together. Weights, data, rates and decay may differ."""
    optimizer = {key: value for key, value in config["optimizer"].items() if key not in ("lr", "weight_decay")}
    same = [config[key] for key in ("model", "loss", "task", "params", "local", "device")]
    # peft trains a copy of a new head, and keeps the original, which the seed has drawn, without using it.
    frozen = context.layout.frozen
    constants: list[Any] = [tensor for name, tensor in frozen.items() if ".original_module." not in name]
    for layer in context.module.modules():  # whatever else the seed may have decided
        constants += own_attributes(layer)
    if not context.task.is_built_in:  # one job's task serves them all
        constants += [value for name, value in vars(context.task).items() if name != "spec"]
        constants += [item for _, item in reachable(context.task.as_module()) if isinstance(item, Tensor | np.ndarray)]
    choices = [chosen.get(name) for name in ("block", "threads", "kernels")] + [config["engine"].get("compile")]
    flags = context.gradient_statistics, context.layer_norms, choices, config["data"].get("_target_")
    # Whether padding was tried depends on whether the rows differ in length.
    lengths = rows.lengths is None or np.ptp(rows.lengths) > 0 or rows.lengths[0]
    return fingerprint(
        json.dumps([optimizer, same, flags]),
        repr((replace(context.task.spec, encoding={}), context.task.crop)),
        repr(lengths),
        *constants,
    )

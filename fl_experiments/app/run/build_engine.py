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
from fl_experiments.app.terminal import logged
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
from fl_experiments.engines.workload import measure_workload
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
        try_out(config, context, federation.rows, sample)
    settle_determinism(context, machine, federation.rows, sample)
    cohort = 1 if pooled else cohort_size(config, federation)
    sizes = federation.train.sizes[federation.trainable]
    usual, longest = (
        config["rounds"] * float(context.work.rows_for(held))
        for held in (sizes.mean(), np.quantile(sizes, cohort / (cohort + 1)))
    )
    workload = replace(
        measure_workload(context, federation.rows, sample),
        is_private=is_option(config["privacy"], "privacy/example"),
        client_rows=float(context.work.rows_for(sizes.mean())),
        run_rows=usual * cohort,
        run_steps=longest / len(sample),
        cohort=cohort,
        began_with=fixed.get("engine") if name == MAIN else None,
    )
    verdicts = fixed.get("verdicts", {})
    if has_verdicts := context.device.type != "cpu" or config["engine"].get("compile"):
        workload = replace(workload, verdicts=_verdicts_of(name, verdicts, config, fixed))
    if pooled and is_option(config["engine"], "engine/stacked"):
        raise InputError("engine=stacked trains many clients at once, and algo=centralized has none. Remove it.")
    node = config["engine"] | ({"_target_": "fl_experiments/engine/loop"} if pooled else {})
    block = node["block"] or fixed.get("block")
    if "block" in fixed and block and min(block, most_clients) != fixed["block"]:
        log.warning("The block was %d, so results agree with the unbroken run's only to rounding.", fixed["block"])
    node |= {"block": block} | ({"kernels": bool(fixed.get("kernels"))} if fixed else {})
    engine: Engine = make(node, "engine", context=context, workload=workload)
    has_kernels = isinstance(engine, StackedEngine) and engine.has_kernels
    side_by_side = cohort if isinstance(engine, StackedEngine | CopyingLoop) else 1
    in_a_request = min(cohort, block or cohort, most_clients)
    workers = partial(workers_for, engine, context, workload, cohort=in_a_request)
    threads = machine.threads or fixed.get("threads") or machine.threads_for(workload.products * side_by_side, workers)
    engine = on_cores(engine, context, workload, threads := from_first(threads), in_a_request)
    own_block = request_size(context, engine) if isinstance(engine, AcrossCores) else engine.block
    engine.block = min(block or own_block, most_clients)
    # The horizon is the number of rounds that schedules are fitted to. A run of 0 rounds gets one when it is extended.
    chosen = {"threads": threads, "block": engine.block, "horizon": fixed.get("horizon") or config["rounds"]}
    chosen["engine"] = engine.name
    chosen = from_first(chosen | ({"kernels": True} if has_kernels else {}))
    chosen |= numerics_of(context, fixed) | ({"verdicts": verdicts} if has_verdicts else {})
    keep_freed_memory(context.layout.weights.size * context.dtype.itemsize, min(engine.block, cohort))
    if is_connected():
        engine.block = chosen["block"]
        engine = distributed.AcrossRanks(engine, context)
    elif engine.name == "stacked":
        engine = Packed(
            engine, (name, _signature(config, context, chosen, federation.rows)), not context.task.spec.sequential
        )
    return engine, chosen


def _verdicts_of(
    name: str, verdicts: dict[str, dict[str, bool]], config: Config, fixed: Mapping[str, Any]
) -> dict[str, bool]:
    """One architecture's entry among the run's `verdicts`. Its engine adds to it, and each checkpoint holds it."""
    own = verdicts.setdefault(name, {})
    if "code" in config["allow_changed"]:  # a loss may have been edited
        own = verdicts[name] = {key: each for key, each in own.items() if key in (STACKING_IS_FASTER, TWO_FIT)}
    # A run that began without a timing goes on as it began. Plain steps say nothing about the speed of DP-SGD's.
    if (fixed and "verdicts" not in fixed) or is_option(config["privacy"], "privacy/example"):
        own[STACKING_IS_FASTER] = True
    return own


def cohort_size(config: Config, federation: Federation) -> int:
    """The clients in a round."""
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
    with with_threads(torch.get_num_threads()), logged(logging.ERROR):
        engine = build_engine(config | {"model": model}, context, federation, machine, False, fixed, name)[0]
    log.info("Engine of %s: %s", name, engine.name)
    return engine


def _signature(config: Config, context: TrainingContext, chosen: Mapping[str, int], rows: Rows) -> str:
    """A hash that is equal for jobs that one engine can train together. Weights, data, rates and decay may differ."""
    optimizer = {key: each for key, each in config["optimizer"].items() if key not in ("lr", "weight_decay")}
    same = [config[key] for key in ("model", "loss", "task", "params", "local", "device")]
    # peft trains a copy of a new head, and keeps the original, which the seed has drawn, without using it.
    constants: list[Any] = [each for name, each in context.layout.frozen.items() if ".original_module." not in name]
    for layer in context.module.modules():  # whatever else the seed may have decided
        constants += own_attributes(layer)
    if not context.task.is_built_in:  # one job's task serves them all
        constants += [each for name, each in vars(context.task).items() if name != "spec"]
        constants += [each for _, each in reachable(context.task.as_module()) if isinstance(each, Tensor | np.ndarray)]
    choices = [chosen.get(name) for name in ("block", "threads", "kernels")] + [config["engine"].get("compile")]
    flags = context.gradient_statistics, context.layer_norms, choices, config["data"].get("_target_")
    return fingerprint(
        json.dumps([optimizer, same, flags]),
        repr((replace(context.task.spec, encoding={}), context.task.crop)),
        repr(rows.lengths is None or np.ptp(rows.lengths) > 0 or rows.lengths[0]),  # whether padding was tried
        *constants,
    )

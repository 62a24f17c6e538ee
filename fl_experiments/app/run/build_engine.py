"""From a config to the engine, with the choices that a resumed run must repeat."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.app.config.job import Config
from fl_experiments.app.config.targets import make
from fl_experiments.app.run.limits import clients_to_plan_at_once
from fl_experiments.core.ranks import from_all, ranks
from fl_experiments.core.requests import Engine
from fl_experiments.data.dataset import fingerprint
from fl_experiments.data.federation import Federation
from fl_experiments.engines import distributed
from fl_experiments.engines.choice import measure_workload
from fl_experiments.engines.feed import sample_batch
from fl_experiments.engines.machine import Machine, keep_freed_memory
from fl_experiments.engines.packing import Packed
from fl_experiments.errors import InputError, place_in_own_code
from fl_experiments.models.state import own_attributes
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)


def build_engine(
    config: Config,
    context: TrainingContext,
    federation: Federation,
    machine: Machine,
    pooled: bool,
    fixed: Mapping[str, int],
) -> tuple[Engine, dict[str, int]]:
    """Also sets torch's threads. `pooled` says that all rows train together, with no clients."""
    largest = len(federation.train.rows) if pooled else federation.train.sizes.max()
    sample = federation.train.rows[: min(context.work.batch_size or largest, largest)]
    most_clients = clients_to_plan_at_once(context.work, int(largest), "local")
    _try_out(context, federation)
    workload = measure_workload(context, federation.rows, sample)
    products = workload.products
    if pooled and config["engine"]["_target_"].endswith(".stacked"):
        raise InputError("engine=stacked trains many clients at once, and algo=centralized has none. Remove it.")
    node = config["engine"] | ({"_target_": "fl_experiments.engines.choice.loop"} if pooled else {})
    engine: Engine = make(node, "engine", context=context, workload=workload, block=fixed.get("block"))
    engine.block = min(engine.block, most_clients)
    if engine.name == "stacked":
        products *= min(engine.block, config["clients_per_round"], len(federation.trainable))
    chosen = {"threads": machine.threads_for(products), "block": engine.block, "horizon": config["rounds"]}
    chosen |= {name: value for name, value in fixed.items() if value}  # a run of 0 rounds had no horizon
    chosen = from_all(chosen)[0]
    torch.set_num_threads(machine.threads or chosen["threads"])
    keep_freed_memory(context.layout.weights.size * context.dtype.itemsize)
    if ranks() > 1:
        engine.block = chosen["block"]
        engine = distributed.AcrossRanks(engine, context)
    elif engine.name == "stacked":
        engine = Packed(engine, _signature(config, context, engine.block))
    return engine, chosen


@torch.no_grad()
def _try_out(context: TrainingContext, federation: Federation) -> None:
    """Refuse a model that does not fit the data."""
    spec, rows = context.task.spec, federation.rows
    longest = rows.lengths.argmax() if spec.vocabulary and rows.lengths is not None else federation.train.rows[-1]
    batch = sample_batch(context, rows, np.array([federation.train.rows[0], longest]))
    try:
        context.module.eval()
        output = context.task.forward(context.module, batch)
        if isinstance(output, Tensor) and (output.dim() < 2 or output.shape[-1] < spec.outputs):
            raise ValueError(f"its output has the shape {list(output.shape)}, but the data has {spec.outputs} outputs")
        context.task.training_loss(output, batch)
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        place = place_in_own_code(error)
        cause = str(error).strip().partition("\n")[0] + f" ({place})" * bool(place)
        fix = "lower data.max_length" if spec.vocabulary else f"make it take rows of the shape {list(spec.shape)}"
        raise InputError(f"The model does not fit the data: {cause}. Choose another model, or {fix}.") from error
    if isinstance(output, Tensor) and output.shape[-1] > spec.outputs and spec.target != "tokens":
        log.warning("The model has %d outputs, but the data only %d.", output.shape[-1], spec.outputs)


def _signature(config: Config, context: TrainingContext, block: int) -> str:
    """Equal for jobs whose requests one engine can serve: they may differ in weights, data, rates and decay."""
    optimizer = {key: each for key, each in config["optimizer"].items() if key not in ("lr", "weight_decay")}
    same = [config[key] for key in ("model", "loss", "task", "params", "local", "device")]
    constants: list[Any] = list(context.layout.frozen.values())
    for layer in context.module.modules():  # whatever else the seed may have decided
        constants += own_attributes(layer)
    flags = context.gradient_statistics, context.layer_norms, block, config["data"].get("_target_")
    return fingerprint(
        json.dumps([optimizer, same, flags]),
        repr((replace(context.task.spec, encoding={}), context.task.crop)),
        *constants,
    )

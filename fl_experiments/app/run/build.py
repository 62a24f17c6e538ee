"""From a config to a run loop that is ready to start. Whatever cannot work is refused here."""

import inspect
import logging
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fl_experiments.algorithms import FedAvg
from fl_experiments.app.config.job import Config
from fl_experiments.app.config.targets import is_option, locate, make
from fl_experiments.app.config.upgrade import upgrade
from fl_experiments.app.run.build_data import build_crop, build_federation, load_dataset, split_seed, traits_of
from fl_experiments.app.run.build_engine import build_engine, build_further_engine, cohort_size
from fl_experiments.app.run.inheritance import SourceRun
from fl_experiments.app.run.limits import ModelSizeLimit, clients_to_plan_at_once
from fl_experiments.app.run.preparation import crop_for, require_one_normalisation, without_preparation
from fl_experiments.app.run.protection import lower_delta, protect
from fl_experiments.app.run.stored import require_trained_source
from fl_experiments.core import randomness, ranks
from fl_experiments.core.layout import MAIN
from fl_experiments.core.nested import as_tuples
from fl_experiments.core.plan import Work
from fl_experiments.data.augment import Crop
from fl_experiments.data.dataset import Dataset, Spec
from fl_experiments.data.federation import Federation, Role
from fl_experiments.engines.feed import sample_batch
from fl_experiments.engines.machine import Machine
from fl_experiments.engines.numerics import use_switches
from fl_experiments.engines.pooled import Training
from fl_experiments.errors import InputError
from fl_experiments.models.adapters import unfreeze_bases
from fl_experiments.models.backbone import Backbone
from fl_experiments.models.copying import faithful_copy
from fl_experiments.models.vision import ImageClassifier
from fl_experiments.optim.groups import ParameterGroups
from fl_experiments.optim.optimizers import OptimizerRecipe
from fl_experiments.optim.schedules import ScheduledSampling
from fl_experiments.parts.aggregation import Reducer
from fl_experiments.parts.privacy.gaussian import ExamplePrivacy
from fl_experiments.parts.robustness.own import OwnFunction
from fl_experiments.parts.robustness.reducers import OwnRule
from fl_experiments.records.references import SUFFIX, resolve_hashes
from fl_experiments.records.storage import FORMAT
from fl_experiments.records.weights import load_weights, saved_optimizer
from fl_experiments.rounds.architectures import Architectures
from fl_experiments.rounds.assembly import RoundSettings
from fl_experiments.rounds.centralized import Centralized, Pooling
from fl_experiments.rounds.evaluation import Scoring
from fl_experiments.rounds.federated import Federated
from fl_experiments.rounds.run_loop import Cadence, RunLoop, Selection
from fl_experiments.rounds.trainer import Setup, Trainer
from fl_experiments.tasks.context import Bptt, TrainingContext, run_on_zeros

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PythonParts:
    """Objects from Python that stand in for the config's."""

    model: nn.Module | None = None
    data: Dataset | None = None


def build(
    config: Config,
    given: PythonParts,
    fixed: Mapping[str, Any] | None = None,
    frozen: Mapping[str, Tensor] | None = None,
    secret: bytes | None = None,
) -> tuple[RunLoop, dict[str, Any]]:
    """Build the data, the model, the engine and the trainer of a config.

    Args:
        config: A job's resolved config.
        given: A model or dataset from Python.
        fixed: For a resumed run, what it chose at its start, such as `threads` and `horizon`.
        frozen: For a resumed run, its tensors that do not train.
        secret: For a resumed run, the key of its privacy noise.

    Returns:
        The run loop, and the choices that a later resume must pass as `fixed`.
    """
    fixed = fixed or {}
    is_resumed = bool(fixed)
    ranks.connect()
    machine: Machine = make(config["device"], "device")
    ranks.use_device(machine.device)
    use_switches(machine.device, machine.deterministic)

    source = None if is_resumed else SourceRun.find(config, given.model)
    if source:
        config = source.with_its_split(config, load_dataset(config, given.data))
    federation = build_federation(config, machine.device, given.data)
    log.info("Data: %s", federation.describe())

    crop = crop_for(given.model, build_crop(config["augment"], federation), federation.spec)
    frozen_names = {key.removesuffix(SUFFIX) for key in frozen or ()}
    traits = traits_of(config)
    context = build_context(config, federation.spec, crop, machine, given.model, frozen_names, traits.merges_adapters)
    context.layers_as_declared = is_resumed and not fixed.get("layers_by_use")
    context.gradient_statistics |= traits.gradient_statistics
    if is_resumed:
        _restore_frozen(context, frozen or {})
    else:
        _initialise_model(config, context, federation, source, given.data)
    _log_model(context, machine)

    algorithm = make(config["algo"], "algo")
    is_pooled = isinstance(algorithm, Pooling)
    privacy = make(config["privacy"], "privacy")
    began: dict[str, Any] = {"began_in_format": FORMAT, "split_seed": split_seed(config)}
    if is_resumed:
        began = {key: fixed[key] for key in (*began, "spent") if key in fixed}
    elif source and privacy:
        began["spent"] = source.spent_privacy(config, load_dataset(config, given.data), federation)
    if privacy:
        privacy.spent = as_tuples(began.get("spent", ()))
        protect(privacy, config, federation, secret)
        if "began_in_format" in began:  # an earlier run keeps the δ of the ε that it has recorded
            lower_delta(privacy, federation)
    if isinstance(privacy, ExamplePrivacy):
        config = _without_kernels(config)

    engine, chosen = build_engine(config, context, federation, machine, is_pooled, fixed)
    if privacy and privacy.epsilon is not None and config["rounds"] > chosen["horizon"]:
        raise InputError(
            f"The noise was calibrated to privacy.epsilon for {chosen['horizon']} rounds, and more would exceed it. "
            "Start a new run."
        )

    others = other_contexts(config, federation.spec, crop, machine, context)
    engine_for = partial(build_further_engine, config, federation, machine, chosen)
    setup = Setup(
        seed=config["seed"],
        rounds=config["rounds"],
        horizon=chosen["horizon"],
        federation=federation,
        architectures=Architectures(context, engine, others, engine_for),
        schedule=make(config["scheduler"], "scheduler"),
        sampling=ScheduledSampling(**config["scheduled_sampling"]),
        scoring=Scoring(**{key: value for key, value in config["eval"].items() if key != "every"}),
        client_state_bytes=config["client_state"]["memory_mb"] * 1e6,
        privacy=privacy,
        audit=make(config["audit"], "audit"),
    )
    if setup.sampling and not hasattr(context.module, "sampling_rate"):
        raise InputError("scheduled_sampling needs a model that can feed itself, such as lstm_lm. Remove it.")
    trainer: Trainer
    if is_pooled:
        trainer = Centralized(setup)
    else:
        settings = _round_settings(config, algorithm, context, federation, resumed=is_resumed)
        trainer = make(config["trainer"], "trainer", setup=setup, settings=settings)
    if config["init_optimizer"] and not is_resumed:
        _load_optimizer(trainer, config)

    cadence = Cadence(config["eval"]["every"], config["checkpoint"]["every"], config["checkpoint"]["keep_all"])
    loop = RunLoop(trainer, Selection(**config["select"]), cadence, resumed=is_resumed)
    return loop, chosen | began | {"layers_by_use": not context.layers_as_declared}


def _initialise_model(
    config: Config, context: TrainingContext, federation: Federation, source: SourceRun | None, data: Dataset | None
) -> None:
    """Load a new run's first weights from `init_from`, and refuse weights that do not suit its data."""
    if config["init_from"]:
        require_trained_source(config, context.layout)
        load_weights(context.module, config["init_from"])
    if source:
        source.require_unseen(config, load_dataset(config, data), federation)
    if isinstance(context.module, ImageClassifier):
        context.module.require_pixels(sample_batch(context, federation.rows, federation.train.rows[:64])["x"])


def _restore_frozen(context: TrainingContext, stored: Mapping[str, Tensor]) -> None:
    """Load a resumed run's tensors that do not train."""
    frozen = resolve_hashes(stored, context.module)
    if _shapes(frozen) != _shapes(context.layout.frozen):
        raise InputError("The run's frozen tensors are missing, or no longer fit the model. Start a new run.")
    context.module.load_state_dict(frozen, strict=False)


def _log_model(context: TrainingContext, machine: Machine) -> None:
    frozen = sum(tensor.numel() for tensor in context.layout.frozen.values())
    server_only = sum(context.module.get_parameter(name).numel() for name in context.server_only)
    text = f"{context.layout.weights.size - server_only:,} parameters"
    if server_only:
        text += f", {server_only:,} that only the server changes"
    if frozen:
        text += f" and {frozen:,} frozen ones"
    log.info("Model: %s, on %s", text, machine.device)


def _without_kernels(config: Config) -> Config:
    """The config for DP-SGD, in which the engine does not choose the compiled kernels."""
    if "kernels" not in config["engine"]:
        return config
    if config["engine"]["kernels"]:
        raise InputError("The compiled kernels give no gradient for each row, as DP-SGD needs. Remove engine.kernels.")
    return config | {"engine": config["engine"] | {"kernels": False}}


def other_contexts(
    config: Config, spec: Spec, crop: Crop | None, machine: Machine, main: TrainingContext
) -> dict[str, TrainingContext]:
    """The contexts of the config's `client_models`, by name. `init_from` does not apply to them."""
    contexts = {}
    for name, node in (config["client_models"] or {}).items():
        if name == MAIN or not name.isidentifier():
            raise InputError(f"client_models.{name} needs another name: a word, and not '{MAIN}'.")
        contexts[name] = build_context(config | {"model": node, "init_from": None}, spec, crop, machine)
        contexts[name].gradient_statistics = main.gradient_statistics
    return contexts


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def build_context(
    config: Config,
    spec: Spec,
    crop: Crop | None,
    machine: Machine,
    given: nn.Module | None = None,
    resumed_frozen: Collection[str] = (),
    merges_adapters: bool = False,
) -> TrainingContext:
    """The model, its task and its optimizer. `resumed_frozen` names the tensors that a resumed run had frozen."""
    uncropped = spec
    spec = crop.seen(spec) if crop else spec
    randomness.seed_globals(randomness.key(config["seed"], "initial weights"), machine.device)
    offered = {"inputs": math.prod(spec.shape), "outputs": spec.outputs, "resumed_frozen": resumed_frozen}
    if given is None:
        with ModelSizeLimit(config["model"]):
            module = make(config["model"], "model", spec=spec, **offered)
    else:
        module = without_preparation(faithful_copy(given))
    if not isinstance(module, nn.Module):
        raise InputError(f"model._target_ must give a torch.nn.Module, not a {type(module).__name__}.")
    require_one_normalisation(module, crop)
    if isinstance(module, ImageClassifier):
        module.follow(uncropped, crop or Crop())
    module.to(machine.device, machine.dtype)
    criterion = make(config["loss"], "loss").bind(spec, machine.device, machine.dtype)
    task = make(config["task"], "task", spec=spec, criterion=criterion, model=module, crop=crop)
    if _lazy_tensor(module):  # lazy layers take their shapes from a first pass
        with torch.no_grad():
            run_on_zeros(module, task, machine.device, machine.dtype)
        if name := _lazy_tensor(module):
            raise InputError(
                f"The model's lazy tensor '{name}' has no shape, since eval mode never uses it. Give it one."
            )
    groups = ParameterGroups(**config["params"])
    groups.freeze_others(module)
    server_only = unfreeze_bases(module) if merges_adapters else frozenset()
    return TrainingContext(
        module,
        task,
        _recipe(config["optimizer"], "optimizer"),
        Work(**config["local"]),
        *groups.scales(module),
        bptt=Bptt(**config["bptt"]),
        gradient_statistics=config["gradients"]["statistics"],
        layer_norms=config["gradients"]["per_layer"],
        bfloat16=machine.precision == "bfloat16",
        pretrained=bool(config["init_from"]) or (isinstance(module, Backbone) and module.pretrained),
        seed=config["seed"],
        server_only=server_only,
    )


def _lazy_tensor(module: nn.Module) -> str | None:
    tensors = (*module.named_parameters(), *module.named_buffers())
    return next((name for name, tensor in tensors if nn.parameter.is_lazy(tensor)), None)


def _recipe(node: Config, key: str) -> OptimizerRecipe:
    target = locate(node, key)
    closure = inspect.signature(getattr(target.func, "step", target.func)).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise InputError(f"{node['_target_']} needs a closure, which no engine gives. Choose another {key}.")
    arguments = dict(target.keywords)
    if "betas" in arguments:
        arguments["betas"] = tuple(arguments["betas"])
    return OptimizerRecipe(target.func, arguments)


def _round_settings(
    config: Config, algorithm: FedAvg, context: TrainingContext, federation: Federation, resumed: bool
) -> RoundSettings:
    replay = config["replay"]
    training = None
    if replay["fraction"]:
        work = replace(context.work, **{key: replay[key] for key in ("epochs", "steps", "max_samples", "batch_size")})
        clients_to_plan_at_once(work, int((federation.role == Role.SERVER).sum()), "replay")
        schedule = make(replay["scheduler"], "replay.scheduler")
        training = Training(_recipe(replay["optimizer"], "replay.optimizer"), schedule, work, replay["train"])
    sampler = locate(config["sampler"], "sampler")
    return RoundSettings(
        config=config,
        is_resumed=resumed,
        algorithm=algorithm,
        clients_per_round=cohort_size(config, federation),
        sampler=sampler if sampler.keywords else sampler.func,
        server_optimizer=_recipe(config["server_optimizer"], "server_optimizer"),
        server_schedule=make(config["server_scheduler"], "server_scheduler"),
        reducer=make(config["mixing"], "mixing", reducer=_aggregator(config)),
        compression=make(config["compression"], "compression"),
        attack=_attack(config),
        topology=_topology(config, federation),
        replay=training,
        system=make(config["system"], "system"),
    )


def _aggregator(config: Config) -> Reducer:
    target = locate(config["aggregator"], "aggregator")
    if inspect.isclass(target.func) and issubclass(target.func, Reducer):
        return make(config["aggregator"], "aggregator")
    return OwnRule(OwnFunction(target, "aggregator", OwnRule.OFFERED))


def _attack(config: Config) -> OwnFunction | None:
    if is_option(config["attack"], "attack/by_kind"):
        return None
    return OwnFunction(locate(config["attack"], "attack"), "attack", ("honest", "rng"))


def _topology(config: Config, federation: Federation) -> Callable[[], Any] | None:
    if is_option(config["topology"], "topology/none"):
        return None
    names = [federation.names[client] for client in federation.trainable.tolist()]
    seed = randomness.key(config["seed"], "topology")
    return partial(make, config["topology"], "topology", nodes=len(names), names=names, seed=seed)


def _load_optimizer(trainer: Trainer, config: Config) -> None:
    """Give the trainer the optimizer's state of the run that `init_from` names."""
    saved = upgrade(saved_optimizer(Path(config["init_from"])))
    key = "server_optimizer" if isinstance(trainer, Federated) else "optimizer"
    for name in (key, "params"):
        current, earlier = (node.get("_target_", node) for node in (config[name], saved["config"][name]))
        if current != earlier or saved["trainer_name"] != type(trainer).__name__:
            raise InputError(
                f"init_optimizer needs the same kind of training, {key} and params as the saved run. Remove it."
            )
    trainer.optimizer.restore_optimizer(saved["trainer"]["optimizer"]["slots"])

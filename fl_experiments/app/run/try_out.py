"""Tries the model and the task on a few rows, so that what cannot work is refused before the first round."""

import logging

import numpy as np
import torch
from torch import Tensor

from fl_experiments.app.config.job import Config
from fl_experiments.app.config.targets import locate
from fl_experiments.core.layout import Model
from fl_experiments.core.randomness import GlobalGenerators
from fl_experiments.data.inputs import call_model, describe_inputs, inputs_of
from fl_experiments.data.rows import Batch, Rows
from fl_experiments.engines import task_trial
from fl_experiments.engines.feed import cloned, sample_batch
from fl_experiments.errors import InputError, first_line, place_in_own_code, with_place
from fl_experiments.models.adapters import OWN_LAYERS
from fl_experiments.models.pretrained import Seq2Seq
from fl_experiments.models.structure import backward_nodes, tensors_in
from fl_experiments.parts.privacy.gaussian import ExamplePrivacy
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.language import DecodedResponse
from fl_experiments.tasks.task import possible_logits

log = logging.getLogger(__name__)

TASK_TRIAL_ROWS = 6
_UNSCRIPTED = "Give the module as it was before torch.jit.script or torch.jit.trace."


def try_out(config: Config, context: TrainingContext, rows: Rows, sample: np.ndarray, is_resumed: bool) -> None:
    """Refuse a model or task that does not fit the data or the config. `sample` holds rows of one client.

    A run that `is_resumed` goes on with the output that it took for the logits.
    """
    task = context.task
    index = sample[[0, -1]]
    if task.spec.vocabulary and rows.lengths is not None:  # the longest text must fit the model's positions
        index = np.full(2, rows.lengths.argmax())
    batch = sample_batch(context, rows, index)
    context.module.eval()
    _require_fitting_model(context, cloned(batch))
    if not (is_resumed or task.overrides("forward") or task.has_own_loss or task.spec.sequential):
        _require_clear_logits(context, cloned(batch))
    _require_plain_modes(context, cloned(batch))
    if isinstance(task, DecodedResponse) and not isinstance(context.module, Seq2Seq):
        _require_unseen_responses(context, cloned(batch))
    if context.server_only:
        _require_mergeable(context, batch)
    if task.mixup:
        _require_mixable(config, context)
    if task.is_built_in:
        return
    raw = task_trial.raw_batch(context, rows, np.resize(sample, TASK_TRIAL_ROWS))
    task_trial.require_repeatable(context, raw)
    # The engine applies mixup if the task holds the crop. All other augmentation is up to the task.
    if any(value for key, value in config["augment"].items() if key != "mixup" or not task.mixup):
        task_trial.require_augmentation_used(context, raw)
    if _has_dp_sgd(config):
        task_trial.require_rows_prepared_apart(context, raw)
    if config["faults"]["fraction"] and config["faults"]["kind"] == "backdoor":
        _require_accuracy(context, raw)


def _has_dp_sgd(config: Config) -> bool:
    return locate(config["privacy"], "privacy").func is ExamplePrivacy


@torch.no_grad()
def _require_mergeable(context: TrainingContext, batch: Batch) -> None:
    """Refuse layers whose `scaling` is not the one that they use. The server would merge what no client trained."""
    adapters = context.adapters
    model = context.layout.read()
    untrained = adapters.new(np.zeros(1, np.uint64))[0]
    noise = torch.randn(untrained.shape, generator=torch.Generator().manual_seed(0)).to(untrained)
    trained = adapters.joined(untrained, 0.05 * noise)

    def output(weights: Tensor) -> Tensor:
        context.layout.write(Model(weights, model.buffers))
        generators = GlobalGenerators()
        outputs = context.task.forward(context.module, cloned(batch))
        generators.restore()
        return tensors_in(outputs)[0].nan_to_num(0, 0, 0)

    plain = adapters.written(model.weights, untrained)
    expected = output(adapters.written(plain, trained))
    error = (output(adapters.merged(plain, trained)) - expected).norm()
    effect = (output(plain) - expected).norm()
    context.layout.write(model)
    if error > 0.05 * effect + 1e-3 * expected.norm():
        raise InputError(f"Merging the model's adapters into its weights changes its outputs. {OWN_LAYERS}")


def _require_mixable(config: Config, context: TrainingContext) -> None:
    if _has_dp_sgd(config):
        raise InputError(
            "privacy=example clips each row's gradient, and under augment.mixup a row acts on its partner's too. "
            "Remove augment.mixup. augment.cutout and augment.randaugment treat each row by itself."
        )
    if context.task.overrides("forward"):
        raise InputError(
            f"Under augment.mixup one pass of the model serves two labels, and {type(context.task).__name__}.forward "
            "may read the label. Remove augment.mixup, and mix the rows in the task's prepare."
        )


@torch.no_grad()
def _require_unseen_responses(context: TrainingContext, batch: Batch) -> None:
    """Refuse a decoder whose logits for a token change with that token or a later one. It would learn to copy."""
    true = batch["y"].view(len(batch["x"]), -1)
    other = (true + 1) % context.task.spec.outputs

    def logits(responses: Tensor) -> Tensor:
        with torch.random.fork_rng([context.device] if context.device.type == "cuda" else []):
            return context.task.forward(context.module, batch | {"y": responses})

    expected = logits(true)
    for first in {0, true.shape[1] - 1}:
        changed = logits(torch.cat([true[:, :first], other[:, first:]], 1))
        if not torch.allclose(changed[:, : first + 1], expected[:, : first + 1], rtol=1e-5, atol=1e-6, equal_nan=True):
            raise InputError(
                "The model sees the tokens that it is to predict, so its scores would be too good. The logits at "
                "[:, t] may depend only on responses[:, :t]. Shift the responses right by one, behind a start token, "
                "and give any attention over them a causal mask."
            )


@torch.no_grad()
def _require_accuracy(context: TrainingContext, raw: Batch) -> None:
    """A backdoor's success rate is an accuracy, which would otherwise be missed only at the first evaluation."""
    task = context.task
    batch = task.prepare(cloned(raw), False)
    context.module.eval()
    if "correct" not in task.measure(task.forward(context.module, batch), batch):
        raise InputError("faults.kind=backdoor needs a task that measures accuracy. Use task=auto.")


@torch.no_grad()
def _require_fitting_model(context: TrainingContext, batch: Batch) -> None:
    """Refuse a model whose output the task cannot use."""
    task = context.task
    spec = context.task.spec
    try:
        output = task.forward(context.module, cloned(batch))
        if isinstance(output, Tensor) and not task.has_own_loss and spec.target != "segmentation":
            _require_outputs(context, output)
        loss = task.training_loss(output, batch)
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        cause = with_place(first_line(error), place_in_own_code(error))
        fix = "lower data.max_length" if spec.vocabulary else f"make it take rows of the shape {list(spec.shape)}"
        if inputs_of(spec):
            fix = f"make it take {describe_inputs(spec)}. from_dataset's inputs= and label= choose the inputs"
        raise InputError(f"The model does not fit the data: {cause}. Choose another model, or {fix}.") from error
    sides = [getattr(loss, name, None) for name in ("total", "denominator")]
    if any(getattr(side, "shape", None) != (len(batch["x"]),) for side in sides):
        raise InputError(
            f"{type(task).__name__}.loss must return Loss(total, denominator), each with one value for each row. "
            "Use reduction='none', and do not average over the rows."
        )


def _require_outputs(context: TrainingContext, output: Tensor) -> None:
    """A classifier may have spare outputs, which no row is labelled with. Other targets would be broadcast."""
    spec = context.task.spec
    width = output.shape[-1] if output.dim() > 1 else 0
    if width < spec.outputs or (width > spec.outputs and spec.target in ("regression", "multilabel")):
        raise InputError(
            f"The model does not fit the data: its output has the shape {list(output.shape)}, but the data has "
            f"{spec.outputs} outputs. Choose another model, or let it return rows × {spec.outputs} values."
        )
    if width > spec.outputs and spec.target == "class":
        log.warning("The model has %d outputs, but the data only %d.", width, spec.outputs)


def _require_clear_logits(context: TrainingContext, batch: Batch) -> None:
    """Of several tensors that could be the logits the first is used. Refuse unless the model shows that this is right.

    It does if every other is either an earlier layer's output, or is computed from the first without further weights.
    """
    output = call_model(context.module, cloned(batch), context.task.spec)
    if isinstance(output, Tensor) or len(possible_logits(output, context.task.spec)) == 1:
        return
    with torch.enable_grad():
        candidates = possible_logits(call_model(context.module, batch, context.task.spec), context.task.spec)
    first, *others = candidates.values()
    weights = _weights_behind(first)
    for other in others:
        is_earlier = _weights_behind(other) < weights
        is_derived = _weights_behind(other) == weights and first.grad_fn in backward_nodes(other)
        if not (is_earlier or is_derived):
            raise InputError(
                f"The model's outputs {list(candidates)} could each be the logits. Return the logits alone, or in a "
                "dict under 'logits'."
            )


def _weights_behind(output: Tensor) -> set[int]:
    return {id(node.variable) for node in backward_nodes(output) if hasattr(node, "variable")}


@torch.no_grad()
def _require_plain_modes(context: TrainingContext, batch: Batch) -> None:
    """Refuse the TorchScript that would train or be scored otherwise than the module that it was made from."""
    scripts = [part for part in context.module.modules() if isinstance(part, torch.jit.ScriptModule)]
    if any("aten::batch_norm" in str(getattr(part, "inlined_graph", "")) for part in scripts):
        raise InputError(
            f"The model has BatchNorm inside TorchScript, where its statistics are out of reach. {_UNSCRIPTED}"
        )
    if scripts and not context.task.overrides("forward"):
        generators = GlobalGenerators()
        context.task.forward(context.module, batch)
        if generators.have_moved():
            raise InputError(f"The model's TorchScript keeps dropout on in evaluation, as a trace does. {_UNSCRIPTED}")

"""Spares most tests the proof that a plain model may be stacked. `test_proof.py` gives such models the real one."""

from torch import nn

from fl_experiments.data.inputs import inputs_of
from fl_experiments.engines.stacked.layers import rule_for
from fl_experiments.engines.stacked.tracing import trace_program
from fl_experiments.engines.stacked.trial import proven_programs
from fl_experiments.models.feedforward import PerStep
from fl_experiments.models.resnet import Residual
from fl_experiments.models.structure import hooked_part

CONTAINERS = (nn.Sequential, Residual, PerStep)
LAYERS = (
    *(nn.Linear, nn.Conv2d, nn.Flatten, nn.Identity, nn.ReLU, nn.Tanh, nn.Dropout),
    *(nn.MaxPool2d, nn.AdaptiveAvgPool2d, nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm),
)


def is_plain(context):
    """Whether the task is built in, and the model has only LayerNorm and the layers of built-in feedforward models."""
    task = context.task
    if not task.is_built_in or task.spec.sequential or len(inputs_of(task.spec)) > 1 or hooked_part(context.module):
        return False
    return all(map(_is_plain_layer, context.module.modules()))


def _is_plain_layer(layer):
    if type(layer) in CONTAINERS:
        return "forward" not in vars(layer)
    mixes_rows = getattr(layer, "start_dim", 1) != 1
    return type(layer) in LAYERS and rule_for(layer) is not None and not mixes_rows


def programs_without_needless_proof(context, rows, sample, products):
    """What `proven_programs` gives."""
    if is_plain(context):
        return trace_program(context, training=True), trace_program(context, training=False)
    return proven_programs(context, rows, sample, products)

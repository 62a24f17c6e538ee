"""The built-in feedforward models pass the real proof of stacking, which other tests spare them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from fl_experiments.engines.stacked.trial import proven_programs
from fl_experiments.models.narrowing import narrowed
from tests.algorithms import world
from tests.engines.plain_models import is_plain, programs_without_needless_proof
from tests.helpers import ALL_TRAIN, clients_of, trainer

MODELS = {
    "linear": (4,),
    "mlp": (4,),
    "mlp model.hidden=[6,5] model.norm=batch model.dropout=0.5": (4,),
    "mlp model.hidden=[6] model.norm=group device.dtype=bfloat16": (4,),
    "lenet model.norm=batch model.dropout=0.5 device.dtype=float32": (1, 4, 4),
    "cnn model.hidden=[4] model.norm=group": (1, 4, 4),
    "tanh_cnn": (1, 16, 16),
    "vgg model.depth=11 model.norm=batch": (1, 4, 4),
    "resnet model.depth=8": (1, 4, 4),
    "resnet18": (1, 4, 4),
}


def outline(program):
    """All that tells two programs of one module apart."""
    ops = [(op.rule, op.inputs, op.tensors, op.is_mapped, op.may_draw) for op in program.ops]
    return program.path, program.training, program.skips_padding, ops


def with_few_channels(context):
    """The same layers at a sixteenth of the width, since the proof of millions of weights takes seconds."""
    x = torch.randn(2, *context.task.spec.shape, dtype=context.dtype)
    module = narrowed(context.module, context.layout.head_layer, 1 / 16, False, lambda module: module.eval()(x))
    return replace(context, module=module)


@pytest.mark.parametrize("model", MODELS)
def test_the_proof_gives_the_programs_that_other_tests_take_without_it(model):
    assert_same_programs(trainer(f"{ALL_TRAIN} engine=loop model={model}", data=clients_of([5, 4], MODELS[model])))


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
def test_so_it_does_for_the_model_of_the_algorithms_tests(norm):
    assert_same_programs(trainer(f"{ALL_TRAIN} engine=loop", world.model(norm), clients_of([5, 4])))


def assert_same_programs(made):
    context = made.context
    if context.layout.weights.size > 1_000_000:
        context = with_few_channels(context)
    arguments = context, made.setup.federation.rows, np.arange(5), 0
    assert is_plain(context)
    proven = proven_programs(*arguments)
    unproven = programs_without_needless_proof(*arguments)
    assert [outline(program) for program in proven] == [outline(program) for program in unproven]

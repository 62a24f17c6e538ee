"""Linear, multi-layer and plain convolutional models."""

import math
from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from fl_experiments.data.dataset import Spec
from fl_experiments.errors import InputError
from fl_experiments.models.common import he_initialised, normalisation, refuse_sequences, require_images

VGG_STAGES = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
"""By depth, the convolutions in each stage."""


def linear(spec: Spec) -> nn.Module:
    """One linear layer on the flattened input: softmax regression, or linear regression."""
    refuse_sequences(spec, "linear")
    return nn.Sequential(_front(spec) | _dense(math.prod(spec.shape), (), spec.outputs))


def mlp(spec: Spec, hidden: Sequence[int], norm: str, dropout: float, dropout_last_only: bool) -> nn.Module:
    """A multi-layer perceptron with ReLU, whose hidden layers have these widths."""
    refuse_sequences(spec, "mlp")
    layers = _dense(math.prod(spec.shape), hidden, spec.outputs, norm, dropout, dropout_last_only)
    return nn.Sequential(_front(spec) | layers)


class PerStep(nn.Module):
    """Divides a series' window by the root of its length. Its values correlate, so SGD would diverge on long ones."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.factor = steps**-0.5

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


def _front(spec: Spec) -> OrderedDict[str, nn.Module]:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    if spec.is_forecast:
        layers["per_step"] = PerStep(spec.shape[0])
    return layers


def lenet(spec: Spec, hidden: Sequence[int], norm: str, dropout: float) -> nn.Module:
    """LeNet-5 as NIID-Bench has it. Images under 16 pixels are padded, since nothing would be left of them."""
    shape = require_images(spec, "lenet", smallest=4)
    layers, features = convolutions(shape, (6, 16), norm, padded=min(shape[1:]) < 16)
    return nn.Sequential(layers | _dense(features, hidden, spec.outputs, dropout=dropout))


def cnn(spec: Spec, hidden: Sequence[int], norm: str, dropout: float, padded: bool) -> nn.Module:
    """The convolutional network of McMahan et al. 2017."""
    if padded:
        shape = require_images(spec, "cnn", smallest=4)
    else:
        shape = require_images(spec, "cnn with model.padded=false", smallest=16)
    layers, features = convolutions(shape, (32, 64), norm, padded)
    return nn.Sequential(layers | _dense(features, hidden, spec.outputs, dropout=dropout))


def tanh_cnn(spec: Spec, hidden: Sequence[int]) -> nn.Module:
    """The network of Papernot et al. (AAAI 2021) for DP-SGD, whose bounded activations keep the gradients small."""
    channels, *sides = require_images(spec, "tanh_cnn", smallest=16)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number, (out, kernel, padding) in enumerate([(16, 8, 2), (32, 4, 0)], start=1):
        layers[f"conv{number}"] = nn.Conv2d(channels, out, kernel, stride=2, padding=padding)
        layers |= {f"conv{number}_tanh": nn.Tanh(), f"conv{number}_pool": nn.MaxPool2d(2, stride=1)}
        channels = out
        sides = [(side + 2 * padding - kernel) // 2 for side in sides]
    return nn.Sequential(layers | _dense(channels * math.prod(sides), hidden, spec.outputs, activation=nn.Tanh))


def vgg(spec: Spec, depth: int, norm: str, hidden: Sequence[int], dropout: float) -> nn.Module:
    """VGG (Simonyan and Zisserman, 2015). Images under 32 pixels skip the poolings that would leave nothing of them."""
    channels, *sides = require_images(spec, "vgg", smallest=4)
    if dropout and not hidden:
        raise InputError("model.dropout follows VGG's hidden layers, and it has none. Set model.hidden=[512,512].")
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for stage, (count, out) in enumerate(zip(VGG_STAGES[depth], (64, 128, 256, 512, 512), strict=True), start=1):
        for number in range(1, count + 1):
            after = {**normalisation(norm, out), "relu": nn.ReLU()}
            layers[f"conv{stage}_{number}"] = nn.Conv2d(channels, out, 3, padding=1)
            layers |= {f"conv{stage}_{number}_{name}": layer for name, layer in after.items()}
            channels = out
        if min(sides) > 1:
            layers[f"pool{stage}"] = nn.MaxPool2d(2)
            sides = [side // 2 for side in sides]
    dense = _dense(channels * math.prod(sides), hidden, spec.outputs, dropout=dropout)
    return he_initialised(nn.Sequential(layers | dense))


def convolutions(
    shape: Sequence[int], widths: Sequence[int], norm: str, padded: bool
) -> tuple[OrderedDict[str, nn.Module], int]:
    """Stages of 5 × 5 convolution, ReLU and 2 × 2 pooling, and the number of features that they leave."""
    channels, height, width = shape
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number, out in enumerate(widths, start=1):
        after = {**normalisation(norm, out), "relu": nn.ReLU(), "pool": nn.MaxPool2d(2)}
        layers[f"conv{number}"] = nn.Conv2d(channels, out, 5, padding=2 if padded else 0)
        layers |= {f"conv{number}_{name}": layer for name, layer in after.items()}
        lost = 0 if padded else 4
        channels = out
        height = (height - lost) // 2
        width = (width - lost) // 2
    return layers, channels * height * width


def _dense(
    features: int,
    hidden: Sequence[int],
    outputs: int,
    norm: str = "none",
    dropout: float = 0.0,
    last_only: bool = False,
    activation: type[nn.Module] = nn.ReLU,
) -> OrderedDict[str, nn.Module]:
    """Flattening, the hidden layers and the output layer. With `last_only`, only the last hidden one has dropout."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    for number, width in enumerate(hidden, start=1):
        after = {**normalisation(norm, width, images=False), activation.__name__.lower(): activation()}
        if dropout and (number == len(hidden) or not last_only):
            after["dropout"] = nn.Dropout(dropout)
        layers[f"hidden{number}"] = nn.Linear(features, width)
        layers |= {f"hidden{number}_{name}": layer for name, layer in after.items()}
        features = width
    layers["output"] = nn.Linear(features, outputs)
    return layers

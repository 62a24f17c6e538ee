"""Residual networks (He et al., 2016): those of ImageNet, and the narrow ones of CIFAR."""

from collections import OrderedDict

import torch.nn.functional as F
from torch import Tensor, nn

from fl_experiments.data.dataset import Spec
from fl_experiments.models.common import he_initialised, normalisation, require_images

IMAGENET_STAGES = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
"""By depth, the blocks in each stage. Any other depth is 6n + 2, with three stages of n blocks."""


def resnet(spec: Spec, depth: int, norm: str, stem: str, shortcut: str) -> nn.Module:
    """The paper's network of this depth, with its initialisation."""
    model = _network(spec, "resnet", depth, norm, stem, shortcut)
    # Without normalisation, those weights would double the variance in every block.
    return model if norm == "none" else he_initialised(model)


def resnet18(spec: Spec, norm: str) -> nn.Module:
    """ResNet-18, with torch's own initialisation."""
    return _network(spec, "resnet18", 18, norm, "auto", "auto")


def _network(spec: Spec, name: str, depth: int, norm: str, stem: str, shortcut: str) -> nn.Module:
    channels, *sides = require_images(spec, name, smallest=4)
    for_imagenet = depth in IMAGENET_STAGES
    width = 64 if for_imagenet else 16
    if stem == "auto":
        stem = "imagenet" if for_imagenet and max(sides) > 64 else "cifar"
    projects = for_imagenet if shortcut == "auto" else shortcut == "projection"

    layers: OrderedDict[str, nn.Module] = OrderedDict()
    if stem == "imagenet":
        layers["stem"] = _convolution(channels, width, 7, 2, norm)
        layers["relu"] = nn.ReLU()
        layers["pool"] = nn.MaxPool2d(3, stride=2, padding=1)
    else:
        layers["stem"] = _convolution(channels, width, 3, 1, norm)
        layers["relu"] = nn.ReLU()
    block = Bottleneck if for_imagenet and depth >= 50 else Residual
    channels = width
    for stage, count in enumerate(IMAGENET_STAGES.get(depth, [depth // 6] * 3)):
        outputs = width * 2**stage * block.expansion
        stride = 2 if stage else 1
        first = block(channels, outputs, stride, norm, projects)
        others = [block(outputs, outputs, 1, norm, projects) for _ in range(count - 1)]
        layers[f"stage{stage + 1}"] = nn.Sequential(first, *others)
        channels = outputs
    layers["average"] = nn.AdaptiveAvgPool2d(1)
    layers["flatten"] = nn.Flatten()
    layers["output"] = nn.Linear(channels, spec.outputs)
    return nn.Sequential(layers)


class Residual(nn.Module):
    """Two convolutions beside a shortcut. Where channels are added, the shortcut `projects` or pads with zeros."""

    expansion = 1

    def __init__(self, inputs: int, outputs: int, stride: int, norm: str, projects: bool) -> None:
        super().__init__()
        self.add_convolutions(inputs, outputs, stride, norm)
        self.pads = inputs != outputs and not projects
        self.shortcut: nn.Module = nn.Identity()
        if self.pads:
            self.shortcut = nn.MaxPool2d(1, stride)  # every other pixel
        elif inputs != outputs:
            self.shortcut = _convolution(inputs, outputs, 1, stride, norm)

    def add_convolutions(self, inputs: int, outputs: int, stride: int, norm: str) -> None:
        self.first = _convolution(inputs, outputs, 3, stride, norm)
        self.second = _convolution(outputs, outputs, 3, 1, norm)

    def branch(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu())

    def forward(self, x: Tensor) -> Tensor:
        branch = self.branch(x)
        x = self.shortcut(x)
        if self.pads:  # the zeros go last and are counted from the tensors, so that a narrowed copy works too
            x = F.pad(x, (0, 0, 0, 0, 0, branch.shape[1] - x.shape[1]))
        return (branch + x).relu()


class Bottleneck(Residual):
    """Three convolutions, the first two with a quarter of the channels. The second strides, as in torchvision."""

    expansion = 4

    def add_convolutions(self, inputs: int, outputs: int, stride: int, norm: str) -> None:
        inner = outputs // self.expansion
        self.first = _convolution(inputs, inner, 1, 1, norm)
        self.second = _convolution(inner, inner, 3, stride, norm)
        self.third = _convolution(inner, outputs, 1, 1, norm)

    def branch(self, x: Tensor) -> Tensor:
        return self.third(super().branch(x).relu())


def _convolution(inputs: int, outputs: int, kernel: int, stride: int, norm: str) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=norm == "none")
    return nn.Sequential(OrderedDict(conv=conv, **normalisation(norm, outputs)))

"""ResNet-18 (He et al., 2016)."""

from collections import OrderedDict

from torch import Tensor, nn

from fl_experiments.data.dataset import Spec
from fl_experiments.models.parts import normalisation, require_images


def resnet18(spec: Spec, norm: str) -> nn.Module:
    """Images of up to 64 pixels get the 3 × 3 stem that is usual for CIFAR, larger ones the 7 × 7 stem."""
    channels, height, width = require_images(spec, "resnet18", smallest=4)
    small = max(height, width) <= 64
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        stem=_convolution(channels, 64, 3, 1, norm) if small else _convolution(channels, 64, 7, 2, norm),
        relu=nn.ReLU(),
    )
    if not small:
        layers["pool"] = nn.MaxPool2d(3, stride=2, padding=1)
    for number, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1):
        layers[f"stage{number}"] = nn.Sequential(Residual(inputs, outputs, norm), Residual(outputs, outputs, norm))
    layers |= {"average": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "output": nn.Linear(512, spec.outputs)}
    return nn.Sequential(layers)


class Residual(nn.Module):
    """Two convolutions beside a shortcut. If they add channels, they also halve the height and the width."""

    def __init__(self, inputs: int, outputs: int, norm: str) -> None:
        super().__init__()
        widens = inputs != outputs
        self.first = _convolution(inputs, outputs, 3, 2 if widens else 1, norm)
        self.second = _convolution(outputs, outputs, 3, 1, norm)
        self.shortcut = _convolution(inputs, outputs, 1, 2, norm) if widens else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def _convolution(inputs: int, outputs: int, kernel: int, stride: int, norm: str) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=norm == "none")
    return nn.Sequential(OrderedDict(conv=conv, **normalisation(norm, outputs)))

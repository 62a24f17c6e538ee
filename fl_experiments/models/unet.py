"""The U-Net (Ronneberger et al., 2015)."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from fl_experiments.data.dataset import Spec
from fl_experiments.errors import InputError
from fl_experiments.models.common import normalisation, require_images


class UNet(nn.Module):
    """Gives rows × classes × height × width. Its convolutions are padded, so that each pixel gets logits."""

    def __init__(self, spec: Spec, widths: Sequence[int], norm: str) -> None:
        super().__init__()
        if spec.target != "segmentation":
            raise InputError(
                "model=unet needs a mask for each image. Use data=masks or data=arrays, or call from_tensors or "
                "from_dataset with task='segmentation'. For this data, choose another model."
            )
        if not widths:
            raise InputError("A U-Net needs at least one level. Set, for example, model.widths=[16,32,64].")
        if min(spec.shape[1:]) < 2 ** len(widths):
            raise InputError(f"Images of {list(spec.shape)} are too small for so many levels. Shorten model.widths.")
        channels, _, _ = require_images(spec, "unet", smallest=2)
        self.down = nn.ModuleList(_level(a, b, norm) for a, b in pairwise([channels, *widths]))
        self.pool = nn.MaxPool2d(2, ceil_mode=True)
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, stride=2) for a, b in pairwise(widths[::-1]))
        self.up = nn.ModuleList(_level(2 * width, width, norm) for width in widths[-2::-1])
        self.output = nn.Conv2d(widths[0], spec.outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        skipped = []
        for number, level in enumerate(self.down):
            if number:
                x = self.pool(x)
            x = level(x)
            skipped.append(x)
        for enlarge, level, skip in zip(self.enlarge, self.up, skipped[-2::-1], strict=True):
            x = enlarge(x).narrow(2, 0, skip.size(2)).narrow(3, 0, skip.size(3))  # pooling rounded an odd side up
            x = level(torch.cat([skip, x], 1))
        return self.output(x)


def _level(inputs: int, outputs: int, norm: str) -> nn.Module:
    """Two convolutions, each with its normalisation and ReLU."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for name, channels in (("first", inputs), ("second", outputs)):
        convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=norm != "batch")
        nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")  # as in the paper; torch's learns slowly
        if convolution.bias is not None:
            nn.init.zeros_(convolution.bias)
        layers[name] = convolution
        after = {**normalisation(norm, outputs), "relu": nn.ReLU()}
        layers |= {f"{name}_{kind}": layer for kind, layer in after.items()}
    return nn.Sequential(layers)

"""Networks as a researcher would bring them: their own classes, partly written with functions."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LeNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2, self.pool = nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5), nn.MaxPool2d(2, 2)
        self.fc1, self.fc2, self.fc3 = nn.Linear(256, 120), nn.Linear(120, 84), nn.Linear(84, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool(F.relu(self.conv2(self.pool(F.relu(self.conv1(x))))))
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x.view(-1, 256))))))


class Cnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 5, padding=2), nn.Conv2d(32, 64, 5, padding=2)
        self.fc1, self.fc2 = nn.Linear(3136, 512), nn.Linear(512, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(F.max_pool2d(self.conv1(x), 2))
        x = F.relu(F.max_pool2d(self.conv2(x), 2))
        return self.fc2(F.relu(self.fc1(x.view(x.size(0), -1))))


class DropoutCnn(nn.Module):
    """The network for EMNIST of Reddi et al. 2021. pfl's benchmark has it for CIFAR-10."""

    def __init__(self, channels: int = 1, side: int = 28) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(channels, 32, 3), nn.Conv2d(32, 64, 3)
        self.fc1, self.fc2 = nn.Linear(64 * (side // 2 - 2) ** 2, 128), nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.conv2(F.relu(self.conv1(x)))), 2)
        x = F.relu(self.fc1(torch.flatten(F.dropout(x, 0.25, self.training), 1)))
        return self.fc2(F.dropout(x, 0.5, self.training))


class Vit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, 64, 7, 7)
        self.positions = nn.Parameter(torch.zeros(1, 16, 64))
        layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.1, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
        self.output = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.patches(x).flatten(2).transpose(1, 2) + self.positions
        return self.output(self.encoder(tokens).mean(1))


class LineReader(nn.Module):
    """Reads an image line by line."""

    def __init__(self, kind: str, width: int, depth: int) -> None:
        super().__init__()
        self.recurrent = getattr(nn, kind)(28, width, depth, batch_first=True)
        self.output = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.recurrent(x[:, 0])[0][:, -1])


def cnn_with_batch_norm() -> nn.Module:
    stages = [
        (nn.Conv2d(inputs, outputs, 5, padding=2), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))
        for inputs, outputs in ((3, 32), (32, 64))
    ]
    return nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(4096, 128), nn.ReLU(), nn.Linear(128, 10))


def _normalised(inputs: int, outputs: int, size: int, stride: int, groups: int) -> nn.Module:
    norm = nn.GroupNorm(groups, outputs) if groups else nn.BatchNorm2d(outputs)
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), norm)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.first = _normalised(inputs, outputs, 3, stride, groups)
        self.second = _normalised(outputs, outputs, 3, 1, groups)
        self.shortcut = nn.Identity() if stride == 1 else _normalised(inputs, outputs, 1, stride, groups)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


def resnet(widths: list[int], blocks: int, groups: int) -> nn.Module:
    """With GroupNorm of so many groups, or with BatchNorm for 0."""
    sizes = [widths[0], *(width for width in widths for _ in range(blocks))]
    body = [Residual(inputs, outputs, groups) for inputs, outputs in pairwise(sizes)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(sizes[-1], 10)
    return nn.Sequential(_normalised(3, sizes[0], 3, 1, groups), nn.ReLU(), *body, *head)


class LoraMlp(nn.Module):
    """An MLP whose hidden layer is frozen at its random start, and adapted by LoRA."""

    scaling = 1.0

    def __init__(self, inputs: int, outputs: int, hidden: int, rank: int) -> None:
        super().__init__()
        self.base_layer = nn.Linear(inputs, hidden).requires_grad_(False)
        self.lora_A = nn.Linear(inputs, rank, bias=False)
        self.lora_B = nn.Linear(rank, hidden, bias=False)
        nn.init.zeros_(self.lora_B.weight)
        self.head = nn.Linear(hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        return self.head(F.relu(self.base_layer(x) + self.scaling * self.lora_B(self.lora_A(x))))

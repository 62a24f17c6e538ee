"""The Vision Transformer (Dosovitskiy et al., 2021)."""

import torch
from torch import Tensor, nn

from fl_experiments.data.dataset import Spec
from fl_experiments.errors import InputError
from fl_experiments.models.common import require_images

MLP_RATIO = 4


class Vit(nn.Module):
    """Square patches with learned positions, blocks that normalise first, and a head on the class token."""

    def __init__(self, spec: Spec, patch: int, width: int, depth: int, heads: int, dropout: float) -> None:
        super().__init__()
        channels, *sides = require_images(spec, "vit", smallest=2)
        if any(side % patch for side in sides):
            fitting = [str(size) for size in range(1, 33) if not any(side % size for side in sides)]
            raise InputError(
                f"model.patch={patch} does not divide the images' {sides[0]} × {sides[1]} pixels. "
                f"Choose from: {', '.join(fitting)}."
            )
        if width % heads:
            raise InputError(f"model.width={width} must be a multiple of model.heads={heads}. Change one of them.")
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        patches = sides[0] * sides[1] // patch**2
        self.positions = nn.Parameter(0.02 * torch.randn(1, 1 + patches, width))
        self.patches = nn.Conv2d(channels, width, patch, stride=patch)
        self.dropout = _dropout(dropout)
        self.blocks = nn.Sequential(*(TransformerBlock(width, heads, dropout) for _ in range(depth)))
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.output = nn.Linear(width, spec.outputs)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        class_token = self.class_token.expand(patches.shape[0], -1, -1)
        tokens = torch.cat([class_token, patches], 1) + self.positions
        tokens = self.blocks(self.dropout(tokens))
        return self.output(self.norm(tokens[:, 0]))


class TransformerBlock(nn.Module):
    """Self-attention and a perceptron, each beside a shortcut."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width, eps=1e-6)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width, eps=1e-6)
        self.mlp = nn.Sequential(
            nn.Linear(width, MLP_RATIO * width), nn.GELU(), _dropout(dropout), nn.Linear(MLP_RATIO * width, width)
        )
        self.dropout = _dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        # Written out, since torch's fused attention has no rule for vmap on the CPU.
        parts = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4).unbind()
        weights = (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1)
        attended = (weights @ value).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.projection(attended))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


def _dropout(share: float) -> nn.Module:
    return nn.Dropout(share) if share else nn.Identity()

from dataclasses import dataclass

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from fl_experiments.algorithms import InputError, Layout, Local


@dataclass(frozen=True)
class FedBn(Local):
    """Normalisation layers stay with their client (Li et al., ICLR 2021)."""

    def kept_by_clients(self, layout: Layout) -> set[str]:
        kinds = (_NormBase, nn.GroupNorm, nn.LayerNorm)
        names = layout.within([layer for layer in layout.module.modules() if isinstance(layer, kinds)])
        if not names:
            raise InputError("FedBN keeps normalisation layers local, but this model has none. Set model.norm=batch.")
        return names

"""Normalisation layers, initialisation and checks of the data, which the built-in models share."""

from torch import nn

from fl_experiments.data.dataset import Spec
from fl_experiments.errors import InputError


def normalisation(norm: str, channels: int, images: bool = True) -> dict[str, nn.Module]:
    """The layer that `model.norm` chooses, as `{"norm": layer}`. For `none`, the dict is empty."""
    if norm == "batch":
        return {"norm": nn.BatchNorm2d(channels) if images else nn.BatchNorm1d(channels)}
    if norm == "group":
        # Two groups, as in Hsieh et al. 2020, unless a group would have too few channels to normalise.
        groups = 2 if channels % 2 == 0 and channels > 4 else 1
        return {"norm": nn.GroupNorm(groups, channels)}
    if norm != "none":
        raise InputError(f"model.norm={norm} is unknown. Choose from: none, batch, group.")
    return {}


def he_initialised(model: nn.Module) -> nn.Module:
    """Initialise the model's convolutions as in He et al. 2015, as torchvision does, and return the model."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return model


def refuse_sequences(spec: Spec, model: str) -> None:
    """Refuse texts and sequences for the named model."""
    if spec.target == "tokens":
        raise InputError(f"model={model} cannot predict text. Use model=lstm_lm, hf_causal_lm or hf_masked_lm.")
    if spec.sequential:
        raise InputError(f"model={model} cannot read sequences. Use model=lstm, or for text model=hf_classifier.")


def require_images(spec: Spec, model: str, smallest: int) -> tuple[int, int, int]:
    """The channels, height and width of the data's images. Other data, or a side below `smallest`, is refused."""
    refuse_sequences(spec, model)
    if len(spec.shape) != 3 or min(spec.shape[1:]) < smallest:
        raise InputError(
            f"model={model} needs images of at least {smallest} × {smallest} pixels, but a row of this data has the "
            f"shape {list(spec.shape)}. Use model=mlp or model=linear."
        )
    channels, height, width = spec.shape
    return channels, height, width

"""Which tensors train, and at what multiples of the rate and the weight decay."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import nn

from fl_experiments.errors import InputError, suggest


def _names_matching(pattern: str, names: Iterable[str], key: str) -> set[str]:
    """The names that a shell pattern matches, or that lie within a layer that it matches."""
    names = list(names)
    matches = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
    if not matches:
        raise InputError(f"The pattern '{pattern}' in {key} matches no tensor of the model. {suggest(pattern, names)}")
    return matches


def parameters_matching(model: nn.Module, patterns: Iterable[str], key: str) -> set[int]:
    """The ids of the matching parameters. A tied parameter matches by any of its names."""
    named = dict(model.named_parameters(remove_duplicate=False))
    return {id(named[name]) for pattern in patterns for name in _names_matching(pattern, named, key)}


@dataclass(frozen=True)
class ParameterGroups:
    """The config's `params` keys."""

    train: Sequence[str] | None = None
    freeze: Sequence[str] = ()
    lr_scale: Sequence[Mapping[str, str | float]] = field(default_factory=list)
    decay_scale: Sequence[Mapping[str, str | float]] = field(default_factory=list)
    no_decay_types: Sequence[str] = ()
    decay_biases: bool = True

    def freeze_others(self, model: nn.Module) -> None:
        """Leave only those parameters trainable that `train` matches and `freeze` does not."""
        chosen = None if self.train is None else parameters_matching(model, self.train, "params.train")
        frozen = parameters_matching(model, self.freeze, "params.freeze")
        for parameter in model.parameters():
            trains = parameter.requires_grad if chosen is None else id(parameter) in chosen
            parameter.requires_grad_(trains and id(parameter) not in frozen)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError("No tensor of the model is left to train. Change params.train or params.freeze.")

    def scales(self, model: nn.Module) -> tuple[list[float], list[float]]:
        """The multiples of the rate and of the decay for each trainable tensor. Rules that overlap multiply."""
        rate = _scales_by_id(model, self.lr_scale, "params.lr_scale")
        decay = _scales_by_id(model, self.decay_scale, "params.decay_scale")
        types = {type(layer).__name__ for layer in model.modules()}
        for wanted in self.no_decay_types:
            if not any(fnmatchcase(name, wanted) for name in types):
                raise InputError(f"params.no_decay_types: the model has no {wanted}. {suggest(wanted, sorted(types))}")
        for layer in model.modules():
            exempt = any(fnmatchcase(type(layer).__name__, wanted) for wanted in self.no_decay_types)
            for name, parameter in layer.named_parameters(recurse=False):
                if exempt or (not self.decay_biases and "bias" in name):
                    decay[id(parameter)] = 0.0
        trainable = [id(parameter) for parameter in model.parameters() if parameter.requires_grad]
        return [rate[tensor] for tensor in trainable], [decay[tensor] for tensor in trainable]


def _scales_by_id(model: nn.Module, rules: Sequence[Mapping[str, str | float]], key: str) -> dict[int, float]:
    """For each parameter's id, the product of the scales of the rules that match it."""
    scales = {id(parameter): 1.0 for parameter in model.parameters()}
    for rule in rules:
        for tensor in parameters_matching(model, [str(rule["match"])], key):
            scales[tensor] *= float(rule["scale"])
    return scales

"""Fits a pretrained model's own classification head to the data's classes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fl_experiments.data.dataset import Spec
from fl_experiments.data.files.quoting import brief
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Head:
    """The outputs that the data needs.

    Attributes:
        labels: Their names.
        choice: What becomes of a pretrained head with as many outputs. With "by_name" each of them keeps its label,
            with "by_position" they are taken in the data's order, and with "new" the head is initialised anew.
    """

    labels: tuple[str, ...]
    choice: str

    @classmethod
    def for_data(cls, spec: Spec, choice: str) -> "Head":
        """The head for this data."""
        labels = spec.names or [str(number) for number in range(spec.outputs)]
        return cls(tuple(labels), choice)

    def settings(self) -> dict[str, Any]:
        """The settings that give a transformers model these outputs."""
        return {
            "num_labels": len(self.labels),  # a checkpoint of timm's would keep its own number
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: number for number, label in enumerate(self.labels)},
            "ignore_mismatched_sizes": True,
        }

    @torch.no_grad()
    def adapt(self, net: Any, fresh: set[str], old_labels: Sequence[str], name: str) -> tuple[set[str], set[str]]:
        """Change the head of a model that has just been loaded with these settings, if it has kept its own.

        Args:
            net: The model.
            fresh: The names of its newly initialised tensors.
            old_labels: The names that its outputs had.
            name: The model's name, for messages.

        Returns:
            The names of all newly initialised tensors, and those of the tensors whose rows were reordered.
        """
        layers = _output_layers(net, len(self.labels))
        tensors: dict[str, nn.Parameter] = {}
        for prefix, layer in layers.items():
            tensors |= dict(layer.named_parameters(prefix))
        is_kept = len(old_labels) == len(self.labels) and fresh.isdisjoint(tensors)
        if not is_kept or self.choice == "by_position":
            return fresh, set()
        if self.choice == "new":
            for layer in layers.values():
                layer.reset_parameters()
            return fresh | set(tensors), set()
        order = self._order_in(old_labels, name)
        if order == sorted(order):
            return fresh, set()
        log.info("The head of %s has its labels in another order (%s), so it is reordered.", name, brief(old_labels))
        for tensor in tensors.values():
            tensor.copy_(tensor[order])
        return fresh, set(tensors)

    def _order_in(self, old_labels: Sequence[str], name: str) -> list[int]:
        """For each of the data's labels, the number of the pretrained head's output that means it."""
        numbers = [str(number) for number in range(len(old_labels))]
        placeholders = [f"LABEL_{number}" for number in numbers]
        # The data's labels may match exactly, or but for case and underscores, or be the numbers of the outputs.
        for spelling, known in ((str, old_labels), (_normalised, old_labels), (str, numbers)):
            positions = {spelling(label): number for number, label in enumerate(known)}
            wanted = [spelling(label) for label in self.labels]
            if sorted(wanted) == sorted(positions):
                return [positions[label] for label in wanted]
        if len(numbers) == 1 or list(old_labels) in (numbers, placeholders):  # the head names nothing
            return list(range(len(numbers)))
        raise InputError(
            f"The head of {name} gives {brief(old_labels)}, but the data has {brief(self.labels)}. For another task, "
            "set model.head=new. If they mean the same, give the data the head's names with data.label_map or, if "
            "they are in the same order as listed here, set model.head=by_position."
        )


def _normalised(label: str) -> str:
    return " ".join(label.casefold().replace("_", " ").split())


def _output_layers(net: Any, outputs: int) -> dict[str, nn.Linear | nn.Conv2d]:
    """The layers that give the logits, by name. A distilled model has two."""
    fitting = {
        name: layer
        for name, layer in net.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == outputs
    }
    body = set(net.base_model.modules())
    names = list(fitting)
    # A hidden layer of the head may happen to be as wide as there are classes, but it is square and not the last.
    others = [name for name in names[:-1] if fitting[name] not in body and fitting[name].weight.shape[1] != outputs]
    return {name: fitting[name] for name in others + names[-1:]}

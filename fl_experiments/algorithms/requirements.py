"""Checks of the model and the loss that several methods share. `method` is the name for the error message."""

from fl_experiments.algorithms import InputError, Layout, TrainingContext


def require_linear_head(method: str, context: TrainingContext) -> None:
    """Refuse a model whose head the method could not replace."""
    if len(context.layout.head) != 2 or context.layout.head_shape[0] != context.task.spec.outputs:
        raise InputError(
            f"{method} needs a last linear layer with a trainable bias and an output for each class. Use model=mlp."
        )


def require_head_and_body(method: str, layout: Layout) -> None:
    """Refuse a model whose head or whose body has nothing to train."""
    if not layout.has_head_and_body:
        raise InputError(
            f"{method} needs a model with trainable layers before a trainable last linear one. Use model=mlp."
        )


def require_features(method: str, context: TrainingContext, at_least: int = 1) -> None:
    """Refuse sequence data, and a model without `at_least` features that training can change.

    The features are the input of the head. The head itself may be frozen.
    """
    layout = context.layout
    has_trainable_body = not layout.head >= set(layout.weights.names)
    if context.task.spec.sequential or layout.head_shape[1] < at_least or not has_trainable_body:
        raise InputError(
            f"{method} needs images or vectors, and a model with trainable layers before a last linear one. "
            "Use model=mlp."
        )


def require_hard_labels(method: str, context: TrainingContext) -> None:
    """Refuse label smoothing for a method that masks the logits of the classes that a client lacks."""
    if getattr(context.task.criterion, "label_smoothing", 0):
        raise InputError(
            f"{method} masks absent classes, but label smoothing gives them a target above 0. "
            "Remove loss.label_smoothing."
        )

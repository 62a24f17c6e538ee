"""The task that fits the data and the model."""

from collections.abc import Mapping, Sequence

from torch import nn

from fl_experiments.data.augment import Crop
from fl_experiments.data.dataset import Spec
from fl_experiments.errors import InputError
from fl_experiments.tasks.language import DecodedResponse, MaskedToken, NextToken, ResponseToken, WordLabels
from fl_experiments.tasks.losses import Criterion
from fl_experiments.tasks.segmentation import Segmentation
from fl_experiments.tasks.sequences import Sequences, arguments_of
from fl_experiments.tasks.supervised import Classification, Forecast, MultiLabel, Regression
from fl_experiments.tasks.task import Task

_BY_TARGET = {
    "class": Classification,
    "multilabel": MultiLabel,
    "regression": Regression,
    "segmentation": Segmentation,
    "tokens": Task,
}


def choose_task(
    spec: Spec,
    criterion: Criterion,
    model: nn.Module,
    crop: Crop | None = None,
    auxiliary_weights: Mapping[str, float] | None = None,
    *,
    permute: Sequence[int] | None,
) -> Task:
    """What `task=auto` builds. The data's target decides, and for text also whether the model has a mask token."""
    kind = Forecast if spec.is_forecast else _BY_TARGET[spec.target]
    task = kind(spec, criterion, auxiliary_weights or {}, crop)
    if permute is not None and (not spec.sequential or spec.scores_tokens):
        raise InputError("task.permute orders the axes of labelled sequences, and this data has none. Remove it.")
    if "words" in spec.encoding:
        return WordLabels(task, model)
    if spec.target == "tokens":
        return _language_task(task, model)
    return Sequences(task, model, permute) if spec.sequential else task


def _language_task(step_task: Task, model: nn.Module) -> Task:
    """The task for text without labels, or for prompts and responses."""
    encoding = step_task.spec.encoding
    mask_token = getattr(model, "mask_token", None)
    if "conversation" not in encoding:
        if mask_token is None:
            return NextToken(step_task, model)
        return MaskedToken(step_task, model, mask_token, getattr(model, "mask_probability", 0.15))

    if mask_token is not None:
        raise InputError("A masked language model cannot learn responses. Use model=hf_causal_lm, or data.text.")
    has_decoder = "responses" in arguments_of(model)
    if encoding.get("seq2seq"):
        if not has_decoder:
            raise InputError(
                "data.seq2seq needs a model with forward(tokens, lengths, responses), such as hf_seq2seq. Remove it."
            )
        return DecodedResponse(step_task, model)
    if has_decoder:
        raise InputError("The model's forward takes responses, as a decoder does. Set data.seq2seq=true.")
    return ResponseToken(step_task, model)

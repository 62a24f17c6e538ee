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

_BY_TARGET = {"class": Classification, "multilabel": MultiLabel, "regression": Regression, "tokens": Task}
_BY_TARGET["segmentation"] = Segmentation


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
    if spec.target != "tokens":
        return Sequences(task, model, permute) if spec.sequential else task
    mask_token = getattr(model, "mask_token", None)
    if "conversation" in spec.encoding:
        if mask_token is not None:
            raise InputError("A masked language model cannot learn responses. Use model=hf_causal_lm, or data.text.")
        has_decoder = "responses" in arguments_of(model)
        if not spec.encoding.get("seq2seq"):
            if has_decoder:
                raise InputError("The model's forward takes responses, as a decoder does. Set data.seq2seq=true.")
            return ResponseToken(task, model)
        if not has_decoder:
            raise InputError(
                "data.seq2seq needs a model with forward(tokens, lengths, responses), such as hf_seq2seq. Remove it."
            )
        return DecodedResponse(task, model)
    if mask_token is not None:
        return MaskedToken(task, model, mask_token, getattr(model, "mask_probability", 0.15))
    return NextToken(task, model)

"""Recurrent models. They take time × batch × ..., and return their state beside one output for each step."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fl_experiments.data.dataset import Spec
from fl_experiments.errors import InputError
from fl_experiments.models.feedforward import convolutions

State = tuple[Tensor, ...]
"""Tensors with the batch on their second axis, as torch's recurrent layers have it."""


class Recurrent(nn.Module):
    """LSTM layers of any widths."""

    def __init__(self, inputs: int, hidden: Sequence[int], dropout: float) -> None:
        super().__init__()
        if not hidden:
            raise InputError("A recurrent model needs at least one layer. Set, for example, model.hidden=[64].")
        self.layers = nn.ModuleList(nn.LSTM(a, b) for a, b in pairwise([inputs, *hidden]))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        """The last layer's outputs, and the new state: the hidden and the cell state of each layer in turn."""
        new_state: State = ()
        for number, layer in enumerate(self.layers):
            before = None if state is None else state[2 * number : 2 * number + 2]
            x, after = layer(x, before)
            x = self.dropout(x)
            new_state += after
        return x, new_state


class Lstm(nn.Module):
    """Labels each step of vectors, of frames (through convolutions) or of tokens (through an embedding).

    Windows of a series come as batch × time × inputs, and it returns only the output of their last step.
    """

    def __init__(
        self,
        spec: Spec,
        hidden: Sequence[int],
        channels: Sequence[int] | None,
        embedding: int | None,
        norm: str,
        dropout: float,
    ) -> None:
        super().__init__()
        if not (spec.sequential or spec.is_forecast) or spec.target == "tokens":
            instead = "lstm_lm" if spec.sequential else "mlp"
            raise InputError(f"model=lstm needs labelled sequences, and this data has none. Use model={instead}.")
        if len(spec.shape) != 3 and (channels is not None or norm != "none"):
            raise InputError(
                "model.channels and model.norm shape the front for frames; this data has none. Remove them."
            )
        if embedding is not None and not spec.vocabulary:
            raise InputError("model.embedding applies to text, and this data has none. Remove it.")
        self.front: nn.Module = nn.Flatten()
        self.is_forecast = spec.is_forecast
        features = spec.shape[-1] if spec.is_forecast else math.prod(spec.shape)
        if spec.vocabulary:
            features = embedding or 64
            self.front = nn.Embedding(spec.vocabulary, features)
        elif len(spec.shape) == 3:
            widths = (16, 32) if channels is None else channels
            layers, features = convolutions(spec.shape, widths, norm, padded=True)
            if not features:
                raise InputError(
                    f"Frames of {list(spec.shape)} are too small for so many stages. Shorten model.channels."
                )
            self.front = nn.Sequential(layers | {"flatten": nn.Flatten()})
        self.recurrent = Recurrent(features, hidden, dropout)
        self.output = nn.Linear(hidden[-1], spec.outputs)

    def forward(self, x: Tensor, lengths: Tensor | None = None, state: State | None = None) -> Any:
        if self.is_forecast:
            hidden, _ = self.recurrent(x.transpose(0, 1), None)
            return self.output(hidden[-1])
        assert lengths is not None
        real = (torch.arange(len(x), device=x.device)[:, None] < lengths).flatten()
        steps = x.flatten(0, 1)
        if isinstance(self.front, nn.Sequential):  # padding must not enter BatchNorm's statistics
            positions = real.nonzero()[:, 0]
            encoded = self.front(steps.index_select(0, positions))
            features = encoded.new_zeros(len(real), encoded.shape[-1]).index_copy(0, positions, encoded)
        else:  # finding the real steps would be a host-device sync
            features = self.front(steps).where(real[:, None], 0)
        features = features.unflatten(0, x.shape[:2])
        hidden, state = self.recurrent(features, state)
        return self.output(hidden), state


class LstmLanguageModel(nn.Module):
    """An embedding, LSTM layers, a projection, and a decoder tied to the embedding."""

    sampling_rate = 0.0
    """The chance, in training, that a step is fed the model's own last prediction. The trainer sets it."""

    def __init__(self, spec: Spec, hidden: Sequence[int], embedding: int, dropout: float) -> None:
        super().__init__()
        if spec.target != "tokens":
            instead = "lstm" if spec.sequential else "mlp"
            if "words" in spec.encoding:
                instead += ", or model=hf_token_classifier"
            raise InputError(f"model=lstm_lm needs text without labels (data=text). For this data use model={instead}.")
        self.embedding = nn.Embedding(spec.vocabulary, embedding)
        nn.init.normal_(self.embedding.weight, std=embedding**-0.5)  # a variance of 1 would saturate the decoder
        self.recurrent = Recurrent(embedding, hidden, dropout)
        self.projection = nn.Linear(hidden[-1], embedding)
        self.decoder = nn.Linear(embedding, spec.vocabulary)
        self.decoder.weight = self.embedding.weight

    def forward(self, tokens: Tensor, state: State | None = None) -> tuple[Tensor, State | None]:
        if not (self.training and self.sampling_rate):
            return self._predict(tokens, state)
        feeds_prediction = torch.rand(tokens.shape, device=tokens.device) < self.sampling_rate
        outputs: list[Tensor] = []
        for step, truth in enumerate(tokens):
            fed = truth
            if outputs:
                predicted = outputs[-1][0].argmax(-1)
                fed = torch.where(feeds_prediction[step], predicted, truth)
            output, state = self._predict(fed[None], state)
            outputs.append(output)
        return torch.cat(outputs), state

    def _predict(self, tokens: Tensor, state: State | None) -> tuple[Tensor, State]:
        embedded = self.embedding(tokens) * self.embedding.embedding_dim**0.5
        hidden, after = self.recurrent(embedded, state)
        return self.decoder(self.projection(hidden)), after

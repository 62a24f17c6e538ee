"""The tasks on tokens. A row is a query: one line of text between its begin and end tokens."""

import math
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_experiments.core import randomness
from fl_experiments.core.loss import Columns
from fl_experiments.data.rows import Batch, Rows
from fl_experiments.errors import InputError
from fl_experiments.tasks.metrics import class_scores
from fl_experiments.tasks.sequences import STEPS, Sequences, select_steps, sum_by_row
from fl_experiments.tasks.task import Task
from fl_experiments.tasks.text_metrics import are_entity_tags, entity_f1


class NextToken(Sequences):
    """Predicts each token from those before it.

    The loss per query and the perplexity come from the plain log-likelihood, whatever the training loss is.
    """

    directions = dict.fromkeys(("loss_per_query", "perplexity"), "min")

    def __init__(self, step_task: Task, model: nn.Module) -> None:
        super().__init__(step_task, model)
        self.labels_per_step = True
        self.time_columns = ("x", "y")

    def units(self, rows: Rows) -> np.ndarray | None:
        return None if rows.lengths is None else rows.lengths - 1

    def prepare(self, batch: Batch, training: bool) -> Batch:
        return batch | {"x": batch["x"][:, :-1], "y": batch["x"][:, 1:], "length": batch["length"] - 1}

    def measure(self, output: Tensor, batch: Batch) -> Columns:
        logits, labels, mask = self.scored(output, batch)
        steps = mask.sum(1)
        return {
            "token_nll": F.cross_entropy(logits, labels["y"], reduction="none"),
            "queries": batch.get("ends", batch["length"] > 0),
            "correct": sum_by_row((logits.argmax(1) == labels["y"]).long(), mask),
            "judged": steps,
            STEPS: steps,
        }

    def metrics(self, columns: Columns) -> dict[str, float]:
        tokens = len(columns["token_nll"])
        queries = int(columns["queries"].sum())
        if not tokens or not queries:
            return {}
        total = float(columns["token_nll"].double().sum())
        overflows = total / tokens > math.log(sys.float_info.max)
        perplexity = math.inf if overflows else math.exp(total / tokens)
        return {"loss_per_query": total / queries, "perplexity": perplexity}


class ResponseToken(NextToken):
    """Instruction tuning: the loss and the metrics count only the tokens that a row marks as `in_response`."""

    def __init__(self, step_task: Task, model: nn.Module) -> None:
        super().__init__(step_task, model)
        self.time_columns = ("x", "y", "in_response")

    @property
    def may_skip(self) -> bool:
        return super().may_skip or self.recurrent  # a chunk of time may lie wholly in the prompt

    def prepare(self, batch: Batch, training: bool) -> Batch:
        return super().prepare(batch, training) | {"in_response": batch["in_response"][:, 1:]}

    def counted_steps(self, output: Tensor, batch: Batch) -> Tensor:
        return batch["in_response"]


class DecodedResponse(ResponseToken):
    """Instruction tuning of an encoder-decoder. The model gets the prompts, their lengths, and the responses."""

    def prepare(self, batch: Batch, training: bool) -> Batch:
        tokens = batch["x"]
        response_length = batch["in_response"].sum(1)
        prompt_length = batch["length"] - response_length
        time = torch.arange(max(int(response_length.max()), 1), device=tokens.device)
        positions = (prompt_length[:, None] + time).clamp(max=tokens.shape[1] - 1)
        responses = tokens.gather(1, positions)
        in_response = time < response_length[:, None]
        prompts = tokens.masked_fill(batch["in_response"], 0)[:, : int(prompt_length.max())]
        responses = responses.masked_fill(~in_response, 0)
        return batch | {"x": prompts, "length": prompt_length, "y": responses, "in_response": in_response}

    def forward(self, model: Callable[..., Any], batch: Batch) -> Tensor:
        responses = batch["y"].view(len(batch["x"]), -1)
        return self._logits(model(batch["x"], batch["length"], responses))


class MaskedToken(NextToken):
    """BERT's objective: of the chosen tokens 80% are masked, 10% replaced and 10% left.

    Evaluation chooses the same tokens every time.
    """

    random = True
    may_skip = True

    def __init__(self, step_task: Task, model: nn.Module, mask_token: int, probability: float) -> None:
        super().__init__(step_task, model)
        self.mask_token = mask_token
        self.probability = probability

    def units(self, rows: Rows) -> np.ndarray | None:
        return rows.lengths

    def prepare(self, batch: Batch, training: bool) -> Batch:
        tokens = batch["x"]
        choice, treatment, other = randomness.uniform(batch["key"], "mask", tokens.shape[1], 3).unbind(2)
        position = torch.arange(tokens.shape[1], device=tokens.device)
        is_inner = (position > 0) & (position < batch["length"][:, None] - 1)  # neither the begin nor the end token
        chosen = is_inner & (choice < self.probability)
        random_tokens = (other * self.spec.vocabulary).long()
        replacements = torch.where(treatment < 0.8, self.mask_token, random_tokens)
        corrupted = torch.where(chosen & (treatment < 0.9), replacements, tokens)
        return batch | {"x": corrupted, "y": tokens, "chosen": chosen}

    def scored(self, output: Tensor, batch: Batch) -> tuple[Tensor, Batch, Tensor]:
        return select_steps(output, batch["y"], batch["chosen"])


class WordLabels(Sequences):
    """A label for each word, which is scored at the token that a row marks as `labelled`."""

    directions: ClassVar[dict[str, str]] = {"entity_f1": "max"}

    def __init__(self, step_task: Task, model: nn.Module) -> None:
        super().__init__(step_task, model)
        self.time_columns = ("x", "y", "labelled")

    @property
    def may_skip(self) -> bool:
        return super().may_skip or self.recurrent  # a chunk of time may lie within one word

    def scored(self, output: Tensor, batch: Batch) -> tuple[Tensor, Batch, Tensor]:
        if output.dim() != 3:
            raise InputError(
                "Each word has a label, but the model gives one output for a text. Give one for each token."
            )
        return select_steps(output, batch["y"], batch["labelled"])

    def measure(self, output: Tensor, batch: Batch) -> Columns:
        logits, labels, mask = self.scored(output, batch)
        predicted = logits[:, : self.spec.outputs].argmax(1)
        counts = {"correct": sum_by_row((predicted == labels["y"]).long(), mask), "judged": mask.sum(1)}
        if "ends" in batch:  # a chunk of time may cut an entity in two
            return counts
        return counts | {"label": labels["y"], "predicted": predicted, STEPS: mask.sum(1)}

    def metrics(self, columns: Columns) -> dict[str, float]:
        if "label" not in columns:
            return {}
        label = columns["label"].numpy()
        predicted = columns["predicted"].numpy()
        if are_entity_tags(self.spec.names):
            return entity_f1(self.spec.names, label, predicted, columns[STEPS].numpy())
        return class_scores(label, predicted)

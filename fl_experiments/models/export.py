"""Writes a trained Hugging Face model so that transformers' Auto classes reproduce it, and checks that they do."""

import copy
import logging
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from fl_experiments.data.files.tokens import marks_of, most_tokens, own_marks, tokenize
from fl_experiments.data.rows import SequenceRows
from fl_experiments.models.loading import load_net

if TYPE_CHECKING:
    from fl_experiments.models.pretrained import Pretrained

log = logging.getLogger(__name__)

SHORT_TEXTS = ["a b c d e f, and that is the question.", "to be"]
TOLERANCE = 1e-3
"""As a share of the largest logit. Merging adapters into the weights changes the rounding."""
WARNING_FILE = "WARNING.txt"


def export_pretrained(model: "Pretrained", folder: Path) -> None:
    """Write the weights and the tokenizer. If they do not reproduce the model, say so in the log and in the folder."""
    was_training = model.training
    with torch.no_grad(), torch.random.fork_rng(devices=[]):  # loading a model draws random numbers
        _merged(model.net).save_pretrained(folder)
        _as_in_training(model).save_pretrained(folder)
        difference = _difference(model.eval(), folder)
    model.train(was_training)
    (folder / WARNING_FILE).unlink(missing_ok=True)
    if difference:
        message = f"does not reproduce the trained model: {difference}. Use predict or load_model on the run's folder."
        log.warning("%s %s", folder, message)
        (folder / WARNING_FILE).write_text(f"This export {message}\n", encoding="utf-8")


def _merged(net: Any) -> Any:
    """The plain transformers model, with any LoRA adapters added to a copy of its weights on the CPU."""
    if not hasattr(net, "merge_and_unload"):
        return net
    from peft.tuners.lora import LoraLayer

    owners = [id(tensor) for _, tensor in net.named_parameters(remove_duplicate=False)]
    adapted = {id(each) for layer in net.modules() if isinstance(layer, LoraLayer) for each in layer.parameters()}
    # A GPU may have no room for a second model. On the CPU, only the tensors that merging changes need a copy.
    on_cpu = {id(buffer): buffer.cpu() for buffer in net.buffers()} | {
        id(each): nn.Parameter(each.detach().to("cpu", copy=id(each) in adapted), each.requires_grad)
        for each in net.parameters()
    }
    net = copy.deepcopy(net, on_cpu)
    if any(owners.count(tensor) > 1 for tensor in adapted):
        _untie(net)  # or the output layer's adapter would change the embedding too, and the other way round
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")
        return net.merge_and_unload()


def _untie(net: nn.Module) -> None:
    """Give each layer its own copy of a tensor that several share, and keep loading from tying them again."""
    seen = set()
    for layer in net.modules():
        for name, tensor in list(layer.named_parameters(recurse=False)):
            if tensor in seen:
                setattr(layer, name, nn.Parameter(tensor.clone()))
            seen.add(tensor)
        if getattr(config := getattr(layer, "config", None), "tie_word_embeddings", False):
            setattr(config, "tie_word_embeddings", False)  # noqa: B010


def _as_in_training(model: "Pretrained") -> Any:
    """A copy of the tokenizer that marks, cuts and pads texts as training did."""
    tokenizer = copy.deepcopy(model.tokenizer)
    before, after = marks_of(tokenizer)
    if model.continues_text:
        after = own_marks(tokenizer)[1]
    if (before, after) != own_marks(tokenizer) and tokenizer.is_fast:
        tokenizer = _with_marks(tokenizer, before, after)
    limit = most_tokens(model.tokenizer)
    settings = {"model_max_length": min(model.max_length, limit), "padding_side": "right", "truncation_side": "right"}
    # Training gives no token types, which a model with an embedding for them takes as all 0.
    types = tokenizer("a").get("token_type_ids", [])
    if any(types) or not getattr(model.net.config, "type_vocab_size", 0):
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    vars(tokenizer).update(settings)
    tokenizer.init_kwargs.update(settings, base_max_length=limit)  # these are the settings that get saved
    return tokenizer


def _with_marks(tokenizer: Any, before: list[int], after: list[int]) -> Any:
    """The tokenizer in transformers' generic class, because a model's own class may set its marks anew on loading."""
    from tokenizers.processors import TemplateProcessing
    from transformers import PreTrainedTokenizerFast

    opening, closing = ([f"mark{token}" for token in side] for side in (before, after))
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=[*opening, "$A", *closing],
        pair=[*opening, "$A", *closing, "$B", *closing],
        special_tokens=[
            {"id": f"mark{token}", "ids": [token], "tokens": [tokenizer.convert_ids_to_tokens(token)]}
            for token in {*before, *after}
        ],
    )
    kept = ("chat_template", "clean_up_tokenization_spaces", "extra_special_tokens", "split_special_tokens")
    settings = tokenizer.special_tokens_map | {name: getattr(tokenizer, name) for name in kept}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, **settings)


def _difference(model: "Pretrained", folder: Path) -> str | None:
    """How the export differs from the model when it is opened on the CPU, or None if it does not."""
    import transformers

    device = next(model.parameters()).device
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        net, _ = load_net(model.auto_class, folder)
    except (OSError, ValueError, RuntimeError) as error:
        return f"transformers cannot open it ({' '.join(str(error).split())[:200]})"

    texts = [*SHORT_TEXTS, "to be or not " * min(model.max_length, 10_000)]  # the last is too long, and gets cut
    lengths, ids, _ = tokenize(texts, model.tokenizer_name, None, model.max_length, quiet=True)
    # A prompt has no end mark. No earlier logit depends on that mark, so the rest can be compared.
    compared = lengths - (len(marks_of(model.tokenizer)[1]) if model.continues_text else 0)
    for trained, count, text in zip(ids.split(lengths.tolist()), compared, texts, strict=True):
        found = tokenizer(text, truncation=True)["input_ids"]
        if (found[:count] if model.continues_text else found) != trained[:count].tolist():
            return "its tokenizer does not add the begin and end marks of training, or cuts a long text elsewhere"

    batch = SequenceRows(lengths, {"x": ids}).take(np.arange(len(SHORT_TEXTS)))
    expected = model(batch["x"].to(device), batch["length"].to(device)).cpu()
    logits = net(**tokenizer(SHORT_TEXTS, padding=True, truncation=True, return_tensors="pt")).logits
    if expected.dim() == 3:  # logits for each token, of which those of padding mean nothing
        expected, logits = (
            torch.cat([row[:count] for row, count in zip(each, compared, strict=False)]) for each in (expected, logits)
        )
    gap = (logits - expected).abs().max().item()
    return f"its logits differ by up to {gap:.3g}" if gap > TOLERANCE * expected.abs().max().item() else None

"""Matches the names in a saved state dict with a model's, through the prefixes that other trainers add."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fl_experiments.errors import InputError

_WRAPPERS = ((), ("_orig_mod",), ("_orig_mod", "module"))
"""The parts of a name to ignore, tried in this order. torch.compile adds the first, and DataParallel the second."""


def with_model_names(saved: Mapping[str, Tensor], model: Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
    """The tensors that were `saved` at `path`, under the names that they have in the state dict `model`.

    They may stand under one prefix, as a LightningModule's attribute `model` gives them `model.`. If no prefix yields
    the whole model, the nearest match is returned, for the caller to say what it lacks.
    """
    if saved.keys() == model.keys():
        return dict(saved)
    needed = len({id(tensor) for tensor in model.values()})  # a tied tensor needs one of its names only
    matches = list(_matches(saved, model))
    complete: dict[frozenset[str], _Match] = {}
    for match in matches:
        if match.covered == needed:
            complete.setdefault(match.used, match)
    if len(complete) > 1:
        prefixes = " and ".join(f"'{match.prefix}'" for match in list(complete.values())[:4])
        raise InputError(
            f"{path} is ambiguous: it holds the model's tensors more than once, under the prefixes {prefixes}. "
            "Save the state_dict() of the one that you mean by itself."
        )
    if not matches:
        return dict(saved)

    best = max(matches, key=lambda match: match.covered)
    unused = [name for name in saved if name not in best.new_names]
    if complete and unused:
        listed = ", ".join(unused[:4])
        if len(unused) > 4:
            listed += ", ..."
        print(f"Warning: Using the tensors under '{best.prefix}' in {path}, and not {listed}.", file=sys.stderr)
    return {new: saved[name] for name, new in best.new_names.items()}


class _Match(NamedTuple):
    """How the saved tensors under one prefix fit the model."""

    prefix: str
    new_names: dict[str, str]
    """For each saved name under the prefix, its name in the model, or its name without the prefix if it has none."""
    used: frozenset[str]
    """The saved names that the model has."""
    covered: int
    """How many of the model's distinct tensors they fill."""


def _matches(saved: Mapping[str, Tensor], model: Mapping[str, Tensor]) -> Iterator[_Match]:
    """Every way to match at least one tensor, starting with those that change the names least."""
    for ignored in _WRAPPERS:
        saved_names = _by_short_name(saved, ignored)
        model_names = _by_short_name(model, ignored)
        if len(saved_names) < len(saved) or len(model_names) < len(model):  # two names became one
            return
        for prefix, matched in _by_prefix(saved_names, model_names).items():
            new_names = {}
            for short, name in saved_names.items():
                if short.startswith(prefix):
                    rest = short.removeprefix(prefix)
                    new_names[name] = model_names.get(rest, rest)
            covered = len({id(model[name]) for name in matched.values()})
            yield _Match(prefix, new_names, frozenset(matched), covered)


def _by_short_name(names: Iterable[str], ignored: tuple[str, ...]) -> dict[str, str]:
    """Each name, by what is left of it without the ignored parts."""
    return {".".join(part for part in name.split(".") if part not in ignored): name for name in names}


def _by_prefix(saved_names: Mapping[str, str], model_names: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """For each prefix, shortest first: the saved names that are the prefix plus one of the model's names."""
    matches: dict[str, dict[str, str]] = defaultdict(dict)
    for short, name in saved_names.items():
        after_dots = [index + 1 for index, character in enumerate(short) if character == "."]
        for start in (0, *after_dots):
            if short[start:] in model_names:
                matches[short[:start]][name] = model_names[short[start:]]
    return {prefix: matches[prefix] for prefix in sorted(matches, key=len)}

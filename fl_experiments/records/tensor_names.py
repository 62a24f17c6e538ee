"""Matches the names in a saved state dict with a model's, through the prefixes that other trainers add."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import Tensor

from fl_experiments.errors import InputError

_WRAPPERS = ((), ("_orig_mod",), ("_orig_mod", "module"))
"""The parts of a name to ignore, tried in this order. torch.compile adds the first, and DataParallel the second."""


def with_model_names(saved: Mapping[str, Tensor], own: Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
    """The saved tensors under the names that they have in `own`, the model's state dict.

    They may stand under one prefix, as a LightningModule's attribute `model` gives them `model.`. If no prefix yields
    the whole model, the nearest match is returned, for the caller to say what it lacks.
    """
    if saved.keys() == own.keys():
        return dict(saved)
    whole = len({id(tensor) for tensor in own.values()})  # a tied tensor needs one of its names only
    nearest = dict(saved)
    most = 0
    complete: dict[frozenset[str], tuple[str, dict[str, str]]] = {}
    for ignored in _WRAPPERS:
        theirs, ours = _shortened(saved, ignored), _shortened(own, ignored)
        if len(theirs) < len(saved) or len(ours) < len(own):  # two names became one
            break
        for prefix, matched in _by_prefix(theirs, ours).items():
            inside = {name: short.removeprefix(prefix) for short, name in theirs.items() if short.startswith(prefix)}
            renamed = {name: ours.get(short, short) for name, short in inside.items()}
            found = len({id(own[name]) for name in matched.values()})
            if found == whole:
                complete.setdefault(frozenset(matched), (prefix, renamed))
            if found > most:
                nearest = {new: saved[name] for name, new in renamed.items()}
                most = found
    if len(complete) > 1:
        prefixes = " and ".join(f"'{prefix}'" for prefix, _ in list(complete.values())[:4])
        raise InputError(
            f"{path} is ambiguous: it holds the model's tensors more than once, under the prefixes {prefixes}. "
            "Save the state_dict() of the one that you mean by itself."
        )
    for prefix, renamed in complete.values():
        if unused := [name for name in saved if name not in renamed]:
            listed = ", ".join(unused[:4]) + ", ..." * (len(unused) > 4)
            print(f"Warning: Using the tensors under '{prefix}' in {path}, and not {listed}.", file=sys.stderr)
    return nearest


def _shortened(names: Iterable[str], ignored: tuple[str, ...]) -> dict[str, str]:
    """Each name, by what is left of it without the ignored parts."""
    return {".".join(part for part in name.split(".") if part not in ignored): name for name in names}


def _by_prefix(theirs: Mapping[str, str], ours: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """For each prefix, shortest first: the saved names that are the prefix plus one of the model's names."""
    matches: dict[str, dict[str, str]] = defaultdict(dict)
    for short, name in theirs.items():
        for start in (0, *(index + 1 for index, character in enumerate(short) if character == ".")):
            if short[start:] in ours:
                matches[short[:start]][name] = ours[short[start:]]
    return {prefix: matches[prefix] for prefix in sorted(matches, key=len)}

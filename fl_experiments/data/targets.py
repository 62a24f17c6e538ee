"""What labels mean: which task they imply, and which output each class gets."""

import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fl_experiments.data.dataset import LEFT_OUT
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.quoting import brief, listed, quoted, suggest_cell
from fl_experiments.data.files.tables.table import look_of, lookalikes
from fl_experiments.data.keys import LabelKeys
from fl_experiments.data.private import not_private
from fl_experiments.errors import InputError, no_effect, suggest

log = logging.getLogger(__name__)

Coded = tuple[list[str], np.ndarray]
"""A column of labels: its distinct texts, and each row's position among them."""
TASKS = ("class", "multilabel", "regression")
FEW_CLASSES = 20
"""More different whole numbers are taken for classes only if the user says so."""


def given_task(keys: LabelKeys) -> str | None:
    """The task that the user set, or that a map of labels implies; else None."""
    if keys.task is None:
        return None if keys.label_map is None else "class"
    if keys.task not in TASKS:
        raise InputError(f"data.task: '{keys.task}' is unknown. {suggest(keys.task, TASKS)}")
    return keys.task


def refuse_class_keys(keys: LabelKeys, task: str) -> None:
    """Refuse the keys about classes for labels that are numbers to predict, or columns of flags."""
    for key in ("label_map", "new_classes"):
        if getattr(keys, key) != getattr(LabelKeys, key):
            raise no_effect(f"data.{key}", f"the labels are read as {task} targets, not as names of classes")


def is_one_hot(labels: np.ndarray) -> np.ndarray:
    """Whether each row of rows × columns has a single 1 among zeros."""
    return np.isin(labels, (0, 1)).all(axis=1) & ((labels == 1).sum(axis=1) == 1)


def infer_task(labels: np.ndarray, place: object, key: str = "data.task") -> str:
    """The task that training labels of rows × columns imply: class, multilabel or regression.

    The rule is the same for every source, so it ignores whether whole numbers are stored as integers or as floats.
    `place` and `key` are for the message about labels that could be either classes or counts.
    """
    if labels.shape[1] != 1:
        if is_one_hot(labels).all():
            return "class"
        return "multilabel" if np.isin(labels, (0, 1)).all() else "regression"
    if labels.dtype.kind not in "iuf":
        return "class"
    levels = np.unique(labels[np.isfinite(labels)])
    if not len(levels) or (levels != levels.round()).any():
        return "regression"
    look_like_codes = np.abs(levels).max() <= FEW_CLASSES or len(levels) <= max(2, len(labels) / 2)
    if len(levels) <= FEW_CLASSES and look_like_codes:
        return "class"
    raise InputError(
        f"{place}: the labels are {len(levels):,} different whole numbers. If they are classes, set {key}=class. If "
        f"they count or measure something, set {key}=regression."
    )


def spellings(names: Sequence[str], keys: LabelKeys, kind: str, place: object) -> dict[str, str]:
    """The merged spelling of each name that differs from another only in letter case, spacing or a full stop."""
    if keys.lookalikes == "keep" or not (alike := lookalikes(sorted(set(names)))):
        return {}
    if keys.lookalikes == "refuse":
        raise InputError(
            f"{place}: the {kind} {brief(alike)} differ only in letter case, spacing or a full stop. If they mean the "
            "same, set data.lookalikes=merge. If they do not, set data.lookalikes=keep."
        )
    merged = {look_of(name): name for name in alike}  # the last one has the fewest capitals
    return {name: merged[look_of(name)] for name in alike}


def announce_labels(what: str, task: str, names: Sequence[str], outputs: int, keys: LabelKeys) -> None:
    """Log how the labels were read."""
    origin = "" if keys.task else " (inferred)"
    examples = f" ({brief(names)})" if names else ""
    log.info("%s: task=%s%s, %d outputs%s.", what, task, origin, outputs, examples)


def numbers_in_order(names: list[str]) -> list[str]:
    """Whole numbers by their value; any other names as they are."""
    return sorted(names, key=int) if all(re.fullmatch(r"-?\d{1,18}", name) for name in names) else names


def number_classes(
    parts: Sequence[Coded], keys: LabelKeys, order: Callable[[list[str]], list[str]], place: Callable[[int, int], str]
) -> tuple[tuple[str, ...], list[np.ndarray]]:
    """The names of the classes, and each part's labels as positions among them, or as `LEFT_OUT`.

    Args:
        parts: The training labels, which decide the classes, and then those of the validation and test rows.
        keys: They may map labels, and say what becomes of a class that training lacks.
        order: Takes the sorted training classes, and gives the names of the outputs.
        place: Takes the number of a part and a position in it, and names the file and the row.
    """
    renamed = _label_map(keys.label_map, [label for labels, _ in parts for label in labels])
    classes = [[renamed.get(label, label) for label in labels] for labels, _ in parts]
    merged = spellings([name for name in classes[0] if name is not None], keys, "labels", place(0, 0))
    classes = [[name and merged.get(name, name) for name in names] for names in classes]
    trained = sorted({name for name in classes[0] if name is not None})
    check_limit(len(trained), "classes", place(0, 0), "Check data.label, or set data.task=regression.")
    if not trained:
        raise InputError(f"{place(0, 0)}: no label is left to train on. Check data.label and data.label_map.")
    number = {name: position for position, name in enumerate(order(trained))}
    looks = [look_of(name) for name in number] if len(parts) > 1 else []
    numbered = []
    for part, (names, (_, codes)) in enumerate(zip(classes, parts, strict=True)):
        untrained: dict[str | None, int] = {None: LEFT_OUT}
        for name in sorted({name for name in names if name is not None and name not in number}):
            rows = np.flatnonzero(np.isin(codes, [code for code, other in enumerate(names) if other == name]))
            if looks.count(look_of(name)) == 1:
                untrained[name] = looks.index(look_of(name))
                meant = quoted([*number][untrained[name]])
                log.warning("%s: the label %s is read as %s.", place(part, rows[0]), quoted(name), meant)
            else:
                untrained[name] = _new_class(name, number, len(rows), place(part, rows[0]), keys.new_classes)
        numbers = [untrained[name] if name in untrained else number[name or ""] for name in names]
        numbered.append(np.array(numbers, np.int64)[codes])
    if dropped := [label for label, name in renamed.items() if name is None]:
        log.info("The labels %s are left out, as data.label_map says.", listed(dropped))
    return tuple(number), numbered


def _new_class(name: str, number: dict[str, int], count: int, place: str, choice: str) -> int:
    """The number of a class that the training rows lack. With `choice="add"`, it is added to `number`."""
    if choice == "refuse":
        raise InputError(
            f"{place}: the label {quoted(name)} is outside the model's range, since the training rows have only "
            f"{brief([*number])}. Set data.new_classes=add to score such rows as mistakes, or data.new_classes=skip "
            "to leave them out, or merge the label into a class with data.label_map."
        )
    fate = "are left out" if choice == "skip" else "get an output that no row trains"
    log.warning("%s: training has no class %s. Its %d rows %s.", place, quoted(name), count, fate)
    return LEFT_OUT if choice == "skip" else number.setdefault(name, len(number))


def _label_map(given: Any, labels: list[str]) -> dict[str, str | None]:
    """`data.label_map` as each label's new name, or None for a label whose rows are left out."""
    if given is None:
        return {}
    with suppress(TypeError, ValueError):
        given = json.loads(given)  # A config holds it as JSON text.
    if not isinstance(given, Mapping) or any(isinstance(each, Mapping) for each in given.values()):
        raise InputError("data.label_map must be {OLD:NEW,...} or {NEW:[OLD,OLD],...}, such as {ill:[1,2,3,4]}.")
    renamed: dict[str, str | None] = {}
    for key, value in given.items():
        pairs = [(old, key) for old in value] if isinstance(value, list | tuple) else [(key, value)]
        for old, new in pairs:
            label = _as_label(old)
            if label not in labels:
                raise InputError(
                    f"data.label_map names '{label}', which is no label. {suggest_cell(label, sorted({*labels}))}"
                )
            if label in renamed:
                raise InputError(f"data.label_map names the label '{label}' twice. Remove one.")
            renamed[label] = None if new is None else _as_label(new)
    return renamed


def _as_label(value: object) -> str:
    """A value of the config, spelled as the readers spell a label."""
    if isinstance(value, bool):
        return str(value).lower()
    return re.sub(r"^(-?\d+)\.0$", r"\1", str(value))


def require_two_classes(names: Sequence[str], labels: np.ndarray, place: object) -> None:
    """Refuse training labels that are all the same."""
    kept = labels[labels != LEFT_OUT]
    if kept.min() == kept.max():
        raise InputError(f"{place}: every label is {quoted(names[kept[0]])}. Training needs at least two classes.")


def standardised(y: np.ndarray, fitted_on: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
    """Regression targets, scaled by the rows × outputs in `fitted_on`; and the fields of `Spec` that undo it."""
    if not len(fitted_on):
        raise not_private(
            "the mean and deviation of the regression targets",
            "Scale the targets yourself by public values, and set data.scale_targets=false",
        )
    columns = [column.astype(np.float64) for column in fitted_on.T]
    shift = np.array([column.mean() for column in columns])
    scale = np.array([column.std() if np.ptp(column) > 0 else 1.0 for column in columns])
    undo = {"target_shift": tuple(shift.tolist()), "target_scale": tuple(scale.tolist())}
    return ((y - shift) / scale).astype(np.float32), undo

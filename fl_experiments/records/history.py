"""Reads metrics.jsonl, for a report or for a resumed run, also where some lines are damaged."""

import codecs
import itertools
import json
import logging
from pathlib import Path
from typing import Any

from fl_experiments.records.storage import retried

log = logging.getLogger(__name__)


def read_rounds(path: Path) -> list[dict[str, Any]]:
    """The metrics of each readable round, with its number under `round`. Damaged lines are warned of."""
    rounds = [_parsed(line) for line in _lines(path)]
    if damaged := rounds[:-1].count(None):  # a kill can tear the last line, which is no damage
        log.warning("%s has %d damaged line%s. The curves lack those rounds.", path, damaged, "s" * (damaged > 1))
    return [metrics for metrics in rounds if metrics]


def rounds_up_to(path: Path, last: int) -> bytes:
    """Every readable line of the rounds 1 to `last`. A damaged file is renamed, and lost rounds are warned of."""
    if last == 0:
        return b""
    lines = _lines(path)
    rounds = [metrics["round"] if (metrics := _parsed(line)) else None for line in lines]
    kept = {round: line for round, line in zip(rounds, lines, strict=True) if round is not None and round <= last}
    lost = [round for round in range(1, last + 1) if round not in kept]
    problems = []
    if lost:
        listed = ", ".join(map(str, lost[:10])) + ", ..." * (len(lost) > 10)
        problems.append(f"{path} has lost {len(lost)} of its {last} rounds ({listed}). The training is not affected.")
    # A kill can tear the last line. That is no damage, since its round comes after the checkpoint.
    if None in (rounds if lost else rounds[:-1]):
        names = (path.with_suffix(f".damaged{f'-{number}' * (number > 1)}.jsonl") for number in itertools.count(1))
        original = next(name for name in names if not name.exists())
        retried(original, lambda: path.rename(original))
        problems.append(f"{path.name} has damaged lines, which are left out. The original is kept as {original}.")
    if problems:
        log.warning("%s", " ".join(problems))
    return "".join(f"{kept[round]}\n" for round in sorted(kept)).encode()


def _lines(path: Path) -> list[str]:
    """The lines that are not blank. A file that cannot be read counts as one damaged line."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return []
    except OSError:
        return [""]
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    return [line.strip() for line in content.decode(encoding, errors="replace").splitlines() if line.strip()]


def _parsed(line: str) -> dict[str, Any] | None:
    """The metrics on a line, or None if the line is damaged."""
    try:
        round = (metrics := json.loads(line))["round"]
    except (ValueError, KeyError, TypeError):
        return None
    return metrics if isinstance(round, int) and "\N{REPLACEMENT CHARACTER}" not in line else None

"""Reads metrics.jsonl, for a report or for a resumed run, also where some lines are damaged."""

import codecs
import itertools
import json
import logging
from pathlib import Path
from typing import Any

from fl_experiments.records.storage import retry_write

log = logging.getLogger(__name__)


def read_rounds(path: Path) -> list[dict[str, Any]]:
    """The metrics of each readable round, with its number under `round`. Logs a warning if lines are damaged."""
    rounds = [_parse_line(line) for line in _read_lines(path)]
    if damaged := rounds[:-1].count(None):  # a killed run may leave its last line incomplete, which is no damage
        lines = "line" if damaged == 1 else "lines"
        log.warning("%s has %d damaged %s. The curves lack those rounds.", path, damaged, lines)
    return [metrics for metrics in rounds if metrics]


def rounds_up_to(path: Path, last: int) -> bytes:
    """Every readable line of the rounds 1 to `last`. Renames a damaged file, and logs a warning if rounds are lost."""
    if last == 0:
        return b""
    lines = _read_lines(path)
    rounds = [_parse_line(line) for line in lines]
    kept = {}
    for metrics, line in zip(rounds, lines, strict=True):
        if metrics and metrics["round"] <= last:
            kept[metrics["round"]] = line

    problems = []
    if lost := [round for round in range(1, last + 1) if round not in kept]:
        listed = ", ".join(map(str, lost[:10]))
        if len(lost) > 10:
            listed += ", ..."
        problems.append(f"{path} has lost {len(lost)} of its {last} rounds ({listed}). The training is not affected.")
    # A killed run may leave its last line incomplete. That is no damage if its round comes after the checkpoint.
    if None in (rounds if lost else rounds[:-1]):
        backup = _move_aside(path)
        problems.append(f"{path.name} has damaged lines, which are left out. The original is kept as {backup}.")
    if problems:
        log.warning("%s", " ".join(problems))
    return "".join(f"{kept[round]}\n" for round in sorted(kept)).encode()


def _move_aside(path: Path) -> Path:
    """Give a damaged file a name that is not in use, and return its new path."""
    backup = path.with_suffix(".damaged.jsonl")
    numbers = itertools.count(2)
    while backup.exists():
        backup = path.with_suffix(f".damaged-{next(numbers)}.jsonl")
    retry_write(backup, lambda: path.rename(backup))
    return backup


def _read_lines(path: Path) -> list[str]:
    """The lines that are not blank. A file that cannot be read counts as one damaged line."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return []
    except OSError:
        return [""]
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    return [line.strip() for line in content.decode(encoding, errors="replace").splitlines() if line.strip()]


def _parse_line(line: str) -> dict[str, Any] | None:
    """The metrics on a line, or None if the line is damaged."""
    try:
        metrics = json.loads(line)
        has_round = isinstance(metrics["round"], int)
    except (ValueError, KeyError, TypeError):
        return None
    return metrics if has_round and "\N{REPLACEMENT CHARACTER}" not in line else None

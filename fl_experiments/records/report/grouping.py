"""Tell which runs are seeds of one setting, and which keys tell the settings apart."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from fl_experiments.records.results import StoredRun

PATHS = ("data.path", "data.test_path")
MOVABLE = (*PATHS, "data.val_path", "data.server_path", "data.fit_path")
"""The keys that name files. The data may move, since a run's fingerprint shows whether it is still the same."""
HARMLESS = ("device.index", "device.threads", "engine.block", "checkpoint.share_frozen", "device.deterministic")
"""Keys that change a result by rounding at most."""
READING = (
    "data.allow_repeats",
    "data.public",
    "data.lookalikes",
    "data.marks",
    "data.missing_labels",
    "data.quotes",
    "data.task",
    "data.scale_targets",
    "data.encoding",
)
"""Keys that state what a reader guessed before format 3. A command for the same data may need them today."""
CONTENT = "data.content"
"""A key that is added to the settings of runs which differ in nothing but the content of their data."""


def group_seeds(runs: Iterable[StoredRun]) -> tuple[list[list[StoredRun]], list[str]]:
    """Groups of runs that differ in their seed alone, and warnings about what is left out or does not match."""
    runs = list(runs)
    warnings = [f"{run.folder} is left out: it has recorded no settings." for run in runs if not run.settings]
    runs, data_warnings = _separate_changed_data(_unify_harmless_keys([run for run in runs if run.settings]))
    groups: dict[str, dict[Any, StoredRun]] = {}
    for run in runs:
        by_seed = groups.setdefault(json.dumps(run.seedless_settings, sort_keys=True), {})
        earlier = by_seed.setdefault(run.seed, run)
        if earlier is not run:
            # A second attempt replaces one that gave no outcome; it cannot erase a divergence.
            kept, dropped = (earlier, run) if earlier.status in ("finished", "diverged") else (run, earlier)
            by_seed[run.seed] = kept
            warnings.append(f"{dropped.folder} is left out: it has the same settings and seed as {kept.folder}.")
    grouped = [list(by_seed.values()) for by_seed in groups.values()]
    return grouped, [*warnings, *data_warnings, *_changed_code(runs), *_unknown_code(grouped)]


def distinguishing_keys(groups: Sequence[Sequence[StoredRun]]) -> tuple[list[str], list[str]]:
    """The swept keys, with as few more as tell the groups apart; and the other keys that differ as well."""
    configs = [group[0].seedless_settings for group in groups]

    def count_distinct(*keys: str) -> int:
        return len({tuple(repr(config.get(key, ...)) for key in keys) for config in configs})

    known = dict.fromkeys(key for config in configs for key in config)
    varying = [key for key in known if count_distinct(key) > 1]
    sweeps = sorted(dict.fromkeys(tuple(run.swept) for group in groups for run in group), key=len, reverse=True)
    swept = dict.fromkeys(key for keys in sweeps for key in keys)
    eligible = known if len(sweeps) == 1 else varying
    chosen = [key for key in swept if key in eligible]
    while (so_far := count_distinct(*chosen)) < len(groups):
        helpful = outermost([key for key in varying if count_distinct(*chosen, key) > so_far])
        chosen.append(max(helpful, key=lambda key: (count_distinct(*chosen, key), -key.count("."))))
    return chosen, [key for key in varying if key not in chosen]


def outermost(keys: Sequence[str]) -> list[str]:
    """The keys that lie in none of the others: `algo` says more than `algo.mu`."""
    return [key for key in keys if not any(key.startswith(f"{other}.") for other in keys)]


def _content(run: StoredRun) -> str:
    """The data's part of the fingerprint; empty if the run failed before it read the data."""
    return (run.result.get("fingerprint") or "").rpartition("-")[0]


def _paths(run: StoredRun) -> tuple[tuple[str, str], ...]:
    return tuple((key, run.settings[key]) for key in MOVABLE if isinstance(run.settings.get(key), str))


def _data_keys(run: StoredRun) -> str:
    return repr(sorted(item for item in run.settings.items() if item[0].partition(".")[0] in ("data", "task")))


def _unify_harmless_keys(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """Give runs the same value of a key whose values make no difference to them, unless a sweep compares its values."""
    swept = {key for run in runs for key in run.swept}
    first = {key: run.settings[key] for run in reversed(runs) for key in HARMLESS if key in run.settings}
    stated = {_content(run): run.settings for run in runs if "began_in_format" in run.result and _content(run)}
    joined = []
    for run in _unify_paths(runs):
        same = {key: value for key, value in first.items() if key in run.settings}
        if "server_fraction" in run.result:  # an algorithm's default share equals one that is stated
            same["data.server_fraction"] = run.result["server_fraction"]
        if "began_in_format" not in run.result:
            same |= {key: value for key, value in stated.get(_content(run), {}).items() if key in READING}
        changed = {
            key: value for key, value in same.items() if key not in swept and run.settings.get(key, ...) != value
        }
        joined.append(replace(run, settings=run.settings | changed) if changed else run)
    return joined


def _unify_paths(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """Give runs with equal data the path of the first of them, unless a sweep set out to compare the paths."""
    movable = [run for run in runs if _paths(run) and not set(MOVABLE) & set(run.swept)]
    first_paths: dict[str, dict[str, str]] = {}
    moved_to = {}
    for run in filter(_content, movable):
        moved_to[_paths(run)] = first_paths.setdefault(_content(run), dict(_paths(run)))
    new_paths = {run: first_paths.get(_content(run)) or moved_to.get(_paths(run), {}) for run in movable}
    return [replace(run, settings=run.settings | new_paths[run]) if new_paths.get(run) else run for run in runs]


def _separate_changed_data(runs: Sequence[StoredRun]) -> tuple[list[StoredRun], list[str]]:
    """Warn of runs whose data keys agree while the data does not. If that holds within a seed, keep them apart."""
    by_keys: dict[str, list[StoredRun]] = {}
    for run in filter(_content, runs):
        by_keys.setdefault(_data_keys(run), []).append(run)
    warnings = []
    apart = set()
    for alike in by_keys.values():
        first = alike[0]
        if other := next((run for run in alike if _content(run) != _content(first)), None):
            differs_within_seed = len({(run.seed, _content(run)) for run in alike}) > len({run.seed for run in alike})
            if differs_within_seed:
                apart.update(alike)
                outcome = f"They are kept apart by {CONTENT}"
            else:
                outcome = "Their seeds differ, and are averaged as usual"
            warnings.append(
                f"{first.folder} and {other.folder} name the same data, but its content differs. {outcome}."
            )
    marked = [
        replace(run, settings=run.settings | {CONTENT: _content(run)[:8]}) if run in apart else run for run in runs
    ]
    return marked, warnings


def _changed_code(runs: Sequence[StoredRun]) -> Iterator[str]:
    versions: dict[str, dict[str, StoredRun]] = {}
    for run in runs:
        for module, digest in run.section("code").items():
            versions.setdefault(module, {}).setdefault(digest, run)
    for module, users in versions.items():
        first, *others = users.values()
        if others:
            yield f"The code of {module} differs between {first.folder} and {others[0].folder}."


def _unknown_code(groups: Sequence[Sequence[StoredRun]]) -> Iterator[str]:
    for group in groups:
        modules = sorted({module for run in group for module in run.section("code")})
        unrecorded = [run for run in group if run.status == "finished" and "code" not in run.result]
        if modules and unrecorded:
            names = ", ".join(modules)
            yield f"{unrecorded[0].folder} has no record of its code, so {names} may differ between its seeds."

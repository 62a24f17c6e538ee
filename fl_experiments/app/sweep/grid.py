"""A sweep's overrides as named jobs."""

import hashlib
import itertools
import json
import logging
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hydra.core.override_parser.types import Override

from fl_experiments.app.config import checks
from fl_experiments.app.config.composer import Composer, as_line, parse, target_key
from fl_experiments.app.config.job import Job
from fl_experiments.errors import InputError, no_effect

log = logging.getLogger(__name__)

LONGEST_NAME = 80
MOST_JOBS = 100_000


class _Point(NamedTuple):
    job: Job
    overrides: list[Override]
    """Those that have an effect in it."""
    idle: dict[str, str]
    """What a file set to no effect, with the reasons."""


def sweep_jobs(composer: Composer, overrides: Sequence[Override]) -> dict[str, Job]:
    """Every distinct config once, by its folder's name. A key applies only to the jobs in which it has an effect."""
    by_key = {override.get_key_element(): override for override in overrides}
    swept = [target_key(override) for override in by_key.values() if override.is_sweep_override()]
    points, left_out = _points(composer, [_values(override) for override in by_key.values()])
    _require_some_effect(points, left_out)
    named: dict[str, Job] = {}
    for index, (job, kept, _) in enumerate(points):
        values = swept_values(kept, swept)
        name = folder_name(values, swept)
        taken = name.lower() in map(str.lower, named)  # some file systems ignore case
        named[f"{name}-{_digest(values)}" if taken else name] = replace(job, sweep={"index": index, "keys": swept})
    return named


def _points(composer: Composer, axes: Sequence[Sequence[Override]]) -> tuple[list[_Point], dict[str, InputError]]:
    """The grid's distinct points, and for each key that some of them left out, why."""
    if (count := math.prod(map(len, axes))) > MOST_JOBS:
        raise InputError(f"This sweep has {count:,} combinations, and the limit is {MOST_JOBS:,}. Sweep fewer values.")
    found: dict[tuple[str, ...], _Point] = {}
    left_out: dict[str, InputError] = {}
    for combination in itertools.product(*axes):
        kept = list(combination)
        for override in combination:
            if not composer.shapes(override) and not composer.has_key(combination, override.key_or_group):
                kept.remove(override)
                if target_key(override) not in left_out:
                    left_out[target_key(override)] = composer.no_such_key(combination, override.key_or_group)
        while (lines := tuple(map(as_line, kept))) not in found:
            job = composer.job(composer.compose(kept))
            unused = checks.unused_keys(job.config)
            idle = {target_key(each): why for each in kept if (why := checks.reason_unused(target_key(each), unused))}
            if not idle:
                found[lines] = _Point(job, kept, composer.idle_settings(job, kept))
            left_out |= {key: no_effect(key, why) for key, why in idle.items()}
            kept = [each for each in kept if target_key(each) not in idle]
    distinct: dict[str, _Point] = {}
    for point in found.values():
        distinct.setdefault(json.dumps(point.job.config, sort_keys=True), point)
    return list(distinct.values()), left_out


def _require_some_effect(points: Sequence[_Point], left_out: Mapping[str, InputError]) -> None:
    uses = Counter(target_key(override) for point in points for override in point.overrides)
    for key, error in left_out.items():
        if not uses[key]:
            raise error
        log.info("%s applies to %d of the %d jobs", key, uses[key], len(points))
    for key, idle_in in Counter(key for point in points for key in point.idle).items():
        if idle_in == len(points):
            raise no_effect(key, points[0].idle[key])
        log.info("%s applies to %d of the %d jobs", key, len(points) - idle_in, len(points))


def swept_values(overrides: Sequence[Override], swept: Sequence[str]) -> dict[str, str]:
    return {target_key(each): each.get_value_element_as_str() for each in overrides if target_key(each) in swept}


def folder_name(values: Mapping[str, str], swept: Sequence[str]) -> str:
    """Such as `algo-fedprox_mu-0.1_seed-0`. What does not fit is cut, and a hash keeps the name distinct."""
    endings = Counter(key.rpartition(".")[2] for key in swept)
    short = {key: ending if endings[ending := key.rpartition(".")[2]] == 1 else key for key in values}
    whole = "_".join(f"{short[key]}-{value}" for key, value in values.items()) or "job"
    parts = (
        f"{short[key]}-{re.sub(r'[^A-Za-z0-9._-]+', '-', value).strip('-.')[:40]}" for key, value in values.items()
    )
    name = re.sub(r"[^A-Za-z0-9._-]", "-", "_".join(parts))[:LONGEST_NAME] or "job"
    return name if name == whole else f"{name.rstrip('-_')}-{_digest(values)}"


def _digest(values: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:8]


def _values(override: Override) -> list[Override]:
    if not override.is_sweep_override():
        return [override]
    if override.is_hydra_override() or not override.is_discrete_sweep():
        raise InputError(
            f"{as_line(override)} cannot be swept on a grid. List the values of a config key, or search an interval "
            "with hydra/sweeper=optuna."
        )
    return parse([f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()])

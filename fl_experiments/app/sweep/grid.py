"""From a sweep's overrides to its jobs, each with the name of its folder."""

import hashlib
import itertools
import json
import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fl_experiments.app.config import hydra_keys
from fl_experiments.app.config.composer import Composer, DictConfig, Override, as_line, target_key
from fl_experiments.app.config.job import Job, is_setting
from fl_experiments.app.config.overrides import count_values, each_value, without_glob, without_swept
from fl_experiments.app.config.unused import reason_unused, unused_keys
from fl_experiments.app.sweep.folders import JobFolders
from fl_experiments.errors import InputError, no_effect

log = logging.getLogger(__name__)

MOST_JOBS = 100_000


class _GridPoint(NamedTuple):
    """One distinct job of the grid."""

    name: str
    """The name of its folder."""
    job: Job
    overrides: list[Override]
    """The overrides that have an effect in this job."""
    idle: dict[str, str]
    """The keys that a config file set although they have no effect in this job, with the reasons."""


def sweep_root(composer: Composer, overrides: Sequence[Override]) -> DictConfig:
    """The config without the swept values. Its `hydra` section says how and where the sweep runs."""
    for override in overrides:
        if override.is_sweep_override() and override.is_hydra_override():
            raise InputError(f"{as_line(override)} cannot be swept, since Hydra's keys hold for the whole sweep.")
    fixed = without_swept(overrides)
    lacking = composer.lacking(fixed)
    root = composer.compose([each for each in fixed if each not in lacking])
    hydra_keys.describe_job(root, overrides)
    root.hydra.mode = "MULTIRUN"
    for key in ("num", "id"):
        if key in root.hydra.job:
            raise no_effect(f"hydra.job.{key}", "a sweep numbers its jobs")
    return root


def without_globs(composer: Composer, overrides: Sequence[Override]) -> list[Override]:
    """The overrides, with each glob() replaced by the options that it matches."""
    return [without_glob(each, partial(composer.options, overrides=overrides)) for each in overrides]


def sweep_jobs(composer: Composer, overrides: Sequence[Override], root: DictConfig | None = None) -> dict[str, Job]:
    """Every distinct config once, by its folder's name. A key applies only to the jobs in which it has an effect.

    `root` is the `sweep_root` of these overrides, if the caller has it.
    """
    axes = _axes(without_globs(composer, overrides))
    require_few_jobs(axes)
    if root is None:
        root = sweep_root(composer, overrides)
    grid = _Grid(composer, root, axes)
    for combination in itertools.product(*map(each_value, axes)):
        grid.add(combination)
    _require_some_effect(list(grid.points.values()), grid.left_out)
    for note, count in Counter(note for point in grid.points.values() for note in point.job.notes).items():
        log.info("%s (%d of the %d jobs)", note, count, len(grid.points))
    return {name: point.job for name, point in grid.points.items()}


def _axes(overrides: Sequence[Override]) -> list[Override]:
    """One override for each key. As in Hydra, a key given twice keeps its first place and takes its last values."""
    return list({each.get_key_element(): each for each in overrides}.values())


def require_few_jobs(overrides: Sequence[Override]) -> None:
    """Refuse a grid of more than MOST_JOBS combinations, without listing them."""
    axes = _axes(overrides)
    counts = [count_values(each) for each in axes]
    if (total := math.prod(counts)) > MOST_JOBS:
        sizes = ", ".join(f"{target_key(axis)} has {n:,} values" for axis, n in zip(axes, counts, strict=True) if n > 1)
        raise InputError(
            f"This sweep has {total:,} combinations ({sizes}), and the limit is {MOST_JOBS:,}. Sweep fewer values."
        )


class _Grid:
    """Collects the distinct jobs among a sweep's combinations of values."""

    def __init__(self, composer: Composer, root: DictConfig, axes: Sequence[Override]) -> None:
        self.composer = composer
        self.root = root
        self.swept = list(dict.fromkeys(target_key(each) for each in axes if each.is_sweep_override()))
        self.folders = JobFolders(composer, self.swept)
        self.folder = composer.destination(root, "sweep").path
        fixed = [each for each in axes if not each.is_sweep_override() and not each.is_hydra_override()]
        lines = sorted(as_line(each) for each in fixed if is_setting(target_key(each)))
        self.sweep_info = {"keys": self.swept, "fixed": hashlib.sha256(json.dumps(lines).encode()).hexdigest()[:8]}
        self.shared = hydra_keys.whole_sweep_settings(root)
        self.points: dict[str, _GridPoint] = {}
        self.left_out: dict[str, InputError] = {}
        """For each key that some jobs leave out, the error to raise if all of them do."""
        self._seen_overrides: set[tuple[str, ...]] = set()
        self._seen_configs: set[str] = set()
        self._first_seeds: dict[tuple[str, ...], _GridPoint] = {}
        """The first job of each setting, by its overrides other than the seed."""
        self._copyable: set[str] = set()
        """The choices of options for which composing a further seed gave just what copying gives."""

    def add(self, combination: Sequence[Override]) -> None:
        """Add the job of one value for each key, without the keys that it lacks or that have no effect in it."""
        seed = next((override for override in combination if _is_plain_seed(override)), None)
        setting = tuple(as_line(override) for override in combination if override is not seed)
        sibling = self._first_seeds.get(setting)
        copied = self._with_seed(sibling, seed) if sibling and seed else None
        if copied and repr(copied.job.choices) in self._copyable:
            self._keep(copied)
            return

        composed = self._compose(combination)
        if composed is None:
            return
        if copied and _content(composed) == _content(copied):
            self._copyable.add(repr(copied.job.choices))
        if not any("${" in line for line in setting):  # an interpolation may refer to the seed
            self._first_seeds.setdefault(setting, composed)
        self._keep(composed)

    def _compose(self, combination: Sequence[Override]) -> _GridPoint | None:
        """The job of a combination, or None if the overrides that apply to it have been composed before."""
        lacking = self.composer.lacking(combination)
        for override in lacking:
            key = override.key_or_group
            if key not in self.left_out:
                self.left_out[key] = self.composer.no_such_key(combination, key)
        kept = [override for override in combination if override not in lacking]
        while (lines := tuple(map(as_line, kept))) not in self._seen_overrides:
            self._seen_overrides.add(lines)
            name, job = self._make_job(kept)
            unused = unused_keys(job.config)
            idle = {key: why for key in map(target_key, kept) if (why := reason_unused(key, unused))}
            if not idle:
                return _GridPoint(name, job, kept, self.composer.idle_settings(job, kept))
            self.left_out |= {key: no_effect(key, why) for key, why in idle.items()}
            kept = [override for override in kept if target_key(override) not in idle]
        return None

    def _with_seed(self, point: _GridPoint, seed: Override) -> _GridPoint:
        """A copy of a job with another seed. That takes a twentieth of the time that composing does."""
        overrides = [seed if _is_plain_seed(override) else override for override in point.overrides]
        name = self.folders.usual_name(overrides)
        number = len(self.points)
        hydra = point.job.hydra
        lines = [as_line(override) for override in overrides if not override.is_hydra_override()]
        dirname = hydra_keys.override_dirname(overrides, hydra["job"]["config"]["override_dirname"])
        described = {"num": number, "id": str(number), "override_dirname": dirname}
        job = replace(
            point.job,
            config=point.job.config | {"seed": seed.value()},
            overrides=lines,
            hydra=hydra | {"job": hydra["job"] | described, "overrides": hydra["overrides"] | {"task": lines}},
            sweep={"index": number, **self.sweep_info},
        )
        return _GridPoint(name, job.in_folder(self.folder, name), overrides, point.idle)

    def _keep(self, point: _GridPoint) -> None:
        """Add a job to the grid, unless another has the same config."""
        config = json.dumps(point.job.config, sort_keys=True)
        if config not in self._seen_configs:
            self._seen_configs.add(config)
            self.folders.take(point.name, point.overrides)
            self.points[point.name] = point

    def _make_job(self, overrides: Sequence[Override]) -> tuple[str, Job]:
        """The job that these overrides give as the next of the sweep, and its folder's name."""
        composer = self.composer
        number = len(self.points)
        config = composer.compose(overrides)
        hydra_keys.number_job(config, self.root, number)
        for key, setting in hydra_keys.whole_sweep_settings(config).items():
            if setting != self.shared[key]:
                raise InputError(
                    f"A swept option sets {key}, which holds for the whole sweep. Set it outside that file."
                )
        if composer.destination(config, "sweep").path != self.folder:
            raise InputError("hydra.sweep.dir differs between the jobs. Move what differs to hydra.sweep.subdir.")
        asked = hydra_keys.run_by_hydra(config, composer.hydra_keys_set(overrides))
        if asked and hydra_keys.is_packed(self.root):
            raise InputError(f"{asked[0]} needs one of Hydra's own launchers. Add hydra/launcher=basic.")
        name = self.folders.name(config, overrides)
        config.hydra.sweep.subdir = hydra_keys.literal(name)
        config.hydra.runtime.output_dir = hydra_keys.literal(str((self.folder / name).absolute()))
        return name, replace(composer.job(config, overrides), sweep={"index": number, **self.sweep_info})


def _is_plain_seed(override: Override) -> bool:
    if override.get_key_element() != "seed":
        return False
    seed = override.value()
    return type(seed) is int and seed >= 0


def _content(point: _GridPoint) -> tuple[object, ...]:
    job = point.job
    return point.name, job.config, job.overrides, job.hydra, job.sweep


def _require_some_effect(points: Sequence[_GridPoint], left_out: Mapping[str, InputError]) -> None:
    """Refuse a key that applies to no job, and log those that apply to only some."""
    uses = Counter(target_key(override) for point in points for override in point.overrides)
    for key, error in left_out.items():
        if not uses[key]:
            raise error
        log.info("%s applies to %d of the %d jobs", key, uses[key], len(points))
    for key, idle_in in Counter(key for point in points for key in point.idle).items():
        if idle_in == len(points):
            raise no_effect(key, points[0].idle[key])
        log.info("%s applies to %d of the %d jobs", key, len(points) - idle_in, len(points))

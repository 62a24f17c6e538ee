"""Writes a sweep's recipe: its commands, an experiment file with every value, and the user's own code and options."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from fl_experiments.app.config.composer import Composer, Override, as_line, target_key
from fl_experiments.app.config.hydra_keys import literal
from fl_experiments.app.config.job import Job, is_setting, to_yaml
from fl_experiments.app.config.overrides import as_written, each_value
from fl_experiments.app.config.targets import targets_in
from fl_experiments.app.planning import PlannedSweep
from fl_experiments.app.run.build import PythonParts
from fl_experiments.app.run.execution import provenance
from fl_experiments.app.run.own_code import code_hashes, own_source
from fl_experiments.core.nested import is_within, leaves
from fl_experiments.errors import InputError
from fl_experiments.records.recipe import FILE, FOLDER, Recipe
from fl_experiments.records.storage import write_atomically

_NOT_THE_STUDY = ("hydra", "tracker", "allow_changed")
"""These say where and how it ran."""


def require_own_recipe(folder: Path) -> None:
    """Refuse a sweep's folder in which a recipe would replace files of the user's."""
    if os.path.lexists(folder / FOLDER) and Recipe.read(folder / FOLDER) is None:
        raise InputError(f"{folder / FOLDER} has no {FILE}, so it may be yours. Move it, or choose another folder.")


def write_recipe(
    sweep: PlannedSweep,
    composer: Composer,
    given: PythonParts,
    folder: Path,
    has_others: bool,
    added: Sequence[str] = (),
) -> Recipe:
    """Add a command to the recipe in a sweep's folder, and give that recipe.

    `has_others` says that the folder holds jobs beyond this command's, and `added` are overrides that those called for.
    """
    place = folder / FOLDER
    earlier = Recipe.read(place) or Recipe()
    text, arguments = _experiment(sweep, composer)
    name = f"study_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    step = [f"--config-name={composer.name}"] * (composer.name != "config") + [f"experiment={name}", *arguments, *added]
    obstacle = earlier.obstacle if has_others else ""
    if has_others and not earlier.steps:
        obstacle = "Some of the jobs ran before their commands were recorded. Repeat one command that covers them all."
    if given.model is not None or given.data is not None:
        obstacle = "The model or the data came from Python, so only the script that gave them makes this table again."
    config_dir = ["--config-dir", os.path.relpath(composer.user_dir)] if composer.user_dir else []
    words = [*config_dir, *step[: composer.name != "config"], "-m", *map(as_written, sweep.given)]
    command = shlex.join(["python", "-m", "fl_experiments", *words])
    versions = provenance()["versions"] | {key: each for key, each in provenance().items() if key == "commit"}
    steps = [*(each for each in earlier.steps if has_others and each != step), step]
    files = dict(_own_files(sweep, composer)) | {f"experiment/{name}.yaml": text.encode()}
    recipe = Recipe(list(dict.fromkeys([*earlier.commands, command])), steps, versions, obstacle=obstacle)
    recipe.write(place)
    for relative, content in files.items():
        write_atomically(place / relative, content)
    needed = json.dumps([steps, list(files)]) + "".join(map(Path.read_text, _experiments(place, steps)))
    for stale in (file for file in _experiments(place, earlier.steps) if file.stem not in needed):
        stale.unlink()
    return recipe


def _experiments(place: Path, steps: Sequence[Sequence[str]]) -> list[Path]:
    files = (place / "experiment" / f"{name}.yaml" for name in re.findall(r"experiment=(study_\w+)", str(steps)))
    return [file for file in files if file.is_file()]


def _experiment(sweep: PlannedSweep, composer: Composer) -> tuple[str, list[str]]:
    """The text of an experiment file that gives the sweep's jobs, and the few arguments that no file can hold."""
    inherited = sweep.root.hydra.sweeper.get("params") or {}
    # A swept experiment takes this file's place in each job, so the command line must then say it all.
    is_replaced = any(each.key_or_group == "experiment" and each.is_sweep_override() for each in sweep.overrides)
    constants = {} if is_replaced else _constants(list(sweep.jobs.values()), sweep.overrides)
    defaults = list[str]()
    options = list[dict[str, str]]()
    params = dict[str, str]()
    arguments = ["tracker=none"]
    for override in sweep.overrides:
        key = override.get_key_element()
        line = as_line(override)
        is_plain = key == target_key(override) and key not in inherited and not override.is_sweep_override()
        if override.is_delete() or re.match(r"\+*hydra[./](sweeper|searchpath)", key):
            arguments.append(line)
        elif is_within(override.key_or_group.replace("/", "."), *_NOT_THE_STUDY) or (is_plain and key in constants):
            continue
        elif is_replaced:
            arguments.append(line)
        elif is_plain and isinstance(override.value(), str) and composer.options(key, sweep.overrides):
            if key == "experiment":
                defaults = [str(override.value())]
            else:
                options.append({f"override /{key}": str(override.value())})
        else:
            params[key] = literal(line.partition("=")[2])
    content: dict[str, Any] = {"defaults": [*defaults, "_self_", *options]}
    for key, value in constants.items():
        *sections, last = key.split(".")
        node = content
        for section in sections:
            node = node.setdefault(section, {})
        node[last] = json.loads(json.dumps(value).replace("${", r"\\${"))
    content["hydra"] = {"mode": "MULTIRUN"} | ({"sweeper": {"params": params}} if params else {})
    return "# @package _global_\n# A sweep, with every value that all of its jobs share.\n" + to_yaml(
        content
    ), arguments


def _constants(jobs: Sequence[Job], overrides: Sequence[Override]) -> dict[str, Any]:
    """The settings that all jobs share, outside of the groups and keys that only an override can state."""
    if not jobs:
        return {}
    apart = {target_key(each) for each in overrides if each.get_key_element() != target_key(each)}
    apart |= {target_key(each) for each in overrides if each.is_sweep_override()}
    apart |= {slot for job in jobs for slot, _ in job.choices.items() ^ jobs[0].choices.items()}
    apart |= {part for part in ("model", "data") if "given" in jobs[0].config[part]}
    shared = {key: value for key, value in leaves(jobs[0].config) if is_setting(key) and "_target_" not in key}
    return {
        key: value
        for key, value in shared.items()
        if not is_within(key, *apart) and all(job.settings.get(key, ...) == value for job in jobs)
    }


def _own_files(sweep: PlannedSweep, composer: Composer) -> Iterator[tuple[str, bytes]]:
    """The user's option files and modules that the sweep uses, by their places in the recipe."""
    named = {str(each.value()) for override in sweep.overrides for each in _values(override)}
    named |= {composer.name, *(option for job in sweep.jobs.values() for option in job.choices.values())}
    options = dict(_option_files(composer, named))
    yield from options.items()
    targets = {target for content in options.values() for target in re.findall(r"_target_\W+([\w.]+)", str(content))}
    settings = ({key: node for key, node in job.config.items() if is_setting(key)} for job in sweep.jobs.values())
    for module in code_hashes({*targets, *(str(target) for each in settings for target in targets_in(each))}):
        if source := own_source(module):
            ending = "/__init__.py" if source.file.name == "__init__.py" else ".py"
            yield module.replace(".", "/") + ending, source.file.read_bytes()


def _values(override: Override) -> list[Override]:
    return [] if override.is_interval_sweep() else each_value(override)[:1000]


def _option_files(composer: Composer, named: Collection[str]) -> Iterator[tuple[str, bytes]]:
    """The files with these names in the user's folder, and those that they name in turn."""
    root = composer.user_dir if len(composer.folders) > 1 else None
    files = (
        []
        if root is None
        else [*root.glob("*.yaml"), *(f for g in composer.groups() for f in (root / g).rglob("*.yaml"))]
    )
    wanted = {name.rpartition("/")[2] for name in named}
    while root and (found := [file for file in files if file.stem in wanted]):
        for file in found:
            files.remove(file)
            yield file.relative_to(root).as_posix(), (content := file.read_bytes())
            wanted |= set(re.findall(r"[\w-]+", re.sub(r"#.*", "", content.replace(b"\0", b"").decode("latin-1"))))

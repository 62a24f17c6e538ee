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

_EXECUTION_KEYS = ("hydra", "tracker", "allow_changed")
"""The keys that say where and how a sweep ran. They are left out of its experiment file."""
_HEADER = "# @package _global_\n# A sweep, with every value that all of its jobs share.\n"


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
    recipe_folder = folder / FOLDER
    earlier = Recipe.read(recipe_folder) or Recipe()
    text, arguments = _experiment(sweep, composer)
    name = f"study_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    config_name = [] if composer.name == "config" else [f"--config-name={composer.name}"]
    step = [*config_name, f"experiment={name}", *arguments, *added]
    steps = [step]
    if has_others:
        steps = [other for other in earlier.steps if other != step] + steps

    config_dir = ["--config-dir", os.path.relpath(composer.user_dir)] if composer.user_dir else []
    words = [*config_dir, *config_name, "-m", *map(as_written, sweep.given)]
    command = shlex.join(["python", "-m", "fl_experiments", *words])
    commands = list(dict.fromkeys([*earlier.commands, command]))

    files = dict(_own_files(sweep, composer))
    files[f"experiment/{name}.yaml"] = text.encode()
    recipe = Recipe(commands, steps, _versions(), obstacle=_obstacle(earlier, given, has_others))
    recipe.write(recipe_folder)
    for relative, content in files.items():
        write_atomically(recipe_folder / relative, content)

    # An earlier experiment file stays only if a step names it, or the file of a step builds on it.
    mentions = json.dumps([steps, list(files)]) + "".join(map(Path.read_text, _experiments(recipe_folder, steps)))
    for file in _experiments(recipe_folder, earlier.steps):
        if file.stem not in mentions:
            file.unlink()
    return recipe


def _versions() -> dict[str, str]:
    origin = provenance()
    versions = dict(origin["versions"])
    if "commit" in origin:
        versions["commit"] = origin["commit"]
    return versions


def _obstacle(earlier: Recipe, given: PythonParts, has_others: bool) -> str:
    """Why the recipe's steps do not make the whole table, or an empty string if they do."""
    if given.model is not None or given.data is not None:
        return "The model or the data came from Python, so only the script that gave them makes this table again."
    if not has_others:
        return ""
    if not earlier.steps:
        return "Some of the jobs ran before their commands were recorded. Repeat one command that covers them all."
    return earlier.obstacle


def _experiments(recipe_folder: Path, steps: Sequence[Sequence[str]]) -> list[Path]:
    """The experiment files that these steps name."""
    names = re.findall(r"experiment=(study_\w+)", str(steps))
    files = (recipe_folder / "experiment" / f"{name}.yaml" for name in names)
    return [file for file in files if file.is_file()]


def _experiment(sweep: PlannedSweep, composer: Composer) -> tuple[str, list[str]]:
    """The text of an experiment file that gives the sweep's jobs, and the few arguments that no file can hold."""
    inherited = sweep.root.hydra.sweeper.get("params") or {}
    # A swept experiment takes this file's recipe_folder in each job, so the command line must then say it all.
    is_replaced = any(each.key_or_group == "experiment" and each.is_sweep_override() for each in sweep.overrides)
    constants = {} if is_replaced else _constants(list(sweep.jobs.values()), sweep.overrides)
    defaults: list[str] = []
    options: list[dict[str, str]] = []
    params: dict[str, str] = {}
    arguments = ["tracker=none"]
    for override in sweep.overrides:
        key = override.get_key_element()
        line = as_line(override)
        is_plain = key == target_key(override) and key not in inherited and not override.is_sweep_override()
        if override.is_delete() or re.match(r"\+*hydra[./](sweeper|searchpath)", key):
            arguments.append(line)
        elif is_within(override.key_or_group.replace("/", "."), *_EXECUTION_KEYS) or (is_plain and key in constants):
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
        node[last] = json.loads(json.dumps(value).replace("${", r"\\${"))  # no text may become an interpolation
    content["hydra"] = {"mode": "MULTIRUN"}
    if params:
        content["hydra"]["sweeper"] = {"params": params}
    return _HEADER + to_yaml(content), arguments


def _constants(jobs: Sequence[Job], overrides: Sequence[Override]) -> dict[str, Any]:
    """The settings that all jobs share, outside of the groups and keys that only an override can state."""
    if not jobs:
        return {}
    excluded = {target_key(each) for each in overrides if each.get_key_element() != target_key(each)}
    excluded |= {target_key(each) for each in overrides if each.is_sweep_override()}
    excluded |= {slot for job in jobs for slot, _ in job.choices.items() ^ jobs[0].choices.items()}
    excluded |= {part for part in ("model", "data") if "given" in jobs[0].config[part]}
    shared = {key: value for key, value in leaves(jobs[0].config) if is_setting(key) and "_target_" not in key}
    return {
        key: value
        for key, value in shared.items()
        if not is_within(key, *excluded) and all(job.settings.get(key, ...) == value for job in jobs)
    }


def _own_files(sweep: PlannedSweep, composer: Composer) -> Iterator[tuple[str, bytes]]:
    """The user's option files and modules that the sweep uses, by their places in the recipe."""
    named = {str(each.value()) for override in sweep.overrides for each in _values(override)}
    named |= {composer.name, *(option for job in sweep.jobs.values() for option in job.choices.values())}
    options = dict(_option_files(composer, named))
    yield from options.items()
    targets = {target for content in options.values() for target in re.findall(r"_target_\W+([\w.]+)", str(content))}
    for job in sweep.jobs.values():
        settings = {key: node for key, node in job.config.items() if is_setting(key)}
        targets.update(map(str, targets_in(settings)))
    for module in code_hashes(targets):
        if source := own_source(module):
            ending = "/__init__.py" if source.file.name == "__init__.py" else ".py"
            yield module.replace(".", "/") + ending, source.file.read_bytes()


def _values(override: Override) -> list[Override]:
    return [] if override.is_interval_sweep() else each_value(override)[:1000]


def _option_files(composer: Composer, named: Collection[str]) -> Iterator[tuple[str, bytes]]:
    """The files with these names in the user's folder, and those that they name in turn."""
    root = composer.user_dir
    if root is None or len(composer.folders) <= 1:
        return
    files = list(root.glob("*.yaml"))
    for group in composer.groups():
        files += (root / group).rglob("*.yaml")
    wanted = {name.rpartition("/")[2] for name in named}
    while matching := [file for file in files if file.stem in wanted]:
        for file in matching:
            files.remove(file)
            content = file.read_bytes()
            yield file.relative_to(root).as_posix(), content
            text = content.replace(b"\0", b"").decode("latin-1")  # gives the ASCII words of UTF-8 and UTF-16 alike
            wanted.update(re.findall(r"[\w-]+", re.sub(r"#.*", "", text)))

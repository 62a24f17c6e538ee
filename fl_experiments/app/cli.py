"""The command line. torch is imported only once the config has passed its checks."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from fl_experiments.app import launchers
from fl_experiments.app.composer import Composer, as_line, parse
from fl_experiments.app.job import Destination
from fl_experiments.app.planning import destination, resumed_folder, single_job, sweep_jobs
from fl_experiments.app.terminal import Stop, is_first_rank, logged
from fl_experiments.errors import InputError, StorageError, exit_code

if TYPE_CHECKING:
    from fl_experiments.app.single import Ended

log = logging.getLogger(__name__)

USAGE = """Federated-learning experiments.

  python -m fl_experiments algo=fedprox algo.mu=0.1 optimizer=sgd     one run
  python -m fl_experiments -m algo=fedavg,fedprox seed=0,1,2          a sweep, and its comparison
  python -m fl_experiments resume=outputs/RUN                         continue a run
  python -m fl_experiments algo=fedprox --cfg job                     show every key and its value
  python -m fl_experiments.preview data=digits partition=shards       look at the clients before training
  python -m fl_experiments.predict outputs/RUN FILE                   use a trained model
  python -m fl_experiments.report outputs/SWEEP                       compare runs again

Flags, anywhere on the line:
  -m, --multirun       sweep over the values that are separated by commas
  --config-dir DIR     also find options in DIR/GROUP/NAME.yaml
  --config-name NAME   start from DIR/NAME.yaml
  --hydra-help         Hydra's other flags

Groups (choose with GROUP=OPTION, change a key with GROUP.KEY=VALUE):"""


def parser(program: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(program, add_help=False, allow_abbrev=False)
    made.add_argument("overrides", nargs="*")
    made.add_argument("--config-dir", "-cd", "--config-path", "-cp")
    made.add_argument("--config-name", "-cn")
    made.add_argument("--help", "-h", action="store_true")
    return made


def main(arguments: Sequence[str] | None = None) -> int:
    flags = parser("python -m fl_experiments")
    flags.add_argument("--multirun", "-m", action="store_true")
    flags.add_argument("--run", "-r", action="store_true")
    flags.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    flags.add_argument("--info", "-i", nargs="?", const="all")
    flags.add_argument("--package", "-p")
    for name in ("--resolve", "--hydra-help", "--version"):
        flags.add_argument(name, action="store_true")
    return exit_code(partial(_dispatch, flags.parse_intermixed_args(arguments)), shown=is_first_rank())


def _dispatch(options: argparse.Namespace) -> int:
    composer = Composer(options.config_dir, options.config_name)
    if options.help:
        groups = sorted(
            {path.name for folder in composer.folders for path in folder.iterdir() if composer.options(path.name)}
        )
        print(USAGE, *(f"  {group}: {', '.join(composer.options(group))}" for group in groups), sep="\n")
        return 0
    overrides = parse(options.overrides, sweeping=options.multirun)
    if options.cfg or options.info or options.hydra_help or options.version or options.resolve or options.package:
        composer.compose(overrides)
        passed = [f"--{name}={getattr(options, name)}" for name in ("cfg", "info", "package") if getattr(options, name)]
        passed += [
            f"--{name.replace('_', '-')}" for name in ("resolve", "hydra_help", "version") if getattr(options, name)
        ]
        launchers.call_hydra(lambda _: None, composer, composer.name, [*map(as_line, overrides), *passed])
        return 0
    if (folder := resumed_folder(overrides)) is not None:
        if options.multirun:
            raise InputError("resume= continues one run. To continue a sweep, repeat it with the same hydra.sweep.dir.")
        from fl_experiments.app import single

        return _exit_code(single.resume(composer, overrides, folder, single.Given()))

    fixed = [override for override in overrides if not override.is_sweep_override()]
    root = composer.base(fixed)
    if options.multirun or (str(root.hydra.mode) == "RunMode.MULTIRUN" and not options.run):
        with logged():
            return _sweep(composer, overrides, fixed)
    if root.hydra.runtime.choices["hydra/launcher"] != "packed":
        raise InputError("hydra/launcher applies to sweeps only. Add -m.")
    return _single(composer, overrides)


def _needs_hydra(root: DictConfig) -> bool:
    """Whether the config uses something of Hydra's that only its own launchers carry out."""
    own = root.hydra
    logs = own.runtime.choices["hydra/job_logging"] != "none" or own.verbose
    return bool(own.callbacks or own.job.env_set or own.job.chdir or logs)


def _single(composer: Composer, overrides: Sequence[Override]) -> int:
    job, config = single_job(composer, overrides), composer.compose(overrides)
    if job.config["resume"]:
        raise InputError("resume is set in a file. Give it on the command line: resume=FOLDER.")
    from fl_experiments.app import single
    from fl_experiments.records.claims import new_folder

    place = destination(config, "run")
    if not _needs_hydra(config):
        return _exit_code(single.start(job, place, single.Given()))
    place = Destination((place.path if place.chosen else new_folder(place.path)).absolute(), chosen=True)
    codes: list[int] = []
    run = partial(exit_code, lambda: _exit_code(single.start(job, place, single.Given())))
    launchers.launch([job], config, place.path, composer, lambda _: codes.append(run()))
    return codes[0]


def _exit_code(ended: "Ended") -> int:
    from fl_experiments.engines.distributed import disconnect

    status, error = ended.result["status"], ended.execution.error
    if status == "failed" and isinstance(error, InputError | StorageError):
        raise error
    if status == "failed":
        print(f"Error: {ended.result['error']}\nThe traceback is in {ended.folder / 'run.log'}.", file=sys.stderr)
        return 1
    disconnect()
    if status == "diverged" and is_first_rank():
        print(
            f"Diverged. {error} The last checkpoint is intact. Try a lower rate, or local.clip_norm=1.", file=sys.stderr
        )
    return {"finished": 0, "diverged": 1, "interrupted": 128 + (ended.signal or 2)}[status]


def _sweep(composer: Composer, given: Sequence[Override], fixed: Sequence[Override]) -> int:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("torchrun shares one run among processes. To spread a sweep, use hydra/launcher=joblib.")
    from_file = parse([f"{key}={value}" for key, value in (composer.base(fixed).hydra.sweeper.params or {}).items()])
    keys = {override.get_key_element() for override in given}
    overrides = [*(override for override in from_file if override.get_key_element() not in keys), *given]
    fixed = [override for override in overrides if not override.is_sweep_override()]
    root = composer.compose(
        [each for each in fixed if composer.shapes(each) or composer.has_key(fixed, each.key_or_group)]
    )
    searching = not root.hydra.sweeper._target_.endswith(".BasicSweeper")
    packed = root.hydra.runtime.choices["hydra/launcher"] == "packed"
    if packed and _needs_hydra(root) and not searching:
        raise InputError(
            "Hydra's callbacks, logging, chdir and env_set need one of its launchers. Add hydra/launcher=basic."
        )
    if packed and not (isinstance(root.hydra.launcher.at_once, int) and root.hydra.launcher.at_once >= 1):
        raise InputError("hydra.launcher.at_once must be a whole number of at least 1.")
    jobs = {} if searching else sweep_jobs(composer, overrides)

    from fl_experiments.app import sweeping
    from fl_experiments.records import claims

    place = destination(root, "sweep")
    remaining = sweeping.still_to_run(jobs, place.path) if place.chosen else jobs
    sweeping.try_building(remaining)
    folder = place.path if place.chosen else claims.new_folder(place.path)
    with claims.lock(folder), Stop().listening() if packed and not searching else nullcontext(Stop()) as stop:
        results = {}
        try:
            if searching:
                launchers.search(composer, overrides, given, folder)
                results = {path.parent.name: sweeping.read_result(path.parent) for path in folder.glob("*/result.json")}
            elif packed:
                log.info("Running %d jobs in %s", len(remaining), folder)
                results = sweeping.run_packed(remaining, folder, root.hydra.launcher.at_once, stop)
            elif remaining:
                places = [(job, (folder / name).absolute()) for name, job in remaining.items()]
                launchers.launch(
                    [*remaining.values()], root, folder, composer, lambda n: sweeping.run_launched(*places[n])
                )
        except KeyboardInterrupt:
            stop.signal = stop.signal or 2
        code = sweeping.conclude(folder, results or {name: sweeping.read_result(folder / name) for name in remaining})
    if stop():
        log.warning("Interrupted. To continue, repeat the command with hydra.sweep.dir=%s", folder)
    return 128 + stop.signal if stop() else code

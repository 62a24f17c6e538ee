"""The command line. torch is imported only once the config has passed its checks."""

import argparse
from collections.abc import Sequence
from functools import partial

from fl_experiments.app.config.composer import Composer, as_line, parse
from fl_experiments.app.config.job import Destination
from fl_experiments.app.planning import (
    PlannedRun,
    is_multirun,
    is_packed,
    needs_hydra,
    plan_run,
    plan_sweep,
    resumed_folder,
    without_swept,
)
from fl_experiments.app.sweep import launchers
from fl_experiments.app.terminal import is_first_rank, logged
from fl_experiments.errors import InputError, exit_code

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
        from fl_experiments.app.run import single

        return single.resume(composer, overrides, folder, single.PythonParts()).exit_code()

    root = composer.base(without_swept(overrides))
    if options.multirun or (is_multirun(root) and not options.run):
        with logged():
            sweep = plan_sweep(composer, overrides)
            from fl_experiments.app.sweep import sweeping

            return sweeping.run(sweep, composer)
    if not is_packed(root):
        raise InputError("hydra/launcher applies to sweeps only. Add -m.")
    return _single(plan_run(composer, overrides), composer)


def _single(planned: PlannedRun, composer: Composer) -> int:
    from fl_experiments.app.run import single

    if not needs_hydra(planned.root):
        return single.start(composer, planned.job, planned.destination, single.PythonParts()).exit_code()
    place = Destination(planned.destination.folder().absolute(), chosen=True)
    codes: list[int] = []
    run = partial(exit_code, lambda: single.start(composer, planned.job, place, single.PythonParts()).exit_code())
    launchers.launch([planned.job], planned.root, place.path, composer, lambda _: codes.append(run()))
    return codes[0]

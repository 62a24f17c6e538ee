"""The command line. torch is imported only once the config has passed its checks."""

import argparse
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from fl_experiments import __version__
from fl_experiments.app.config import completion, hydra_keys, runtime
from fl_experiments.app.config.composer import Composer, Override, as_line, parse
from fl_experiments.app.config.hydra_keys import is_multirun
from fl_experiments.app.config.job import Destination
from fl_experiments.app.planning import PlannedRun, plan_run, plan_sweep, resumed_folder
from fl_experiments.app.sweep import launchers
from fl_experiments.app.terminal import collect_log, show_error
from fl_experiments.core.nested import is_within
from fl_experiments.errors import InputError, exit_code
from fl_experiments.records.results import validation_score

USAGE = """Federated-learning experiments.

  python -m fl_experiments algo=fedprox algo.mu=0.1 optimizer=sgd     one run
  python -m fl_experiments -m algo=fedavg,fedprox seed=0,1,2          a sweep, and its comparison
  python -m fl_experiments resume=outputs/RUN                         continue a run
  python -m fl_experiments algo=fedprox --cfg job                     show every key and its value
  python -m fl_experiments.preview data=digits partition=shards       look at the clients before training
  python -m fl_experiments.predict outputs/RUN FILE                   use a trained model
  python -m fl_experiments.report outputs/SWEEP                       compare runs again
  python -m fl_experiments.rerun outputs/SWEEP/recipe --output DIR    make a sweep's table again from its recipe

Flags, anywhere on the line:
  -m, --multirun       sweep over the values that are separated by commas
  --config-dir DIR     also find options in DIR/GROUP/NAME.yaml
  --config-name NAME   start from DIR/NAME.yaml
  -sc install=bash     print the script for tab completion
  --version            the version to cite and to pin
  --hydra-help         Hydra's other flags

Groups (choose with GROUP=OPTION, change a key with GROUP.KEY=VALUE):"""
_INFO = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]


def parser(program: str) -> argparse.ArgumentParser:
    """A parser of the overrides and the flags that all commands with a config take."""
    flags = argparse.ArgumentParser(program, add_help=False, allow_abbrev=False)
    flags.add_argument("overrides", nargs="*", help="any number of KEY=VALUE")
    flags.add_argument("--config-dir", "-cd", "--config-path", "-cp", help="also find options in this folder")
    flags.add_argument("--config-name", "-cn", help="start from this root config")
    flags.add_argument("--help", "-h", action="store_true", help="show the commands and the groups")
    return flags


def _main_parser() -> argparse.ArgumentParser:
    flags = parser("python -m fl_experiments")
    flags.add_argument("--multirun", "-m", action="store_true", help="sweep over the values between commas")
    flags.add_argument("--run", "-r", action="store_true", help="run once, also an experiment that is a sweep")
    flags.add_argument("--cfg", "-c", choices=["job", "hydra", "all"], help="show the config: job, hydra or all")
    flags.add_argument("--package", "-p", help="with --cfg, show only this part")
    flags.add_argument("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    flags.add_argument("--info", "-i", nargs="?", const="all", choices=_INFO, help=f"show {', '.join(_INFO)}")
    flags.add_argument("--shell-completion", "-sc", action="store_true", help="with install=bash, print its script")
    flags.add_argument("--hydra-help", action="store_true", help="show these flags and Hydra's groups")
    flags.add_argument("--version", action="store_true", help="show the version")
    return flags


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or the process's, and return its exit code."""
    flags = _main_parser()
    return exit_code(partial(_dispatch, flags.parse_intermixed_args(arguments)), show_error)


def _dispatch(options: argparse.Namespace) -> int:
    for first, second in (("run", "multirun"), ("cfg", "info")):
        if getattr(options, first) and getattr(options, second):
            raise InputError(f"--{first} and --{second} exclude each other. Remove one.")
    if (options.resolve or options.package) and not (options.cfg or options.help):
        raise InputError("--resolve and --package change what --cfg shows. Add --cfg job.")
    if options.shell_completion:
        return _complete(options.overrides)
    if options.version:
        print(f"fl_experiments {__version__}")
        return 0
    composer = Composer(options.config_dir, options.config_name)
    if options.help:
        return _help(composer, options)
    overrides = parse(options.overrides, sweeping=options.multirun)
    if options.cfg or options.info or options.hydra_help:
        return _show(composer, overrides, options)
    if (folder := resumed_folder(overrides)) is not None:
        if options.multirun:
            raise InputError("resume= continues one run. To continue a sweep, repeat it with the same hydra.sweep.dir.")
        with _loading_torch():
            from fl_experiments.app.run import single

        return single.resume(composer, overrides, folder, single.Caller()).exit_code()

    if options.multirun or (is_multirun(composer.base(overrides)) and not options.run):
        with collect_log():
            sweep = plan_sweep(composer, overrides)
            with _loading_torch():
                from fl_experiments.app.sweep import sweeping

            with hydra_keys.current(sweep.root):
                return sweeping.run(sweep, composer)
    return _start_run(plan_run(composer, overrides, with_hydra=True), composer)


def thread_settings() -> dict[str, str]:
    """The environment variables to set before torch is imported, unless the user has set such variables.

    By default a thread that waits for another spins for milliseconds, on a core that the other may need.
    """
    if "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ:
        return {}
    return {"GOMP_SPINCOUNT": "500"}


@contextmanager
def _loading_torch() -> Iterator[None]:
    """Import torch inside this. The garbage collector then skips the objects of that import, which saves a second."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    os.environ.update(thread_settings())
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _start_run(planned: PlannedRun, composer: Composer) -> int:
    """Start one run, through Hydra's own code if a setting needs that, and return the exit code."""
    with _loading_torch():
        from fl_experiments.app.run import single

    if not planned.for_hydra:
        with hydra_keys.current(planned.root):
            return single.start(composer, planned.job, planned.destination, single.Caller()).exit_code()
    if planned.destination.chosen:  # it is refused before Hydra's logging writes there
        single.folder_state(planned.job, planned.destination.path, single.Caller().given)
    destination = Destination(planned.destination.folder().absolute(), chosen=True)
    codes = []

    def run() -> float:
        ended = single.start(composer, planned.job, destination, single.Caller())
        codes.append(ended.exit_code())
        if ended.result["status"] == "failed":
            raise ended.execution.error or RuntimeError(ended.result["error"])  # so that callbacks see a failed job
        return validation_score(ended.folder, "last")

    try:
        launchers.launch_one(planned.job, planned.root, destination.path, composer, run)
    except Exception:
        if not codes:  # otherwise the run has reported its failure
            raise
    return codes[0]


def _help(composer: Composer, options: argparse.Namespace) -> int:
    """Print the usage or, if the user's config has its own `hydra.help`, that."""
    with suppress(InputError):  # a mistake elsewhere on the line must not hide the help
        if options.overrides or options.config_name:
            overrides = parse(options.overrides)
            chosen = composer.base(overrides).hydra.runtime.choices["hydra/help"] != "default"
            if chosen or any(is_within(key, "hydra.help") for key in composer.hydra_keys_set(overrides)):
                return _show(composer, overrides, options)
    print(USAGE)
    for group in composer.groups():
        print(f"  {group}: {', '.join(composer.options(group))}")
    return 0


def _show(composer: Composer, overrides: Sequence[Override], options: argparse.Namespace) -> int:
    for override in overrides:
        if override.is_sweep_override():
            raise InputError(f"Only one job's config can be shown, but {as_line(override)} lists several. Give one.")
    composer.compose(overrides)  # for its clearer messages
    for note in composer.notes(overrides):
        print(f"# {note}")
    runtime.show(composer, [as_line(override) for override in overrides], options, _main_parser())
    return 0


def _complete(words: Sequence[str]) -> int:
    """Answer -sc: print the shell's script, or the words that can complete the line in COMP_LINE."""
    command, _, shell = " ".join(words).partition("=")
    if command == "query":
        finished, word = completion.split_line(os.environ.get("COMP_LINE", ""))
        flags = parser("")
        flags.exit_on_error = False
        with suppress(argparse.ArgumentError, InputError):  # a half-typed line gets no candidates, and no message
            options = flags.parse_known_args([typed for typed in finished if typed != "-m"])[0]
            earlier = [typed for typed in finished if "=" in typed and not typed.startswith("-")]
            print(*completion.candidates(Composer(options.config_dir, options.config_name), earlier, word))
    elif command in ("install", "uninstall") and shell == "bash":
        print(completion.INSTALL if command == "install" else completion.UNINSTALL)
    else:
        raise InputError('Tab completion is for bash. Run: eval "$(python -m fl_experiments -sc install=bash)"')
    return 0

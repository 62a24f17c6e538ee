"""Look at the clients before training: python -m fl_experiments.preview OVERRIDES"""

import sys
from collections.abc import Sequence
from functools import partial

from fl_experiments.errors import exit_code

USAGE = """usage: python -m fl_experiments.preview [--config-dir DIR] [OVERRIDE ...]

Takes the overrides of a run. Prints the clients' sizes and class balance.
Writes them to clients.csv and partition.png, and each row's client and role to split.csv."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or the process's, and return its exit code."""
    return exit_code(partial(_preview, arguments))


def _preview(arguments: Sequence[str] | None) -> int:
    # These take a second, in which Ctrl-C must be handled already.
    from fl_experiments.app.cli import parser
    from fl_experiments.app.config.composer import Composer, parse
    from fl_experiments.app.planning import plan_run

    options = parser("python -m fl_experiments.preview").parse_intermixed_args(arguments)
    if options.help:
        print(USAGE)
        return 0
    planned = plan_run(Composer(options.config_dir, options.config_name), parse(options.overrides), with_hydra=True)
    for note in planned.job.notes:
        print(note)
    if planned.for_hydra:
        print(f"Left out {', '.join(planned.for_hydra)}: a preview starts no job")
    from fl_experiments.app.run.overview import show_clients

    show_clients(planned.job, planned.destination)
    return 0


if __name__ == "__main__":
    sys.exit(main())

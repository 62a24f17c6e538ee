"""Train: python -m fl_experiments OVERRIDES"""

import sys

from fl_experiments.errors import exit_code


def _main() -> int:
    from fl_experiments.app.cli import main  # this takes a second, in which Ctrl-C must be handled already

    return main()


if __name__ == "__main__":
    sys.exit(exit_code(_main))

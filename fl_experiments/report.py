"""Compare runs: python -m fl_experiments.report DIR..."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from fl_experiments.errors import exit_code


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or the process's, and return its exit code."""
    parser = argparse.ArgumentParser(
        prog="python -m fl_experiments.report",
        description="Compare runs: print a table of methods by conditions, and write it with figures and a page.",
    )
    parser.add_argument("folders", metavar="DIR", type=Path, nargs="+", help="a run, or a folder that holds runs")
    parser.add_argument("--output", metavar="DIR", type=Path, help="where to write (default: the first DIR)")
    parser.add_argument("--target", metavar="SCORE", type=float, help="count the rounds to this validation score")
    for place, default in (("rows", "choose the method"), ("columns", "change the problem")):
        about = f"the swept keys that make the {place}, with commas or repeated (default: those that {default})"
        parser.add_argument(f"--{place}", metavar="KEYS", action="append", help=about)
    about = "the row that the others are compared with (default: the first)"
    parser.add_argument("--baseline", metavar="KEY=VALUE", action="append", help=about)
    about = "give personal models columns of their own (default: as report.personal_apart says)"
    parser.add_argument("--personal-apart", action=argparse.BooleanOptionalAction, help=about)
    about = "score and tune on the last round, the best on validation data, or the mean of the last N evaluations"
    parser.add_argument("--round", metavar="last|best|N", help=about)
    about = "the metrics to show side by side, with commas; also bytes, rounds_to_target and seconds_to_target"
    parser.add_argument("--metrics", metavar="NAMES", action="append", help=about)
    about = "the name to print for an option, a value, a key or a metric, as fedprox=Ours; may be repeated"
    parser.add_argument("--names", metavar="OLD=NEW", action="append", help=about)
    parser.add_argument("--percent", action=argparse.BooleanOptionalAction, help="write shares in percent")
    parser.add_argument("--average", action=argparse.BooleanOptionalAction, help="add each row's average")
    flags = vars(parser.parse_intermixed_args(arguments))
    folders = flags.pop("folders")
    output = flags.pop("output") or folders[0]

    def report() -> int:
        from fl_experiments.app.results import reshape_report

        print(reshape_report(folders, output, **flags))
        print(f"Wrote {output / 'report.html'}, and beside it table.csv, table.md, table.tex, summary.csv and figures/")
        return 0

    return exit_code(report)


if __name__ == "__main__":
    sys.exit(main())

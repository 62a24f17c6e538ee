"""Compare runs: python -m fl_experiments.report DIR..."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from fl_experiments.errors import exit_code


def main(arguments: Sequence[str] | None = None) -> int:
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
    options = parser.parse_intermixed_args(arguments)
    output = options.output or options.folders[0]

    def report() -> int:
        from fl_experiments.app.results import write_report

        layout = options.rows, options.columns, options.baseline, options.personal_apart
        print(write_report(options.folders, output, options.target, *layout))
        print(f"Wrote {output / 'report.html'}, and beside it table.csv, table.md, table.tex, summary.csv and figures/")
        return 0

    return exit_code(report)


if __name__ == "__main__":
    sys.exit(main())

"""Make a sweep's table again from its recipe: python -m fl_experiments.rerun RECIPE --output DIR"""

import argparse
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from fl_experiments.errors import InputError, exit_code
from fl_experiments.records.recipe import FILE, FOLDER, Recipe


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or the process's, and return its exit code."""
    parser = argparse.ArgumentParser(
        prog="python -m fl_experiments.rerun",
        description="Train a sweep's jobs again from its recipe, and write its report. This runs the code in RECIPE.",
    )
    parser.add_argument("recipe", metavar="RECIPE", type=Path, help=f"a sweep's folder `{FOLDER}`, or a copy of it")
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="changes, such as another data.path")
    parser.add_argument("--output", metavar="DIR", type=Path, required=True, help="the new sweep's folder")
    options = parser.parse_intermixed_args(arguments)
    return exit_code(lambda: _rerun(options.recipe, options.output, options.overrides))


def _rerun(folder: Path, output: Path, overrides: Sequence[str]) -> int:
    from fl_experiments.app import cli

    folder = folder if (folder / FILE).exists() else folder / FOLDER
    if (recipe := Recipe.read(folder)) is None:
        raise InputError(f"{folder.parent} has no {FILE}. Name the folder `{FOLDER}` of a sweep, or a copy of it.")
    if recipe.obstacle:
        raise InputError(f"{folder} cannot make the table again. {recipe.obstacle}")
    for library in ("fl_experiments", "torch", "numpy"):
        installed = next((package.version for package in metadata.distributions(name=library)), None)
        if recipe.versions.get(library, installed) != installed:
            print(f"Warning: The study ran with {library} {recipe.versions[library]}, and this is {installed}.")
    worst = 0
    for step in recipe.steps:
        code = cli.main([f"--config-dir={folder}", "-m", *step, *overrides, f"hydra.sweep.dir={output}"])
        if code > 1:
            return code
        worst = max(worst, code)
    if recipe.table:
        from fl_experiments.app.results import reshape_report

        print(f"\nWith the flags that shaped the study's table:\n{reshape_report([output], output, **recipe.table)}")
    return worst


if __name__ == "__main__":
    sys.exit(main())

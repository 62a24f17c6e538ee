"""Use a trained model: python -m fl_experiments.predict RUN FILE"""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from fl_experiments.errors import InputError, exit_code
from fl_experiments.records.storage import escape_formula, write_atomically


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or the process's, and return its exit code."""
    parser = argparse.ArgumentParser(
        prog="python -m fl_experiments.predict", description="Apply a run's model to a new file, and write CSV."
    )
    parser.add_argument("run", metavar="RUN", type=Path, help="a run's folder")
    parser.add_argument("file", metavar="FILE", type=Path, help="data of the kind that the run trained on")
    parser.add_argument("--output", metavar="CSV", type=Path, help="a new file to write (default: standard output)")
    parser.add_argument("--masks", metavar="DIR", type=Path, help="for segmentation, a new folder for the masks")
    parser.add_argument("--best", action="store_true", help="use the best model on validation data, not the last")
    parser.add_argument("--client", metavar="NAME", help="use this client's personal model for all rows")
    parser.add_argument("--id-column", metavar="NAME", help="copy this column of FILE to the output; for images: file")
    parser.add_argument(
        "--generate",
        action=argparse.BooleanOptionalAction,
        help="answer each prompt (default: if the run had eval.generate, or FILE has no responses)",
    )
    parser.add_argument("--config-dir", metavar="DIR", help="the folder with the code of your own model or task")
    parser.add_argument("--trust", metavar="PACKAGE", action="append", default=[], help="code that the run may use")
    options = parser.parse_args(arguments)
    return exit_code(lambda: _predict(options))


def _predict(options: argparse.Namespace) -> int:
    _require_new(options.output)
    _require_new(options.masks, "--masks")
    from fl_experiments.app.run.inference import predict_file
    from fl_experiments.app.run.stored import Description
    from fl_experiments.data.files.images.masks import write_masks

    predicts_masks = Description.read(options.run).spec.target == "segmentation"
    if options.masks and not predicts_masks:
        raise InputError("This run predicts no masks. Remove --masks.")
    if predicts_masks and not options.masks:
        raise InputError("This run predicts masks. Name a new folder for them, with --masks DIR.")

    predictions = predict_file(
        options.run,
        options.file,
        best=options.best,
        client=options.client,
        id_column=options.id_column,
        generate=options.generate,
        config_dir=options.config_dir,
        trust=options.trust,
    )
    if options.masks:
        predictions["mask"] = write_masks(predictions["mask"], predictions.get("file"), options.masks)
    for name in predictions.select_dtypes(exclude="number"):
        predictions[name] = predictions[name].map(_as_cell)
    text = predictions.to_csv(index=False, header=[_as_cell(name) for name in predictions.columns])
    if options.output:
        _require_new(options.output)  # again, since predicting may take long
        write_atomically(options.output, text.encode())
    else:
        sys.stdout.write(text)
    return 0


def _require_new(output: Path | None, option: str = "--output") -> None:
    if output is not None and os.path.lexists(output):
        raise InputError(f"{output} exists already. Remove it, or choose another {option}.")


def _as_cell(name: str) -> str:
    """A text that a spreadsheet will not run as a formula. A signed number stays as it is."""
    return name if re.fullmatch(r"[+-]?[\d.]+", name) else escape_formula(name)


if __name__ == "__main__":
    sys.exit(main())

"""Stored runs as data frames and as a report, whichever release wrote them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fl_experiments.app.config import checks
from fl_experiments.app.config.comparison import FINETUNING
from fl_experiments.app.config.files import BUILT_IN
from fl_experiments.app.config.job import Job
from fl_experiments.app.config.names import declared_names
from fl_experiments.app.config.schemas import role_of
from fl_experiments.app.config.unused import reason_unused, unused_keys
from fl_experiments.app.config.upgrade import upgrade
from fl_experiments.errors import InputError
from fl_experiments.records import recipe, results
from fl_experiments.records.report.layout import find_baseline, place_keys, require_row_keys
from fl_experiments.records.report.plain_text import table_rows
from fl_experiments.records.report.request import TableRequest
from fl_experiments.records.report.table import ResultsTable, build_table
from fl_experiments.records.results import StoredRun, as_typed

if TYPE_CHECKING:
    from pandas import DataFrame


def read_runs(folders: Iterable[str | Path]) -> list[StoredRun]:
    """Every run in or below `folders`, with its settings upgraded."""
    return results.read_runs(folders, upgrade)


def runs_in(folder: Path) -> list[StoredRun]:
    """The runs at any depth in a sweep's folder, which may have none yet."""
    has_runs = any(folder.glob("**/result.json")) or any(folder.glob("**/metrics.jsonl"))
    return read_runs([folder]) if has_runs else []


def load_results(*folders: str | Path) -> "DataFrame":
    """Read the outcome of every run in some folders.

    Args:
        *folders: Folders of runs or sweeps, or folders that hold such at any depth.

    Returns:
        A data frame with a row for each run, and a sweep's jobs in their own order. Its columns are `folder`,
        `status`, `rounds_done`, `engine_used`, `error` and `stopped` (why a callback stopped it); each setting under
        its config name, such as `algo` and `optimizer.lr`; the last round's metrics, such as `test/accuracy`;
        `best/round` and that round's metrics, such as `best/test/accuracy`; and the timings, such as `seconds/total`.
        What a run lacks is NaN or None.

    Raises:
        InputError: If a folder holds no run, or a run's `result.json` is damaged or from a newer format.

    Example:
        >>> import fl_experiments as fl
        >>> trained = fl.run("algo=fedprox", "rounds=2", quiet=True)
        >>> fl.load_results(trained.folder)[["algo", "status", "rounds_done"]].values.tolist()
        [['fedprox', 'finished', 2]]
    """
    import pandas

    return pandas.DataFrame([_result_row(run) for run in read_runs(folders)])


def load_metrics(*folders: str | Path) -> "DataFrame":
    """Read the metrics of every round of every run in some folders.

    Args:
        *folders: Folders of runs or sweeps, or folders that hold such at any depth.

    Returns:
        A data frame with a row for each run and round. Its columns are `folder`, `round` (from 1) and each metric,
        such as `train/loss` and `val/accuracy`. A metric that a round did not measure is NaN. For the runs'
        settings, merge it with the frame of `load_results` on `folder`.

    Raises:
        InputError: If a folder holds no run, or a run's `result.json` is damaged. A damaged line of
            `metrics.jsonl` is left out, with a warning.

    Example:
        >>> import fl_experiments as fl
        >>> trained = fl.run("rounds=3", quiet=True)
        >>> fl.load_metrics(trained.folder)["round"].tolist()
        [1, 2, 3]
    """
    import pandas

    rows = [{"folder": str(run.folder), **metrics} for run in read_runs(folders) for metrics in run.history]
    return pandas.DataFrame(rows) if rows else pandas.DataFrame(columns=["folder", "round"])


def write_report(folders: Sequence[Path], output: Path, target: float | None = None, **request: Any) -> str:
    """Compare the runs in `folders`, write the report's files into `output`, and return the text for the terminal.

    `target` is the validation score to which rounds are counted. `request` holds the arguments of `load_table`.
    """
    return write_report_of(read_runs(folders), folders, output, target, **request)


def write_report_of(
    runs: Sequence[StoredRun], folders: Sequence[Path], output: Path, target: float | None = None, **request: Any
) -> str:
    """As `write_report`, for the runs of `folders` that have been read already."""
    from fl_experiments.records.report.writing import write_files  # It loads the plotting libraries.

    title = ", ".join(folder.resolve().name for folder in folders)
    table = make_table(runs, TableRequest.parse(**request))
    return write_files(table, runs, title, output, target, _recipe_of(folders, output))


def reshape_report(folders: Sequence[Path], output: Path, **flags: Any) -> str:
    """As `write_report`. If this replaces a sweep's own table, its recipe notes the flags."""
    text = write_report(folders, output, **flags)
    given = {name: flag for name, flag in flags.items() if flag is not None}
    if (stored := _recipe_of(folders, output)) and stored.table != given:
        replace(stored, table=given).write(output / recipe.FOLDER)
    return text


def _recipe_of(folders: Sequence[Path], output: Path) -> recipe.Recipe | None:
    """The recipe of a sweep whose report is written into its own folder, or else None."""
    if {folder.resolve() for folder in folders} != {output.resolve()}:
        return None
    return recipe.Recipe.read(output / recipe.FOLDER)


def load_table(
    *folders: str | Path,
    rows: Any = None,
    columns: Any = None,
    baseline: Any = None,
    personal_apart: bool | None = None,
    round: str | int | None = None,
    metrics: Any = None,
    average: bool | None = None,
) -> "DataFrame":
    """Compare the runs in some folders, without writing anything.

    An argument that is not given comes from the `report` key of its name in the sweep's last command.

    Args:
        *folders: Folders of runs or sweeps, or folders that hold such at any depth.
        rows: The swept keys that make the rows, as a list or with commas. By default those that choose the method.
        columns: The same for the columns, which by default are the keys that change the problem.
        baseline: The row that the others are compared with, as `"algo=fedavg"` or `{"algo": "fedavg"}`. By default
            the first row.
        personal_apart: Whether personal models get columns of their own, in which `scored` is `personal`.
        round: The round that is scored and tuned on: `"last"`, `"best"`, or a number of last evaluations to average.
        metrics: Further metrics, each of which gets the columns `NAME_mean` and `NAME_std`.
        average: Whether to add each row's average over the conditions.

    Returns:
        The content of `table.csv`: a row for each cell of the table.

    Raises:
        InputError: If the runs cannot be read, or an argument names a key or a row that they lack.

    Example:
        >>> import fl_experiments as fl
        >>> runs = [fl.run(f"algo={algo}", "rounds=1", quiet=True) for algo in ("fedavg", "scaffold")]
        >>> sorted(fl.load_table(*(run.folder for run in runs))["algo"])
        ['fedavg', 'scaffold']
    """
    import pandas

    layout = {"rows": rows, "columns": columns, "baseline": baseline, "personal_apart": personal_apart}
    request = TableRequest.parse(**layout, round=round, metrics=metrics, average=average)
    headings, *lines = table_rows(make_table(read_runs(folders), request))
    lines = [[float("nan") if value is None else value for value in line] for line in lines]
    return pandas.DataFrame(lines, columns=headings)


def check_report(swept: Iterable[str], jobs: Sequence[Mapping[str, Any]] = (), **report: Any) -> None:
    """Raise InputError, before a sweep starts, if its table could not follow these `report` keys.

    `jobs` holds each job's flat settings, where they are known. With them, the baseline's values are checked too.
    """
    request = TableRequest.parse(**report)
    if not (request.rows or request.columns or request.baseline):
        return
    known = dict.fromkeys(key for job in jobs for key in job)
    keys = [key for key in swept if key != "seed" and (key in known or not jobs)]
    varying = [key for key in known if any(job.get(key) != jobs[0].get(key) for job in jobs)]
    layout = place_keys(keys, role_of, request, varying)
    require_row_keys(layout.rows, request.baseline)
    if labels := [tuple((key, as_typed(job[key])) for key in layout.rows if key in job) for job in jobs]:
        find_baseline(list(dict.fromkeys(labels)), layout.rows, request.baseline)


def make_table(runs: Sequence[StoredRun], request: TableRequest) -> ResultsTable:
    """The table of `runs`. What the request leaves open comes from the `report` keys of the command that ran last."""
    folders = {folder / recipe.FOLDER for run in runs if run.section("sweep") for folder in run.folder.parents[:3]}
    recipes = {folder / recipe.FILE: content for folder in folders if (content := recipe.Recipe.read(folder))}
    stored = _stored_request(runs, recipes)
    request = replace(request, is_provisional=not all(content.has_ended for content in recipes.values()))
    names = _declared_names(runs)
    try:
        return build_table(runs, role_of, _idle_keys, request.over(stored), names)
    except InputError as error:  # The stored keys were meant for a whole sweep, and these may be other runs.
        general = TableRequest(round=stored.round, names=stored.names, percent=stored.percent)
        table = build_table(runs, role_of, _idle_keys, request.over(general), names)
        table.advice.append(f"The runs' own report keys do not fit here, and are not used: {error}")
        return table


def _stored_request(runs: Sequence[StoredRun], recipes: Mapping[Path, recipe.Recipe]) -> TableRequest:
    """The `report` keys of the newest recipe or, if there is none, of the newest run."""
    keys_by_file = {file: stored.report for file, stored in recipes.items()}
    if not keys_by_file:
        keys_by_file = {
            run.folder / "result.json": config["report"] for run in runs if (config := run.section("config"))
        }
    if not keys_by_file:
        return TableRequest()
    newest = max(keys_by_file, key=lambda file: file.stat().st_mtime)
    return TableRequest.parse(**keys_by_file[newest])


def table_as_asked(runs: Sequence[StoredRun], request: TableRequest) -> ResultsTable:
    """The table of `runs`, whatever their folder has stored."""
    return build_table(runs, role_of, _idle_keys, request, {})


def planned_table(jobs: Mapping[str, Job], report: Mapping[str, Any]) -> ResultsTable:
    """The cells that a sweep's jobs will fill. Each job stands in it as a run whose folder is the job's name."""
    runs = [
        StoredRun(Path(name), "planned", job.settings, {"config": job.config, "sweep": job.sweep})
        for name, job in jobs.items()
    ]
    return table_as_asked(runs, TableRequest.parse(rows=report["rows"], columns=report["columns"]))


def _declared_names(runs: Sequence[StoredRun]) -> dict[str, str]:
    """The names that the runs' options declare. A run has recorded those of the user's own."""
    names = declared_names([BUILT_IN], {"": "config"})
    slots = (*checks.GROUPS, "algo.client")
    for slot, option in dict.fromkeys((slot, str(run.settings.get(slot))) for run in runs for slot in slots):
        names |= declared_names([BUILT_IN], {slot: option})
    return names | {key: name for run in runs for key, name in run.section("names").items()}


def _idle_keys(run: StoredRun) -> set[str]:
    """The settings that have no effect in a run, and so do not set it apart from others."""
    unused = unused_keys(config) if (config := run.section("config")) else {}
    idle = {key for key in run.settings if reason_unused(key, unused)}
    metrics = [run.section("select").get("metric") or "", *run.section("metrics")]
    if any("/personal/" in name for name in metrics) and not run.settings.get(FINETUNING):
        idle.add(FINETUNING)
    return idle


def _result_row(run: StoredRun) -> dict[str, Any]:
    best = run.section("best")
    return {
        "folder": str(run.folder),
        "status": run.status,
        "rounds_done": run.result.get("rounds"),  # `rounds` and `engine` are settings too.
        "engine_used": run.result.get("engine"),
        "error": run.result.get("error"),
        "stopped": run.result.get("stopped"),
        **run.settings,
        **run.section("metrics"),
        "best/round": best.get("round"),
        **{f"best/{name}": value for name, value in best.get("metrics", {}).items()},
        **{f"seconds/{name}": value for name, value in run.section("seconds").items()},
    }

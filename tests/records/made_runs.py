"""Run folders with chosen scores, for the tests of the report."""

import json

import pandas as pd

from fl_experiments.app.results import write_report

QUICK = "model=linear local.steps=2"
"""For real runs whose scores only have to differ."""


def write_run(root, settings, val=(0.5,), test=None, *, metric="accuracy", more=None, keys=None, **result):
    """A run with these scores in rounds 1, 2...; `val=None` is a run without validation data.

    It is a job of a sweep over all of `settings`, or over `keys`. `more` has other metrics' values by round.
    """
    index = len(list(root.glob("job*")))
    series = {f"test/{metric}": test or val}
    if val:
        series[f"val/{metric}"] = val
    series |= more or {}
    history = [{"round": at + 1} | {name: each[at] for name, each in series.items()} for at in range(len(test or val))]
    made = {"format": 1, "status": "finished", "settings": {"seed": 0} | settings, "metrics": history[-1]}
    made["sweep"] = {"index": index, "keys": [key for key in settings if key != "seed"] if keys is None else keys}
    if val:
        choose = min if metric.endswith("loss") else max
        made["best"] = {"metrics": history[list(val).index(choose(val))]}
        made["select"] = {"metric": f"val/{metric}", "mode": choose.__name__, "target": result.pop("target", None)}
    folder = root / f"job{index:03}"
    folder.mkdir(parents=True)
    (folder / "result.json").write_text(json.dumps(made | result))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in history))
    return folder


def write_seeds(root, settings, val, test, **result):
    """One run for each test score, all with the validation score `val`."""
    for seed, score in enumerate(test):
        write_run(root, settings | {"seed": seed}, [val], [score], **result)


def report(root, **keys):
    """Write the report, and give the terminal's text and table.csv."""
    return write_report([root], root, **keys), pd.read_csv(root / "table.csv")

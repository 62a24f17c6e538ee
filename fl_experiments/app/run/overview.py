"""A preview of the partition: the clients' sizes, their classes and a plot of both."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from fl_experiments.app.config.job import Destination, Job
from fl_experiments.app.run.build_data import build_federation
from fl_experiments.app.run.execution import picture
from fl_experiments.app.terminal import collect_log
from fl_experiments.data.federation import Federation
from fl_experiments.data.split_files import SPLIT_JSON, identity_of, split_file
from fl_experiments.records import claims
from fl_experiments.records.storage import escape_formula, to_json

PRINTED_CLIENTS = 30
PRINTED_CLASSES = 12
SPREADSHEET_ROWS = 1_000_000
"""A longer split is written as Parquet."""


def show_clients(job: Job, destination: Destination) -> None:
    """Print the clients of a job, and write them, their picture and the split into the destination."""
    with collect_log():
        federation = build_federation(job.config, torch.device("cpu"))
    parts = ("train", "unlabelled", "val", "test", "holdout")
    table = pd.DataFrame({part: getattr(federation, part).sizes for part in parts})
    table = table.loc[:, table.any()]
    size_columns = table.shape[1]
    if federation.class_names:
        counts = federation.class_counts(np.arange(len(table)))
        table = table.join(pd.DataFrame(counts, columns=[f"class {name}" for name in federation.class_names]))
    table.index = pd.Index(list(federation.names), name="client")

    print(f"Data: {federation.describe()}")
    sizes = federation.train.sizes + federation.unlabelled.sizes
    smallest, median, largest = np.quantile(sizes[federation.trainable], [0, 0.5, 1])
    print(f"Training rows of a client: {smallest:,.0f} to {largest:,.0f}, median {median:,.0f}\n")
    totals = table.sum().to_frame("all").T
    shown = pd.concat([table.head(PRINTED_CLIENTS), totals]).iloc[:, : size_columns + PRINTED_CLASSES]
    if federation.shift is not None:
        table.insert(size_columns, "shift", federation.shift)
        levels = [f"{level:.3g}" for level in federation.shift[:PRINTED_CLIENTS].tolist()]
        shown.insert(size_columns, "shift", [*levels, ""])
    print(shown.to_string())
    _write_files(table, federation, destination)


def _write_files(table: pd.DataFrame, federation: Federation, destination: Destination) -> None:
    if destination.chosen and claims.holds_run(destination.path):
        claims.require_unused(destination.path)
    if not destination.chosen:
        destination = replace(destination, path=destination.path.with_name(f"{destination.path.name}_preview"))
    folder = destination.folder()
    name, split = split_file(federation.client, federation.role, federation.names, SPREADSHEET_ROWS, federation.indices)
    files = {
        "clients.csv": table.rename(index=escape_formula).to_csv().encode(),
        "partition.png": picture(federation),
        name: split,
        SPLIT_JSON: to_json(identity_of(federation.content, federation.repeats)),
    }
    claims.write_preview(folder, files)
    print(f"\nAll clients and classes are in {folder / 'clients.csv'}, and their picture in {folder / 'partition.png'}")
    print(f"Each row's client and role are in {folder / name}, which partition=file reads")

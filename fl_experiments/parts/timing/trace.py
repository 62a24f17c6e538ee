"""`system=trace`: the clients' speeds, bandwidths and availabilities from a table."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from fl_experiments.core import randomness
from fl_experiments.data.federation import Federation
from fl_experiments.data.files.folders import warn_unused
from fl_experiments.data.files.quoting import brief
from fl_experiments.data.files.reading import existing
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.formats import read_table
from fl_experiments.data.files.tables.table import Table
from fl_experiments.data.keys import FileFormat
from fl_experiments.errors import InputError
from fl_experiments.parts.timing.system import Profiles, System
from fl_experiments.records.storage import escape_formula

log = logging.getLogger(__name__)

CLIENT = "client"
MEASURES = [field.name for field in fields(Profiles)]
CHANCES = ("availability", "dropout")


@dataclass(frozen=True, kw_only=True)
class Trace(System):
    """A table with a row for each client or kind of device. For a column that it lacks, the config key applies."""

    path: str | None

    def profiles(self, federation: Federation, seed: int) -> Profiles:
        table = read_table(existing(self.path, "system.path"), FileFormat(), [CLIENT, *MEASURES])
        columns = {name: column for name in MEASURES if (column := table.lookup(name))}
        if not columns or not len(table):
            raise InputError(
                f"{table.file} needs a header with one or more of the columns {', '.join(MEASURES)}, and a row for "
                f"each client. Its columns are {brief([*table.columns])}."
            )
        used = {*columns.values(), table.lookup(CLIENT)}
        warn_unused(table.file, "columns", [name for name in table.columns if name not in used])
        for name in columns:
            if getattr(self, name) != getattr(System, name):
                raise InputError(f"system.{name} is set, and {table.file} has that column too. Remove one.")

        rows = _row_of_each_client(table, federation, seed)
        values = {name: _read_column(table, column, name in CHANCES)[rows] for name, column in columns.items()}
        for name in MEASURES:
            if name in values:
                continue
            if getattr(self, name) is None:  # only download_bandwidth can be unset
                values[name] = values["bandwidth"]
            else:
                values[name] = np.full(len(rows), getattr(self, name), float)
        chance_to_upload = values["availability"] * (1 - values["dropout"])
        if not chance_to_upload[federation.trainable].any():
            raise InputError(f"In {table.file}, every client is never online or always drops out. Correct the table.")
        return Profiles(**values)


def _read_column(table: Table, column: str, is_chance: bool) -> np.ndarray:
    values = cells.checked_numbers(table, column, "Write it without a unit.").astype(float)
    is_sound = (values >= 0) & (values <= 1) if is_chance else values > 0
    if not is_sound.all():
        position = is_sound.argmin()
        wanted = "a chance from 0 to 1" if is_chance else "a number above 0"
        cell = cells.texts(table, column)[int(position)]
        raise table.error(position, f"the column '{column}' needs {wanted}, not '{cell}'. Correct the cell.")
    return values


def _row_of_each_client(table: Table, federation: Federation, seed: int) -> np.ndarray:
    """By name if the table has a column of clients. Else in order if the counts agree, or drawn at random."""
    clients = np.arange(len(federation.names))
    if (column := table.lookup(CLIENT)) is not None:
        return _rows_by_name(table, cells.texts(table, column).to_pylist(), federation)
    if len(table) == len(clients):
        log.info("%s has no column '%s', so its rows are the clients' in their order.", table.file, CLIENT)
        return clients
    log.info("%s has no column '%s', so each client draws one of its %d rows.", table.file, CLIENT, len(table))
    return (randomness.fractions(randomness.key(seed, "system", "row"), clients) * len(table)).astype(int)


def _rows_by_name(table: Table, listed: Sequence[str], federation: Federation) -> np.ndarray:
    """Each client's row, by its name as it stands in the data or as clients.csv writes it."""
    row_of: dict[str, int] = {}
    for position, name in enumerate(listed):
        if row_of.setdefault(escape_formula(name.strip()), position) != position:
            raise table.error(position, f"the client '{name}' is listed twice. Keep one row for each.")
    rows = np.array([row_of.pop(escape_formula(name), -1) for name in federation.names])
    missing = federation.trainable[rows[federation.trainable] < 0]
    if len(missing):
        names = [federation.names[client] for client in missing[:100]]
        unknown = f" It lists {brief([*row_of])}, which are no clients of the run." if row_of else ""
        raise InputError(
            f"{table.file} has no row for the clients {brief(names)}."
            f"{unknown} Name each client as clients.csv does, or remove the column '{CLIENT}' to deal the rows out."
        )
    warn_unused(table.file, "clients", [*row_of])
    return rows

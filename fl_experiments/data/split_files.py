"""A split as a file: which row has which client and role. `partition=file` reads it, or plain lists of indices."""

import io
import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fl_experiments.data.dataset import Dataset
from fl_experiments.data.files.folders import SPLIT_WORDS, warn_unused
from fl_experiments.data.files.index_lists import COLUMNS, is_table_of_rows, read_index_lists
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.quoting import brief, quoted
from fl_experiments.data.files.reading import existing, read_text, suffix_of
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.formats import read_table
from fl_experiments.data.files.tables.table import Table
from fl_experiments.data.keys import FileFormat
from fl_experiments.data.repeats import Repeats, repeats_in
from fl_experiments.data.roles import TRAINING_ROLES, Role, Splitting
from fl_experiments.data.targets import numbers_in_order
from fl_experiments.errors import InputError, no_effect
from fl_experiments.records.outcome import read_result
from fl_experiments.records.storage import escape_formula

log = logging.getLogger(__name__)

SPLIT_CSV = "split.csv"
SPLIT_PARQUET = "split.parquet"
SPLIT_JSON = "split.json"
_ROLES = {role.name.lower(): role for role in Role}
_ROLE_WORDS = {word: _ROLES[split] for word, split in SPLIT_WORDS.items()} | _ROLES
_KEYS = {
    Role.UNLABELLED: "labelled_fraction",
    Role.VAL: "val_fraction",
    Role.TEST: "test_fraction",
    Role.HOLDOUT: "holdout_clients",
    Role.SERVER: "server_fraction",
}


def split_file(
    client: np.ndarray, role: np.ndarray, names: Sequence[str], most_csv_rows: int, indices: np.ndarray | None = None
) -> tuple[str, bytes]:
    """The name and content of a file with the columns `row`, `client` and `role`: CSV, or Parquet if it is long.

    A client without rows gets a last line without a row, so that the clients come back with the same numbers.
    """
    is_csv = len(client) <= most_csv_rows
    rows = np.arange(len(client)) if indices is None else indices
    sizes = np.bincount(client + 1, minlength=len(names) + 1)[1:]
    empty_clients = np.flatnonzero(sizes == 0).astype(client.dtype)
    owners = np.concatenate([client, empty_clients])
    has_no_row = np.arange(len(client) + len(empty_clients)) >= len(client)
    roles = pa.array(np.concatenate([role, np.zeros_like(empty_clients, role.dtype)]), mask=has_no_row)
    texts = pa.array([*map(escape_formula, names)] if is_csv else names[:], pa.string())
    table = pa.table(
        {
            "row": pa.array(np.concatenate([rows, np.zeros_like(empty_clients)]).astype(np.int32), mask=has_no_row),
            "client": pa.DictionaryArray.from_arrays(pa.array(owners, mask=owners < 0), texts),
            "role": pa.DictionaryArray.from_arrays(roles, list(_ROLES)),
        }
    )
    content = io.BytesIO()
    if is_csv:
        pyarrow.csv.write_csv(table, content)
        return SPLIT_CSV, content.getvalue()

    from pyarrow import parquet

    options = {"use_dictionary": ["client", "role"], "column_encoding": {"row": "DELTA_BINARY_PACKED"}}
    parquet.write_table(table, content, len(table), compression="zstd", write_statistics=False, **options)
    return SPLIT_PARQUET, content.getvalue()


def identity_of(content: str, repeats: Repeats | None) -> dict[str, str]:
    """What `split.json` says about the data that a split is for: its fingerprint, and a hash of its inputs alone."""
    identity = {"content": content}
    if repeats:
        identity["inputs"] = repeats.digest
    return identity


def _require_same_data(folder: Path, dataset: Dataset) -> None:
    """Refuse the split of a run or a preview on other rows. Other labels, clients or scales do not matter."""
    try:
        stored = json.loads((folder / SPLIT_JSON).read_bytes())
    except (OSError, ValueError):
        stored = {"content": read_result(folder).get("fingerprint", "").rpartition("-")[0]}
    if stored.get("content") in ("", dataset.fingerprint):
        return
    if "inputs" not in stored or stored["inputs"] != repeats_in(dataset).digest:
        raise InputError(
            f"The split in {folder} was made for other data, so its indices would name other rows. Check data.path. If "
            "these are the same rows in the same order, copy the split's file to another folder, and name that copy."
        )


@dataclass(frozen=True, eq=False)
class GivenSplit:
    """What a file says about each row of a dataset."""

    client: np.ndarray
    """A position in `names`, or -1."""
    role: np.ndarray
    """A `Role`, or -1 for a row that the file does not list."""
    names: Sequence[str]
    states_roles: bool
    """Whether the file has a column of roles, so that no validation or test rows are to be drawn."""

    def merge_roles(self, data_roles: np.ndarray, splitting: Splitting) -> tuple[np.ndarray, set[Role]]:
        """Each row's role, by the file or else by the data; and the roles that are not to be drawn.

        A row that is not listed is unused, unless it is in the data's own test set and the file lists no test rows.
        The same holds for validation, and for the server's own rows.
        """
        listed = {Role(role) for role in np.unique(self.role[self.role >= 0])}
        left_out = (self.role < 0) & np.isin(data_roles, [Role.TRAIN, *listed])
        if left_out.any():
            log.warning(
                "partition.path does not list %d of the %d rows, which are not used.", left_out.sum(), len(data_roles)
            )
        settled = set(listed)
        if self.states_roles:
            settled |= {Role.VAL, Role.TEST}
        for role, key in _KEYS.items():
            if role in settled and getattr(splitting, key) != getattr(Splitting, key):
                self._require_agreement(role, splitting)
                shown = "data.server_fraction or replay.fraction" if role == Role.SERVER else f"data.{key}"
                log.warning(
                    "%s does not choose the %s rows, since partition.path gives them.", shown, role.name.lower()
                )
        if Role.SERVER in listed and not splitting.server_fraction and Role.SERVER not in data_roles:
            log.warning("partition.path gives rows to the server. Only replay and some algorithms use them.")
        merged = np.where(self.role < 0, data_roles, self.role).astype(np.int8)
        merged[left_out] = Role.UNUSED
        return merged, settled

    def _require_agreement(self, role: Role, splitting: Splitting) -> None:
        """Refuse a key that contradicts the file, since the results would be reported under its value."""
        count = np.bincount(self.role[self.role >= 0], minlength=len(Role))
        if role == Role.UNLABELLED:
            labelled = count[Role.TRAIN] / (count[Role.TRAIN] + count[role])
            if abs(labelled - (splitting.labelled_fraction or 1)) > 0.05:
                raise InputError(
                    f"partition.path labels its own share of the rows. Set data.labelled_fraction={labelled:.2f}."
                )
        if role == Role.HOLDOUT and isinstance(splitting.holdout_clients, tuple):
            held = {self.names[client] for client in np.unique(self.client[self.role == role]) if client >= 0}
            if held != set(splitting.holdout_clients):
                raise no_effect("data.holdout_clients", "partition.path holds out other clients")


@dataclass(frozen=True, kw_only=True)
class FromFile:
    """The split that a file gives: a table of rows and clients, or a list of indices for each client."""

    path: str | None
    seed: int | None

    def read(self, dataset: Dataset) -> GivenSplit:
        """Read the file, and check it against the dataset."""
        path = existing(self.path, "partition.path")
        for name in (SPLIT_CSV, SPLIT_PARQUET):
            if (path / name).is_file():
                path = path / name
                break
        if path.name in (SPLIT_CSV, SPLIT_PARQUET):
            _require_same_data(path.parent, dataset)
        indices = np.arange(dataset.size) if dataset.indices is None else dataset.indices
        if is_table_of_rows(path):
            listing = _read_table(path)
            if listing.states_roles and _is_format_2(listing, dataset):
                indices = np.arange(dataset.size)
        else:
            listing = _read_lists(path)
            listing = listing._replace(rows=_as_rows_of_all_data(listing, indices, dataset, path))
        _check(listing, indices, dataset, path)

        positions = _positions(listing.rows, indices)
        is_kept = positions >= 0  # the data skips rows that have no label
        positions = positions[is_kept]
        names = _ordered_names(listing.names, dataset)
        check_limit(len(names), "clients", path)
        client_of_code = cells.positions(pa.array(listing.names, pa.large_string()), list(names))
        client = np.full(dataset.size, -1, np.int32)
        client[positions] = np.append(client_of_code, -1)[listing.codes[is_kept]]
        role = np.full(dataset.size, -1, np.int8)
        role[positions] = listing.roles[is_kept]
        log.info("%s: %s rows for %s clients (%s).", path, f"{len(positions):,}", f"{len(names):,}", brief(names))
        return GivenSplit(client, role, names, listing.states_roles)


class _Listing(NamedTuple):
    """The entries of a file, before they are matched with a dataset.

    Attributes:
        rows: Each entry's row index.
        codes: Each entry's client, as a position in `names`, or -1.
        roles: Each entry's `Role`.
        names: The clients, in the file's order.
        states_roles: Whether the file has a column of roles.
    """

    rows: np.ndarray
    codes: np.ndarray
    roles: np.ndarray
    names: list[str]
    states_roles: bool


def _read_table(path: Path) -> _Listing:
    table = read_table(path, FileFormat(), ["row", "index", "client", "role", "split"])
    column = {key: next(filter(None, map(table.lookup, names)), None) for key, names in COLUMNS.items()}
    others = [name for name in table.columns if name not in column.values()]
    has_unnamed_index = suffix_of(path) in (".csv", ".tsv") and re.match(r'("")?[,;\t]', read_text(path))
    if column["row"] is None and (others or has_unnamed_index):  # Alone, the column of clients has a line for each row.
        raise InputError(
            f"{path} has no column 'row'. Give that name to the column of row indices, or remove the other columns."
        )
    warn_unused(path, "columns", others)
    codes, names = _read_clients(table, column["client"] or "client")

    rows = np.arange(len(table), dtype=float)
    if column["row"] is not None:
        rows = cells.checked_numbers(table, column["row"], "Correct it.")
    has_row = ~np.isnan(rows)
    roles = np.zeros(len(table), np.int8)
    if column["role"] is not None:
        roles = _read_roles(table, column["role"], has_row)
    if (wrong := has_row & (rows != np.floor(rows))).any():
        raise table.error(wrong.argmax(), f"the row {rows[wrong.argmax()]} is not a whole number. Correct it.")
    rows = rows[has_row].clip(-1, 2**62).astype(np.int64)
    return _Listing(rows, codes[has_row], roles[has_row], names, states_roles=column["role"] is not None)


def _read_clients(table: Table, column: str) -> tuple[np.ndarray, list[str]]:
    """Each line's client as a position among the names, or -1 for an empty cell; and those names."""
    coded = cells.texts(table, table.find(column, "partition.path")).dictionary_encode()
    # `split_file` escapes a name that a spreadsheet would take for a formula.
    texts = [text[1:] if text and escape_formula(text[1:]) == text else text for text in coded.dictionary.to_pylist()]
    is_named = [bool(text) for text in texts]
    code_of_text = np.where(is_named, np.cumsum(is_named) - 1, -1)
    return code_of_text[coded.indices.to_numpy()], [text for text in texts if text]


def _read_roles(table: Table, column: str, has_row: np.ndarray) -> np.ndarray:
    words = cells.texts(table, column).dictionary_encode()
    role_of_word = np.array([_ROLE_WORDS.get(word.lower(), -1) for word in words.dictionary.to_pylist()], np.int8)
    roles = role_of_word[words.indices.to_numpy()]
    if (wrong := has_row & (roles < 0)).any():
        raise table.error(wrong.argmax(), f"the role {quoted(words[wrong.argmax()])} is none of {', '.join(_ROLES)}.")
    if (wrong := ~has_row & (roles >= 0)).any():
        raise table.error(wrong.argmax(), "there is a role, but no row index. Fill it in, or remove the line.")
    return roles


def _positions(rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Where the rows of these indices stand in the dataset, or -1 for one that was skipped."""
    position = np.full(max(rows.max(initial=0), indices.max()) + 1, -1)
    position[indices] = np.arange(len(indices))
    return position[rows]


def _is_format_2(listing: _Listing, dataset: Dataset) -> bool:
    """Whether this is a split of format 2, which counts the dataset's rows and not those of the files."""
    if not np.array_equal(listing.rows, np.arange(dataset.size)):
        return False
    trains = np.isin(listing.roles, TRAINING_ROLES)
    return not any(marks is not None and trains[marks].any() for marks in (dataset.is_val, dataset.is_test))


def _read_lists(path: Path) -> _Listing:
    lists = read_index_lists(path)
    names = list(dict.fromkeys(entry.client for entry in lists if entry.client))
    code_of = {name: code for code, name in enumerate(names)}
    sizes = [len(entry.rows) for entry in lists]
    rows = np.concatenate([entry.rows for entry in lists])
    codes = np.repeat([code_of.get(entry.client, -1) for entry in lists], sizes)
    roles = np.repeat([_ROLES[entry.split] for entry in lists], sizes).astype(np.int8)
    return _Listing(rows, codes, roles, names, states_roles=False)


def _as_rows_of_all_data(listing: _Listing, indices: np.ndarray, dataset: Dataset, path: Path) -> np.ndarray:
    """The indices as rows of the whole data. Test indices may count from the start of the data's own test set.

    They do if they repeat training indices. If they could also name training rows, the file is refused. The same holds
    for validation.
    """
    rows = listing.rows.copy()
    trained = rows[listing.roles == Role.TRAIN]
    for role, marks in ((Role.VAL, dataset.is_val), (Role.TEST, dataset.is_test)):
        listed = rows[listing.roles == role]
        kind = role.name.lower()
        if marks is None or not len(listed):
            continue
        held = indices[marks]
        others = indices[~marks]
        is_interleaved = ((others > held.min()) & (others < held.max())).any()
        if not is_interleaved:  # the set is a file of its own, whose skipped rows count too
            held = np.arange(held.min(), held.max() + 1)
        if not 0 <= listed.min() <= listed.max() < len(held):
            continue
        if np.isin(listed, trained).any():
            log.info("%s: the %s indices count within the data's own %s rows.", path, kind, kind)
            rows[listing.roles == role] = held[listed]
        elif not np.isin(listed, held).all():
            raise InputError(
                f"{path}: the {kind} indices may count within the data's own {kind} rows, or within all rows. Save the "
                f"split as a table with the columns row, client and role. Its rows count within all rows, among which "
                f"the data's own {kind} rows start at {held[0]}."
            )
    return rows


def _check(listing: _Listing, indices: np.ndarray, dataset: Dataset, path: Path) -> None:
    """Refuse rows that do not exist, are listed twice, lack a client, or get a role that the data rules out."""
    rows = listing.rows
    roles = listing.roles
    count = max(int(indices.max()) + 1, dataset.rows_in_files)
    if (outside := (rows < 0) | (rows >= count)).any():
        fix = "Subtract 1 from each index." if (rows.min(), rows.max()) == (1, count) else "Check the data keys."
        raise InputError(
            f"{path} lists the row {rows[outside.argmax()]}, but the data's rows are 0 to {count - 1}. {fix}"
        )
    if (counts := np.bincount(rows, minlength=1)).max() > 1:
        raise InputError(
            f"{path} lists the row {(counts > 1).argmax()} more than once, but a row can have only one client and "
            "one role. Remove the repeats."
        )
    trains = np.isin(roles, TRAINING_ROLES)
    for kind, marks in (("validation", dataset.is_val), ("test", dataset.is_test)):
        if marks is not None and (leaks := trains & np.isin(rows, indices[marks])).any():
            raise InputError(
                f"{path} would train on the row {rows[leaks.argmax()]}, which is one of the data's own {kind} rows. "
                f"They start at {indices[marks].min()}, counting from 0. To deal them out too, save all as one set."
            )
    if dataset.is_server is not None:
        is_server_row = np.isin(rows, indices[dataset.is_server])
        if (wrong := is_server_row & ~np.isin(roles, (Role.SERVER, Role.UNUSED))).any():
            raise InputError(
                f"{path} gives away the row {rows[wrong.argmax()]}, which is in data.server_path. The server's rows "
                f"start at {indices[dataset.is_server].min()}, counting from 0. Remove them from the split."
            )
        if ((roles == Role.SERVER) & ~is_server_row & np.isin(rows, indices)).any():
            raise InputError(
                f"{path} gives training rows to the server, which has its own. Remove data.server_path, or use "
                "another split."
            )
    if (ownerless := (listing.codes < 0) & np.isin(roles, (Role.TRAIN, Role.UNLABELLED, Role.HOLDOUT))).any():
        raise InputError(f"{path} gives the row {rows[ownerless.argmax()]} no client. Name one, or remove the row.")


def _ordered_names(names: list[str], dataset: Dataset) -> Sequence[str]:
    """The data's own order if these are its clients; else whole numbers by their value, and other names sorted."""
    if len(names) == len(dataset.client_names) and set(names) == set(dataset.client_names):
        return dataset.client_names
    return numbers_in_order(sorted(names))

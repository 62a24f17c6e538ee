"""A split as a file: which row has which client and role. `partition=file` reads it, or plain lists of indices."""

import io
import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fl_experiments.data.dataset import Dataset
from fl_experiments.data.files.folders import SPLIT_WORDS, name_unused
from fl_experiments.data.files.index_lists import COLUMNS, IndexList, is_table_of_rows, read_index_lists
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.quoting import brief, quoted
from fl_experiments.data.files.reading import existing, read_text, suffix_of
from fl_experiments.data.files.tables import cells
from fl_experiments.data.files.tables.formats import read_table
from fl_experiments.data.keys import FileFormat
from fl_experiments.data.repeats import Repeats, repeats_in
from fl_experiments.data.roles import TRAINING_ROLES, Role, Splitting
from fl_experiments.data.targets import numbers_in_order
from fl_experiments.errors import InputError, no_effect
from fl_experiments.records.outcome import read_result
from fl_experiments.records.storage import inert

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
    idle = np.flatnonzero(np.bincount(client + 1, minlength=len(names) + 1)[1:] == 0).astype(client.dtype)
    owners = np.concatenate([client, idle])
    is_idle = np.arange(len(client) + len(idle)) >= len(client)
    roles = pa.array(np.concatenate([role, np.zeros_like(idle, role.dtype)]), mask=is_idle)
    texts = pa.array([*map(inert, names)] if is_csv else names[:], pa.string())
    table = pa.table(
        {
            "row": pa.array(np.concatenate([rows, np.zeros_like(idle)]).astype(np.int32), mask=is_idle),
            "client": pa.DictionaryArray.from_arrays(pa.array(owners, mask=owners < 0), texts),
            "role": pa.DictionaryArray.from_arrays(roles, list(_ROLES)),
        }
    )
    content = io.BytesIO()
    if is_csv:
        pyarrow.csv.write_csv(table, content)
    else:
        from pyarrow import parquet

        options = {"use_dictionary": ["client", "role"], "column_encoding": {"row": "DELTA_BINARY_PACKED"}}
        parquet.write_table(table, content, len(table), compression="zstd", write_statistics=False, **options)
    return SPLIT_CSV if is_csv else SPLIT_PARQUET, content.getvalue()


def identity_of(content: str, repeats: Repeats | None) -> dict[str, str]:
    """What `split.json` says about the data that a split is for: its fingerprint, and a hash of its inputs alone."""
    return {"content": content} | ({"inputs": repeats.digest} if repeats else {})


def _require_same_data(folder: Path, dataset: Dataset) -> None:
    """Refuse the split of a run or a preview on other rows. Other labels, clients or scales do not matter."""
    try:
        stored = json.loads((folder / SPLIT_JSON).read_bytes())
    except (OSError, ValueError):
        stored = {"content": read_result(folder).get("fingerprint", "").rpartition("-")[0]}
    if stored.get("content") in ("", dataset.fingerprint):
        return
    if "inputs" not in stored or stored["inputs"] != identity_of("", repeats_in(dataset))["inputs"]:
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

    def roles_over(self, own: np.ndarray, splitting: Splitting) -> tuple[np.ndarray, set[Role]]:
        """Each row's role given the data's `own`, and the roles that the file settles.

        A row that is not listed is unused, unless it is in the data's own test set and the file lists no test rows.
        The same holds for validation, and for the server's own rows.
        """
        listed = {Role(role) for role in np.unique(self.role[self.role >= 0])}
        left_out = (self.role < 0) & np.isin(own, [Role.TRAIN, *listed])
        if left_out.any():
            log.warning("partition.path does not list %d of the %d rows, which are not used.", left_out.sum(), len(own))
        settled = listed | ({Role.VAL, Role.TEST} if self.states_roles else set())
        for role, key in _KEYS.items():
            if role in settled and getattr(splitting, key) != getattr(Splitting, key):
                self._require_agreement(role, splitting)
                shown = "data.server_fraction or replay.fraction" if role == Role.SERVER else f"data.{key}"
                log.warning(
                    "%s does not choose the %s rows, since partition.path gives them.", shown, role.name.lower()
                )
        if Role.SERVER in listed and not splitting.server_fraction and Role.SERVER not in own:
            log.warning("partition.path gives rows to the server. Only replay and some algorithms use them.")
        return np.where(left_out, Role.UNUSED, np.where(self.role < 0, own, self.role)).astype(np.int8), settled

    def _require_agreement(self, role: Role, splitting: Splitting) -> None:
        """Refuse a key that would put its name on the results of another problem."""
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
        path = next((path / name for name in (SPLIT_CSV, SPLIT_PARQUET) if (path / name).is_file()), path)
        if path.name in (SPLIT_CSV, SPLIT_PARQUET):
            _require_same_data(path.parent, dataset)
        indices = np.arange(dataset.size) if dataset.indices is None else dataset.indices
        if is_table_of_rows(path):
            rows, codes, roles, found, states_roles = _read_rows(path)
            if states_roles and _counts_positions(rows, roles, dataset):
                indices = np.arange(dataset.size)
        else:
            rows, codes, roles, found = _end_to_end(read_index_lists(path))
            rows = _within_own_sets(rows, roles, indices, dataset, path)
            states_roles = False
        _check(rows, codes, roles, indices, dataset, path)
        rows = _positions(rows, indices)
        rows, codes, roles = (each[rows >= 0] for each in (rows, codes, roles))  # without those that have no label
        names = _in_order(found, dataset)
        check_limit(len(names), "clients", path)
        client = np.full(dataset.size, -1, np.int32)
        role = np.full(dataset.size, -1, np.int8)
        client[rows] = np.append(cells.positions(pa.array(found, pa.large_string()), list(names)), -1)[codes]
        role[rows] = roles
        log.info("%s: %s rows for %s clients (%s).", path, f"{len(rows):,}", f"{len(names):,}", brief(names))
        return GivenSplit(client, role, names, states_roles)


def _read_rows(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[str], bool]:
    """The rows of a table, their clients as positions among the names or -1, their roles, and the names."""
    table = read_table(path, FileFormat(), ["row", "index", "client", "role", "split"])
    column = {key: next(filter(None, map(table.lookup, names)), None) for key, names in COLUMNS.items()}
    others = [name for name in table.columns if name not in column.values()]
    is_indexed = suffix_of(path) in (".csv", ".tsv") and re.match(r'("")?[,;\t]', read_text(path))
    if column["row"] is None and (others or is_indexed):  # Alone, the column of clients has a line for each row.
        raise InputError(
            f"{path} has no column 'row'. Give that name to the column of row indices, or remove the other columns."
        )
    name_unused(path, "columns", others)
    coded = cells.texts(table, table.find(column["client"] or "client", "partition.path")).dictionary_encode()
    found = [name[1:] if name and inert(name[1:]) == name else name for name in coded.dictionary.to_pylist()]
    number = np.cumsum([bool(name) for name in found]) - 1
    codes = np.where([bool(name) for name in found], number, -1)[coded.indices.to_numpy()]
    rows = np.arange(len(table), dtype=float)
    if column["row"] is not None:
        rows = cells.checked_numbers(table, column["row"], "Correct it.")
    listed = ~np.isnan(rows)
    roles = np.zeros(len(table), np.int8)
    if column["role"] is not None:
        words = cells.texts(table, column["role"]).dictionary_encode()
        roles = np.array([_ROLE_WORDS.get(word.lower(), -1) for word in words.dictionary.to_pylist()], np.int8)
        roles = roles[words.indices.to_numpy()]
        if (wrong := listed & (roles < 0)).any():
            raise table.error(
                wrong.argmax(), f"the role {quoted(words[wrong.argmax()])} is none of {', '.join(_ROLES)}."
            )
        if (wrong := ~listed & (roles >= 0)).any():
            raise table.error(wrong.argmax(), "there is a role, but no row index. Fill it in, or remove the line.")
    if (wrong := listed & (rows != np.floor(rows))).any():
        raise table.error(wrong.argmax(), f"the row {rows[wrong.argmax()]} is not a whole number. Correct it.")
    rows = rows[listed].clip(-1, 2**62).astype(np.int64)
    return rows, codes[listed], roles[listed], [*filter(None, found)], column["role"] is not None


def _positions(rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Where the rows of these indices stand in the dataset, or -1 for one that was skipped."""
    position = np.full(max(rows.max(initial=0), indices.max()) + 1, -1)
    position[indices] = np.arange(len(indices))
    return position[rows]


def _counts_positions(rows: np.ndarray, roles: np.ndarray, dataset: Dataset) -> bool:
    """Whether this is a split of format 2, which counts the dataset's rows and not those of the files."""
    if not np.array_equal(rows, np.arange(dataset.size)):
        return False
    trains = np.isin(roles, TRAINING_ROLES)
    return not any(marks is not None and trains[marks].any() for marks in (dataset.is_val, dataset.is_test))


def _end_to_end(lists: list[IndexList]) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[str]]:
    number = {name: code for code, name in enumerate(dict.fromkeys(each.client for each in lists if each.client))}
    sizes = [len(each.rows) for each in lists]
    codes = np.repeat([number.get(each.client, -1) for each in lists], sizes)
    roles = np.repeat([_ROLES[each.split] for each in lists], sizes).astype(np.int8)
    return np.concatenate([each.rows for each in lists]), codes, roles, list(number)


def _within_own_sets(
    rows: np.ndarray, roles: np.ndarray, indices: np.ndarray, dataset: Dataset, path: Path
) -> np.ndarray:
    """The indices as rows of the whole data. Test indices may count from the start of the data's own test set.

    They do if they repeat training indices. If they could also name training rows, the file is refused. The same holds
    for validation.
    """
    rows, trained = rows.copy(), rows[roles == Role.TRAIN]
    for role, marks in ((Role.VAL, dataset.is_val), (Role.TEST, dataset.is_test)):
        listed = rows[roles == role]
        kind = role.name.lower()
        if marks is None or not len(listed):
            continue
        own = indices[marks]
        if not ((indices[~marks] > own.min()) & (indices[~marks] < own.max())).any():  # a file, with skipped rows
            own = np.arange(own.min(), own.max() + 1)
        if not 0 <= listed.min() <= listed.max() < len(own):
            continue
        if np.isin(listed, trained).any():
            log.info("%s: the %s indices count within the data's own %s rows.", path, kind, kind)
            rows[roles == role] = own[listed]
        elif not np.isin(listed, own).all():
            raise InputError(
                f"{path}: the {kind} indices may count within the data's own {kind} rows, or within all rows. Save the "
                f"split as a table with the columns row, client and role. Its rows count within all rows, among which "
                f"the data's own {kind} rows start at {own[0]}."
            )
    return rows


def _check(
    rows: np.ndarray, codes: np.ndarray, roles: np.ndarray, indices: np.ndarray, dataset: Dataset, path: Path
) -> None:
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
        is_own = np.isin(rows, indices[dataset.is_server])
        if (wrong := is_own & ~np.isin(roles, (Role.SERVER, Role.UNUSED))).any():
            raise InputError(
                f"{path} gives away the row {rows[wrong.argmax()]}, which is in data.server_path. The server's rows "
                f"start at {indices[dataset.is_server].min()}, counting from 0. Remove them from the split."
            )
        if ((roles == Role.SERVER) & ~is_own & np.isin(rows, indices)).any():
            raise InputError(
                f"{path} gives training rows to the server, which has its own. Remove data.server_path, or use "
                "another split."
            )
    if (ownerless := (codes < 0) & np.isin(roles, (Role.TRAIN, Role.UNLABELLED, Role.HOLDOUT))).any():
        raise InputError(f"{path} gives the row {rows[ownerless.argmax()]} no client. Name one, or remove the row.")


def _in_order(found: list[str], dataset: Dataset) -> Sequence[str]:
    """The data's own order if these are its clients; else whole numbers by their value, and other names sorted."""
    if len(found) == len(dataset.client_names) and set(found) == set(dataset.client_names):
        return dataset.client_names
    return numbers_in_order(sorted(found))

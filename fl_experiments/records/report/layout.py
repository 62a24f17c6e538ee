"""Which keys make the table's rows, which its columns, and which are tuned."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from fl_experiments.errors import InputError, suggest
from fl_experiments.records.report.grouping import distinguishing_keys, outermost
from fl_experiments.records.report.request import Label, TableRequest
from fl_experiments.records.report.roles import KeyRole
from fl_experiments.records.report.settings import Setting

RoleOf = Callable[[str], KeyRole]
CONDITIONS = (KeyRole.CONDITION, KeyRole.RESOURCE)


@dataclass(frozen=True)
class TableLayout:
    """Each key that tells the settings apart, in its place."""

    keys: list[str]
    """All of them, in the sweep's order."""
    rows: list[str]
    columns: list[str]

    @property
    def tuned(self) -> list[str]:
        """The keys that make neither rows nor columns."""
        return [key for key in self.keys if key not in (*self.rows, *self.columns)]


def place_keys(
    keys: Sequence[str], role_of: RoleOf, request: TableRequest, others: Sequence[str] = (), is_halving: bool = False
) -> TableLayout:
    """The layout of these swept keys. The request may also name `others`, which vary without being swept.

    Without a swept method the tuned keys make the rows, except under halving, where settings compete within a row.
    """
    named = [*(request.rows or ()), *(request.columns or ())]
    for place, requested in (("rows", request.rows), ("columns", request.columns)):
        for key in requested or ():
            if key == "seed":
                raise InputError(f"The table's {place} cannot be seeds, since each cell is their mean. Remove seed.")
            if key not in (*keys, *others):
                raise InputError(f"The table's {place} name {key}, which is not swept. {suggest(key, keys)}")
            if named.count(key) > 1:
                raise InputError(f"{key} is named twice among the table's rows and columns. Remove one.")

    free = [key for key in keys if key not in named]
    kept_apart = CONDITIONS if request.columns is None else (KeyRole.CONDITION,)
    columns = [*(request.columns or ()), *(key for key in free if role_of(key) in kept_apart)]
    free = [key for key in free if key not in columns]
    methods = [key for key in free if role_of(key) is KeyRole.METHOD]
    if request.rows is not None:
        rows = list(request.rows)
    elif methods or is_halving:
        rows = methods
    else:
        rows = free
    return TableLayout(list(dict.fromkeys([*keys, *named])), rows, columns)


def lay_out(settings: Sequence[Setting], role_of: RoleOf, request: TableRequest) -> tuple[TableLayout, list[str]]:
    """The layout for stored runs, and the keys that differ among them although it does not show them.

    Runs that come from no single sweep can differ in any key. A condition or a method among those is never left out.
    """
    keys, others = distinguishing_keys([setting.runs for setting in settings])
    runs = [run for setting in settings for run in setting.runs]
    commands = {(frozenset(run.swept), run.section("sweep").get("fixed")) for run in runs}
    # Within one command, a model or a length that goes with a method was chosen for it, and makes no column.
    conditions = (KeyRole.CONDITION,) if len(commands) == 1 and runs[0].swept else CONDITIONS

    def add_hidden(roles: Sequence[KeyRole], within: Sequence[KeyRole]) -> None:
        """Add keys of these roles, until none differs between settings that agree in the keys `within`."""
        candidates = [key for key in others if role_of(key) in roles]
        while hidden := _varying(candidates, settings, [key for key in keys if role_of(key) in within]):
            keys.append(outermost(hidden)[0])

    add_hidden(conditions, within=CONDITIONS)
    add_hidden([KeyRole.METHOD], within=[*CONDITIONS, KeyRole.METHOD])
    is_halving = all("grid_seeds" in run.section("sweep") for run in runs)
    layout = place_keys(keys, role_of, request, others, is_halving)
    unshown = _varying([key for key in others if key not in layout.keys], settings, layout.columns)
    return layout, [key for key in outermost([*layout.keys, *unshown]) if key not in layout.keys]


def find_baseline(rows: Sequence[Label], row_keys: Sequence[str], baseline: Label | None) -> Label:
    """The first row that has the baseline's values; by default the first of all."""
    require_row_keys(row_keys, baseline)
    wanted = baseline or ()
    for row in rows:
        if all(_has_value(row, key, value) for key, value in wanted):
            return row
    known = "; ".join(label_text(row) for row in rows[:12])
    if len(rows) > 12:
        known += "; ..."
    raise InputError(f"No row of the table is the baseline {label_text(wanted)}. Choose from: {known}.")


def _has_value(row: Label, key: str, value: str) -> bool:
    """Whether a row has this value under the key, or under any key if that is empty."""
    return any(key in ("", row_key) and _same(value, text) for row_key, text in row)


def require_row_keys(row_keys: Sequence[str], baseline: Label | None) -> None:
    """Refuse a baseline that names a key which makes no rows."""
    for key, _ in baseline or ():
        if key and key not in row_keys:
            raise InputError(f"The baseline names {key}, which is no key of the rows. {suggest(key, row_keys)}")


def label_text(label: Label) -> str:
    """A label as on the command line, such as `algo=fedprox algo.mu=0.1`."""
    return " ".join(f"{key}={value}" if key else value for key, value in label)


def _varying(candidates: Iterable[str], settings: Sequence[Setting], within: Sequence[str]) -> list[str]:
    """The candidates that differ between some settings which agree in the keys `within`."""
    groups = {setting: setting.label(within) for setting in settings}

    def varies(key: str) -> bool:
        values = {(group, setting.text(key)) for setting, group in groups.items() if key not in setting.idle}
        return len(values) > len({group for group, _ in values})

    return [key for key in candidates if varies(key)]


def _same(typed: str, stored: str) -> bool:
    """`1`, `1.0` and `1e0` are one number."""
    try:
        return float(typed) == float(stored)
    except ValueError:
        return typed.lower() == stored.lower()  # FedAvg is fedavg

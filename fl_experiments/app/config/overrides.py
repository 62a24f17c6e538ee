"""The command line's overrides, in Hydra's grammar: reading them, and counting and listing a sweep's values."""

import math
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from fl_experiments.core.nested import leaves
from fl_experiments.errors import InputError, first_line, suggest

_PARSER = OverridesParser.create()
_PATH_KEYS = re.compile(
    r"(?P<key>resume|init_from|data\.(test_|server_)?path|model\.name|hydra\.(run|sweep)\.dir)=(?!['\"])(?P<path>.+)"
)


def quoted(text: str) -> str:
    """The text as an override's value, whatever characters it holds."""
    return QuotedString(text, Quote.single).with_quotes()


def parse(lines: Sequence[str], sweeping: bool = False) -> list[Override]:
    """Read KEY=VALUE lines. A path needs no quotes, except that in a sweep its commas still separate values."""
    return [_parse_line(line, sweeping) for line in lines]


@lru_cache(maxsize=4096)
def _parse_line(line: str, sweeping: bool) -> Override:
    if line.startswith("+experiment="):
        line = line.removeprefix("+")
    if (match := _PATH_KEYS.fullmatch(line)) and match["path"] != "null" and "${" not in line:
        may_list_several = sweeping and not line.startswith("hydra.")
        paths = match["path"].split(",") if may_list_several else [match["path"]]
        line = f"{match['key']}={','.join(map(quoted, paths))}"
    try:
        return _PARSER.parse_overrides([line])[0]
    except HydraException as error:
        raise InputError(
            f"Cannot read '{line}' ({first_line(error)}). Write KEY=VALUE, and put a value with special "
            "characters in quotes within quotes, as in \"data.label='price (€)'\"."
        ) from error


def as_line(override: Override) -> str:
    """The override as text that `parse` reads back."""
    return str(override.input_line)


def as_written(override: Override) -> str:
    """The override as text, without the quotes that `parse` puts around a path."""
    key, _, value = as_line(override).partition("=")
    bare = f"{key}={override.value()}"
    is_quoted_path = _PATH_KEYS.fullmatch(bare) and value == quoted(str(override.value()))
    return bare if is_quoted_path else as_line(override)


def target_key(override: Override) -> str:
    """The key that an override fills: for `optimizer@replay.optimizer=adam`, the part after the @."""
    return override.package or override.key_or_group


def keys_set(override: Override) -> list[str]:
    """The dotted keys that an override sets: for `local={steps:2}`, `local.steps`."""
    key = override.key_or_group
    value = override.value()
    return [inner for inner, _ in leaves(value, f"{key}.")] if isinstance(value, dict) else [key]


def without_swept(overrides: Sequence[Override]) -> list[Override]:
    """The overrides that give one value."""
    return [override for override in overrides if not override.is_sweep_override()]


def without_glob(override: Override, options: Callable[[str], list[str]]) -> Override:
    """For `GROUP=glob(...)`, the choice among the group's matching `options`. Any other override is returned as is."""
    if not isinstance(pattern := override.value(), Glob):
        return override
    if not (known := options(override.key_or_group)):
        raise InputError(f"{as_line(override)}: glob() picks among a group's options. List this key's values instead.")
    if not (matching := pattern.filter(known)):
        raise InputError(f"{as_line(override)} matches no option. {suggest(''.join(pattern.include), known)}")
    names = (name if re.fullmatch(r"[A-Za-z][\w-]*", name) else quoted(name) for name in matching)
    return parse([f"{override.get_key_element()}=choice({','.join(names)})"])[0]


def count_values(override: Override) -> int:
    """How many values an override gives a grid. A range is counted without listing it, and a glob counts as one."""
    if not override.is_sweep_override() or isinstance(override.value(), Glob):
        return 1
    if not override.is_discrete_sweep():
        raise InputError(
            f"{as_line(override)} cannot be swept on a grid. List the values of a config key, or search an interval "
            "with hydra/sweeper=optuna."
        )
    if not isinstance(sweep := override.value(), RangeSweep):
        return sum(1 for _ in override.sweep_iterator())
    try:
        start, stop, step = (Fraction(str(number)) for number in (sweep.start, sweep.stop, sweep.step))
        count = math.ceil((stop - start) / step)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{as_line(override)} never ends. Give it finite ends, and a step other than 0.") from None
    if count < 1:
        raise InputError(f"{as_line(override)} has no values. A range runs from its start to just before its end.")
    return count


def each_value(override: Override) -> list[Override]:
    """An override for each of a swept key's values."""
    if not override.is_sweep_override():
        return [override]
    return parse([f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()])

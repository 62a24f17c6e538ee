"""Size limits, well above real use. A file that exceeds one is refused before it fills the memory."""

from fl_experiments.errors import InputError

LIMITS = {
    "bytes": 8_000_000_000,
    "rows": 100_000_000,
    "columns": 100_000,
    "values": 2_000_000_000,
    "features": 10_000_000,
    "clients": 10_000_000,
    "categories": 10_000,
    "classes": 100_000,
    "levels of nesting": 16,
}


def check_limit(count: int, unit: str, where: object, fix: str = "Use a part of the data.") -> None:
    """Refuse a `count` above the limit for its `unit`. The message starts with `where` and ends with `fix`."""
    if count > LIMITS[unit]:
        raise InputError(f"{where}: {count:,} {unit} are over the limit of {LIMITS[unit]:,}. {fix}")

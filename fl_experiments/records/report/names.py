"""The names that a paper would print: FedProx for `algo=fedprox`, and α for `partition.alpha`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress

from fl_experiments.records.report.request import Label
from fl_experiments.records.report.settings import LEFT_OUT

LONGEST_VALUE = 60


class Names:
    """Looks up a key, a value or a metric: first among the user's names, then among those that the options declare."""

    def __init__(self, declared: Mapping[str, str], custom: Mapping[str, str], keys: Iterable[str] = ()) -> None:
        """`declared` has entries such as `algo.mu` and `algo=fedprox`, and `custom` also bare values such as `fedprox`.

        If two of the table's `keys` have one symbol, each also gets its group.
        """
        self.custom = custom
        self.declared = dict(declared)
        uses = Counter(declared.get(key) for key in keys)
        for key, name in declared.items():
            if uses[name] > 1:
                self.declared[key] = f"{name} ({key.partition('.')[0]})"

    def of(self, key: str) -> str:
        """A key's or a metric's name."""
        return self.custom.get(key) or self.declared.get(key, key)

    def value(self, key: str, text: str) -> str:
        """The name of a key's value, which is given as it is typed."""
        return self._name_of_value(key, text) or _plain(key, text)

    def label(self, label: Label) -> str:
        """Such as `FedProx, μ = 0.1`."""
        parts = []
        for key, text in label:
            if name := self._name_of_value(key, text):
                parts.append(name)
            elif key in ("algo", LEFT_OUT):
                parts.append(shorten(_plain(key, text)))
            else:
                parts.append(f"{self.of(key)} = {shorten(_plain(key, text))}")
        return ", ".join(parts)

    def _name_of_value(self, key: str, text: str) -> str | None:
        for spelling in spellings(key, text):
            if name := self.custom.get(spelling):
                return name
        return self.declared.get(f"{key}={text}")


def spellings(key: str, text: str) -> tuple[str, ...]:
    """The ways in which `report.names` can mean a key's value."""
    return f"{key}={text}", f"{key}={_plain(key, text)}", _plain(key, text)


def _plain(key: str, text: str) -> str:
    """A value without the brackets around left-out clients, and without the `.0` of a whole number."""
    if key == LEFT_OUT and text.startswith("["):
        return text[1:-1]
    if text.endswith(".0"):
        with suppress(ValueError):
            return str(float(text)).removesuffix(".0")
    return text


def shorten(text: str, width: int = LONGEST_VALUE) -> str:
    """Cut from the middle: long paths and lists tend to differ at their ends."""
    kept = (width - 3) // 2
    return text if len(text) <= width else f"{text[:kept]}...{text[-kept:]}"

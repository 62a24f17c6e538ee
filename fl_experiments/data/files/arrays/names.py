"""What the name of an array or of its file says about it: `X_train` and `train_images` are training inputs."""

from functools import lru_cache
from typing import NamedTuple

from fl_experiments.data.files.folders import SPLIT_WORDS, words_of

Meanings = dict[str, tuple[str, ...]]
MEANINGS: Meanings = {
    "x": ("x", "images", "image", "imgs", "features", "inputs", "input", "pixels", "fea", "data"),
    "y": ("y", "labels", "label", "targets", "target", "gnd"),
    "client": ("client", "clients"),
    "length": ("length",),
}
"""The names that each kind of array may have. If several arrays match, the earlier name wins."""


class Meaning(NamedTuple):
    """What a name says. For `train_images_site1` that is `Meaning("x", 1, "site_1")`."""

    key: str | None
    """The kind of array, such as "x"; None if the name has none."""
    rank: int
    """How far down that kind's list of names it stands."""
    rest: str
    """The other words of the name, without those of a split."""


def meaning_of(name: str, meanings: Meanings = MEANINGS) -> Meaning:
    """The one of the `meanings` that explains most of the name. In a tie, inputs and labels come first."""
    return _cached_meaning(name, tuple(meanings.items()))


@lru_cache(maxsize=256)  # The files of all clients have the same names inside.
def _cached_meaning(name: str, meanings: tuple[tuple[str, tuple[str, ...]], ...]) -> Meaning:
    words = _words_without_split(name)
    lower = [word.lower() for word in words]
    matches = []
    for key, names in meanings:
        for rank, known_name in enumerate(names):
            known = [word.lower() for word in _words_without_split(known_name)]
            for start in range(len(words)):
                if lower[start : start + len(known)] == known:
                    rest = words[:start] + words[start + len(known) :]
                    matches.append((len(rest), key not in ("x", "y"), rank, key, "_".join(rest)))
    if not matches:
        return Meaning(None, 0, "_".join(words))
    *_, rank, key, remainder = min(matches)
    return Meaning(key, rank, remainder)


def _words_without_split(name: str) -> list[str]:
    return [word for word in words_of(name) if word.lower() not in SPLIT_WORDS]

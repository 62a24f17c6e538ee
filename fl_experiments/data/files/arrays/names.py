"""What the name of an array or of its file says about it: `X_train` and `train_images` are training inputs."""

from functools import lru_cache

from fl_experiments.data.files.folders import SPLIT_WORDS, words_of

MEANINGS = {
    "x": ("x", "images", "image", "imgs", "features", "inputs", "input", "pixels", "fea", "data"),
    "y": ("y", "labels", "label", "targets", "target", "gnd"),
    "client": ("client", "clients"),
    "length": ("length",),
}
"""The names that each kind of array may have. If several arrays match, the earlier name wins."""


def meaning_of(name: str, meanings: dict[str, tuple[str, ...]] = MEANINGS) -> tuple[str | None, int, str]:
    """Which of the `meanings` the name has, if any; how far down that list it stands; and what else is in the name."""
    return _meaning_of(name, tuple(meanings.items()))


@lru_cache(maxsize=256)  # The files of all clients have the same names inside.
def _meaning_of(name: str, meanings: tuple[tuple[str, tuple[str, ...]], ...]) -> tuple[str | None, int, str]:
    words = [word for word in words_of(name) if word.lower() not in SPLIT_WORDS]
    lower = [word.lower() for word in words]
    found = []
    for key, names in meanings:
        for rank, each in enumerate(names):
            own = [word.lower() for word in words_of(each) if word.lower() not in SPLIT_WORDS]
            for start in range(len(words)):
                if lower[start : start + len(own)] == own:
                    rest = words[:start] + words[start + len(own) :]
                    found.append((len(rest), key not in ("x", "y"), rank, key, "_".join(rest)))
    if not found:
        return None, 0, "_".join(words)
    *_, rank, key, remainder = min(found)
    return key, rank, remainder

"""Schemas of the `data` group."""

from dataclasses import dataclass
from typing import Any

from fl_experiments.app.schemas.base import above, at_least, below_one, option, path, value, where


@dataclass
class Splitting:
    """Keys of every source. They go to the split, not to the source's `_target_`."""

    val_fraction: float = below_one()
    test_fraction: float | None = below_one()
    labelled_fraction: float | None = where(lambda share: 0 < share <= 1, "above 0 and at most 1")
    holdout_clients: Any = value()


@option("data", "digits", ".data.sources.digits.digits")
class Digits(Splitting):
    pass


@option("data", "synthetic", ".data.sources.synthetic.synthetic")
class Synthetic(Splitting):
    alpha: float = at_least(0)
    beta: float = at_least(0)
    iid: bool = value()
    clients: int = at_least(1)
    features: int = at_least(1)
    classes: int = at_least(2)
    rows: int | None = above(0)
    on_demand: bool = value()
    seed: int = at_least(0)


@option("data", "mnist", ".data.sources.mnist.mnist")
class Mnist(Splitting):
    path: str | None = path()


@option("data", "fashion_mnist", ".data.sources.mnist.fashion_mnist")
class FashionMnist(Splitting):
    path: str | None = path()


@option("data", "cifar10", ".data.sources.cifar.cifar10")
class Cifar10(Splitting):
    path: str | None = path()


@option("data", "cifar100", ".data.sources.cifar.cifar100")
class Cifar100(Splitting):
    path: str | None = path()

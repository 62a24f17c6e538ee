"""A user's own aggregator or attack: a function that gets the further arguments that it names."""

import inspect
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core import randomness
from fl_experiments.errors import InputError


class OwnFunction:
    """A user's function for the group `aggregator` or `attack`. Its first argument is a matrix of uploads.

    Attributes:
        name: What error messages call it.
        wanted: Those of the `offered` arguments that it names.
    """

    def __init__(self, function: partial[Any], group: str, offered: Collection[str]) -> None:
        self.function = function
        self.name = f"The {group} {getattr(function.func, '__name__', function.func)}"
        signature = inspect.signature(function.func)
        self.wanted = [name for name in offered if name in signature.parameters and name not in function.keywords]
        try:
            if inspect.isclass(function.func):
                raise TypeError("it is a class")
            signature.bind(None, **function.keywords, **dict.fromkeys(self.wanted))
        except TypeError as error:
            raise InputError(
                f"{self.name} cannot be called: {error}. Write a function that takes the uploads, then its config's "
                f"keys and any of {', '.join(offered)}."
            ) from error

    def __call__(self, uploads: Tensor, shapes: Collection[torch.Size], key: int, **offered: Any) -> Tensor:
        """Its result, which must have one of these shapes. `key` seeds its `rng`, and the global generators too."""
        offered["rng"] = np.random.default_rng(key)
        randomness.seed_globals(key, uploads.device)
        result = self.function(uploads, **{name: offered[name] for name in self.wanted})
        if not isinstance(result, Tensor) or result.shape not in shapes:
            actual = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            wanted = " or ".join(str(list(shape)) for shape in shapes)
            raise InputError(f"{self.name} gave {actual}. Let it return a tensor of the shape {wanted}.")
        return result.detach().to(uploads)

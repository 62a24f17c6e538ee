"""Runs a module's own code for all clients at once, under `vmap`, with some torch functions replaced by rules.

The module is not changed: wherever a call is handed one of its tensors, it gets the clients' stacked one instead.
So any number of threads can share it. A frozen tensor is not replaced, and serves all clients' rows in one product.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch._C import _functorch
from torch.func import vmap
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from fl_experiments.engines.stacked.layers import Mode, rule_for

CallRule = Callable[..., Any]
"""From the `Calls` and a function's arguments to its result. Both are as one client's code sees them."""


class Calls(TorchFunctionMode):
    """Sees each torch call under one `vmap`.

    A rule can take its arguments out of `vmap` with `stacked`, compute `outside`, and put the result back with
    `batched`. torch's public way to do that, an `autograd.Function`, takes longer than a small layer does.
    """

    def __init__(self, mode: Mode, tensors: Mapping[int, Tensor], rules: Mapping[Any, CallRule], kernels: Any) -> None:
        """`tensors` has the replacement for some of the module's tensors, by their id."""
        super().__init__()
        self.mode = mode
        self.tensors = tensors
        self.rules = rules
        self.kernels = kernels
        self.level = _functorch.current_level()
        head = mode.head if mode.head is not None and rule_for(mode.head) else None  # a subclass may change its input
        self.head_weight = None if head is None else tensors.get(id(head.weight), head.weight)
        self.lengths: dict[int, tuple[Tensor, Tensor]] = {}
        """For each packed sequence, by the id of its `batch_sizes`: those, and the lengths of its rows."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [self._substitute(each) for each in args]
        kwargs = {name: self._substitute(each) for name, each in kwargs.items()} if kwargs else {}
        rule = self.rules.get(func)
        if rule is None or _functorch.current_level() != self.level:  # the module may use a vmap of its own
            return func(*args, **kwargs)
        return rule(self, *args, **kwargs)

    def _substitute(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._substitute, value))
        return self.tensors.get(id(value), value)

    def differs(self, tensor: Tensor | None) -> bool:
        """Whether each client has its own value of a tensor."""
        return tensor is not None and _functorch.maybe_get_level(tensor) == self.level

    def stacked(self, tensor: Tensor) -> Tensor:
        """All clients' values of a tensor, along a new first axis."""
        return _functorch._remove_batch_dim(tensor, self.level, self.mode.clients, 0)

    def batched(self, stacked: Tensor) -> Tensor:
        """The inverse of `stacked`."""
        return _functorch._add_batch_dim(stacked, 0, self.level)

    @contextmanager
    def outside(self) -> Iterator[None]:
        """Leave `vmap` for a while."""
        level = _functorch.pop_dynamic_layer_stack()
        try:
            yield
        finally:
            _functorch.push_dynamic_layer_stack(level)


def for_each_client(
    function: Callable[..., Any],
    inputs: Any,
    tensors: Mapping[int, Tensor],
    mode: Mode,
    rules: Mapping[Any, CallRule],
    kernels: Any,
) -> Any:
    """The function of each client's part of the `inputs`. All tensors, and those of the result, are stacked."""
    is_none: list[bool] = []  # for results such as attention's weights, since vmap takes only tensors
    structure: Any = None

    def for_one_client(inputs: Any, tensors: dict[int, Tensor]) -> list[Tensor]:
        nonlocal structure
        with Calls(mode, tensors, rules, kernels):
            leaves, structure = tree_flatten(function(inputs))
        is_none.extend(leaf is None for leaf in leaves)
        return [leaf for leaf in leaves if leaf is not None]

    results = iter(vmap(for_one_client)(inputs, dict(tensors)))
    return tree_unflatten([None if missing else next(results) for missing in is_none], structure)

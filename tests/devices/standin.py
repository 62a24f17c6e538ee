"""A stand-in for a GPU: a second torch device that computes on the CPU.

Like CUDA, it refuses an operation on tensors of two devices, and it has a limited memory. It also notes each operation,
and whether CUDA would make the host wait for it. An index out of range is fatal, some sums do not repeat, and
some convolutions round to TF32, all as `rules.py` says. It knows nothing of CUDA's own kernels or streams.

`install` cannot be undone, so the stand-in needs a process of its own.
"""

import itertools
import math
import weakref
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from tests.devices import rules
from tests.devices.rules import HOST, INDEXING, READS, aten

NAME = "standin"
_DEVICE = torch.device("privateuseone", 0)
"""The stand-in, under the name that torch has for it until `install`."""

listeners = []
"""Functions that are called with each operation, its results, and whether the host would have waited."""


class Memory:
    """The bytes of the storages that are alive on the device."""

    capacity = 24 << 30
    used = peak = 0

    def __init__(self):
        self._sizes = {}

    def hold(self, storage):
        address = storage._cdata
        size = storage.nbytes()
        more = size - self._sizes.get(address, 0)
        if more <= 0:
            return
        if self.used + more > self.capacity:
            raise torch.OutOfMemoryError(f"The stand-in is out of memory: {more:,} bytes on top of {self.used:,}.")
        if address not in self._sizes:
            weakref.finalize(storage, self._release, address)
        self._sizes[address] = size
        self.used += more
        self.peak = max(self.peak, self.used)

    def _release(self, address):
        self.used -= self._sizes.pop(address)


memory = Memory()


class Backend(_DummyBackendModule):
    """The device's counterpart of `torch.cuda`. Like a GPU, the stand-in has a generator of its own."""

    is_lost = False
    """Whether a kernel's assert has failed."""
    seconds = 0.0
    """Its clock. An operation takes a millisecond, and each further group of a convolution this much more:"""
    seconds_for_a_group = 0.0

    def __init__(self):
        self._generator = torch.Generator()

    def manual_seed(self, seed):
        self._generator.manual_seed(seed + 1)  # its draws are not the CPU's

    manual_seed_all = manual_seed

    def synchronize(self):
        pass

    def get_rng_state(self, device=None):
        return self._generator.get_state()

    def set_rng_state(self, state, device=None):
        self._generator.set_state(state)

    @contextmanager
    def drawing(self):
        """The CPU's kernels draw from the CPU's generator, so that takes on this one's state for a while."""
        of_the_host = torch.get_rng_state()
        torch.set_rng_state(self.get_rng_state())
        try:
            yield
        finally:
            self.set_rng_state(torch.get_rng_state())
            torch.set_rng_state(of_the_host)


backend = Backend()


class Generator(torch.Generator):
    """`torch.Generator(device)`, with the offset that CUDA's has."""

    def __new__(cls, device):
        return super().__new__(cls)

    def __init__(self, device):
        pass

    def set_offset(self, offset):
        assert offset % 4 == 0 and 0 <= offset < 2**64
        self.manual_seed(hash((self.initial_seed(), offset)))


class DeviceTensor(torch.Tensor):
    """A tensor on the stand-in. Its `contents` are on the CPU or, if they were not computed, on torch's meta device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        memory.hold(values.untyped_storage())
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=_DEVICE
        )
        tensor.contents = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _execute(operation, *args, **kwargs or {})

    # torch implements the rest by reading a tensor's storage directly, and a wrapper has none.

    def __repr__(self):
        return f"{self.contents} on the stand-in"

    def untyped_storage(self):
        return self.contents.untyped_storage()

    def data_ptr(self):
        return self.contents.data_ptr()

    def as_subclass(self, kind):
        with torch._C.DisableTorchFunctionSubclass():
            alias = self.view_as(self)
        alias.__class__ = DeviceTensor if kind is torch.Tensor else _on_the_device(kind)
        return alias

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol):
        raise TypeError("A tensor on the device was pickled.")

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.contents = other.contents


@cache
def _on_the_device(kind):
    return type(kind.__name__, (kind, DeviceTensor), {})


_PLAIN = {int, float, bool, type(None)}


def _mapped(function, tree):
    """The arguments or results of an operation, with the function of each tensor. It is quicker than `tree_map`."""
    if isinstance(tree, torch.Tensor):
        return function(tree)
    if isinstance(tree, (list, tuple)):
        return type(tree)([item if type(item) in _PLAIN else _mapped(function, item) for item in tree])
    if isinstance(tree, dict):
        return {name: _mapped(function, item) for name, item in tree.items()}
    return tree


class _Traits(NamedTuple):
    """What `_execute` asks about an operation. torch takes long to answer, so it is asked once."""

    kind: object
    draws: bool
    is_mutable: bool
    is_in_place: bool
    """Whether it changes its first argument's values and nothing about its shape, and returns that."""


@cache
def _traits(operation):
    schema = operation._schema
    writes_first = schema.name.endswith("_") and len(schema.returns) == 1 and schema.arguments[0].is_write
    is_in_place = writes_first and torch.Tag.inplace_view not in operation.tags
    draws = torch.Tag.nondeterministic_seeded in operation.tags
    return _Traits(operation.overloadpacket, draws, schema.is_mutable, is_in_place)


def _execute(operation, *args, **kwargs):
    """Every operation that touches the device comes here."""
    if backend.is_lost:
        raise RuntimeError(_ASSERT)
    traits = _traits(operation)
    backend.seconds += 1e-3
    if operation is _CONVOLUTION:
        backend.seconds += backend.seconds_for_a_group * (args[8] - 1)
    on_host = []
    on_device = []

    def unwrapped(tensor):
        if isinstance(tensor, DeviceTensor):
            on_device.append(tensor.contents)
            return tensor.contents
        on_host.append(tensor)
        return tensor

    plain = _mapped(unwrapped, args)
    named = _mapped(unwrapped, kwargs) if kwargs else {}
    if on_host or traits.kind is _PACK:
        rules.require_one_device(operation, args, on_host)
    stays = True
    if "device" in named:
        stays = named["device"] != HOST
        named["device"] = HOST
    if _skips_arithmetic and (_is_costly(operation, args, kwargs) or any(tensor.is_meta for tensor in on_device)):
        result = _without_values(operation, plain, named, stays)
    elif traits.draws:
        with backend.drawing():
            result = operation(*plain, **named)
    else:
        result = _computed(operation, plain, named)

    if listeners:
        waits = rules.waits(operation, args, kwargs, on_host) and all(tensor.numel() for tensor in on_host + on_device)
        for listener in listeners:
            listener(operation, result, waits)
    if traits.is_in_place:
        return args[0]
    if traits.kind is _PACK:  # the sizes of its batches stay on the host
        return DeviceTensor(result[0]), result[1]
    if stays:
        result = _mapped(DeviceTensor, result)
    return return_and_correct_aliasing(operation, args, kwargs, result) if traits.is_mutable else result


_ASSERT = "CUDA error: device-side assert triggered"
_PACK = aten._pack_padded_sequence
_CONVOLUTION = aten.convolution.default
_unrepeated = itertools.count(1)
_held_back = []


def _computed(operation, args, kwargs):
    if operation is _CONVOLUTION and rules.takes_tf32(operation, args):
        args = [*((each.view(torch.int32) + 0x1000 & -0x2000).view(torch.float32) for each in args[:2]), *args[2:]]
    try:
        result = operation(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if operation.overloadpacket in rules.ASSERTING and any(words in str(error) for words in ("out of", "between")):
            backend.is_lost = True
            raise RuntimeError(_ASSERT) from error
        raise
    try:
        if not rules.may_vary(operation) or rules.repeats(operation, args):
            return result
    except RuntimeError as error:
        if torch._C._current_graph_task_id() == -1:
            raise
        _held_back.append(error)
    return _mapped(lambda each: each * (1 + next(_unrepeated) % 61 * torch.finfo(each.dtype).eps), result)


def _run_backward(run, *args, **kwargs):
    """An error inside the backward pass of a Python device aborts the process, so it is raised afterwards."""
    try:
        result = run(*args, **kwargs)
        if _held_back:
            raise _held_back[0]
        return result
    finally:
        _held_back.clear()


_skips_arithmetic = False
_results = {}


@contextmanager
def without_arithmetic():
    """Give large tensors, convolutions and all that follows from them shapes and memory, but no values.

    The host reads zeros from them. This measures the memory of a large model in a moment.
    """
    global _skips_arithmetic
    _skips_arithmetic = True
    try:
        yield
    finally:
        _skips_arithmetic = False


def _is_costly(operation, args, kwargs):
    if operation.overloadpacket in (aten.empty, aten.empty_strided):
        return math.prod(args[0]) > 100_000 and (kwargs.get("dtype") or torch.float32).is_floating_point
    return operation.overloadpacket is aten.convolution


def _without_values(operation, args, kwargs, stays):
    if operation.overloadpacket is aten.copy_ and args[0].is_cpu and args[1].is_meta:
        return args[0].zero_()
    if operation._schema.is_mutable and "out" not in kwargs and torch.Tag.inplace_view not in operation.tags:
        return args[0] if operation._schema.returns else None
    if not stays or operation.overloadpacket in READS:
        zeros = _mapped(lambda tensor: torch.zeros_like(tensor, device=HOST) if tensor.is_meta else tensor, args)
        return operation(*zeros, **kwargs)
    shapes, kwargs = _mapped(lambda tensor: tensor.to("meta"), (list(args), kwargs))
    if "device" in kwargs:
        kwargs["device"] = "meta"
    if operation.overloadpacket in INDEXING:  # a mask's values decide the result's shape
        return operation(shapes[0], args[1], *shapes[2:], **kwargs)
    if operation.is_view or operation._schema.is_mutable or operation is aten._unsafe_view.default:
        return operation(*shapes, **kwargs)
    key = operation, str(_mapped(lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype), (shapes, kwargs)))
    if key not in _results:  # torch works out shapes in Python, which is slow
        _results[key] = operation(*shapes, **kwargs)
    return _mapped(lambda like: like.new_empty_strided(like.shape, like.stride()), _results[key])


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    """Away from the CPU, torch's LSTM asks for one fused step."""
    gates = input_gates + hidden_gates if input_bias is None else input_gates + input_bias + hidden_gates + hidden_bias
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates.detach()


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor(..., device=...)` copies with Python's dispatch switched off, and so ends here."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, False):
        return target.copy_(source, non_blocking)


_kernels = torch.library.Library("aten", "IMPL")


def install():
    """Register the device with torch, and give it."""
    _setup_privateuseone_for_python_backend(NAME, backend)
    torch.__future__.set_swap_module_params_on_conversion(True)  # or `module.to` would untie tied parameters
    torch.autograd.set_multithreading_enabled(False)
    torch.autograd._engine_run_backward = partial(_run_backward, torch.autograd._engine_run_backward)
    # A new tensor has no argument through which an operation could reach `DeviceTensor`.
    makers = aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start
    for operation in (*makers, aten.arange.start_step, aten.eye.default):
        _kernels.impl(operation, partial(_execute, operation), "PrivateUse1")
    _kernels.impl("_copy_from", _copy_from, "PrivateUse1")
    _kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    return torch.device(NAME, 0)

"""Vector registers for Numba, whose own vectorizer does not keep a tile of sums in registers.

A vector's width is part of its type, so a function that is handed one is compiled for that width. LLVM spreads
a wide vector over several registers. With NUMBA_BOUNDSCHECK=1 every access is checked.
"""

import hashlib
import operator
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.extending import intrinsic, models, overload, register_jitable, register_model

_FEATURES = binding.get_host_cpu_features()
LANES = 16 if _FEATURES.get("avx512f") else 8 if _FEATURES.get("avx") else 4
"""The floats in one of this processor's registers."""
PAIR = 2 * LANES

_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(__file__).parents[1] / "geometry.py"]
"""The files whose code or constants end up in a kernel. A change to any of them makes all kernels compile again."""
_SETTING = [path.read_bytes() for path in _SOURCES], numba.__version__, numba.config.BOUNDSCHECK, _FEATURES.flatten()
_VERSION = hashlib.blake2b(repr(_SETTING).encode(), digest_size=6).hexdigest()
KERNELS: list[Any] = []
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
"""Without its runtime Numba cannot allocate. With it, counting references to arrays doubles a backward pass."""
Typed = tuple[Any, Callable[..., Any]]
"""What an intrinsic gives: its signature, and the function that writes its instructions."""


class _OptionalCache(FunctionCache):
    """Numba's cache on disk. If its files are damaged or cannot be written, that costs only the time to compile."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling a damaged file may raise anything
            with suppress(OSError):
                self.flush()  # saving reads the index first, so a damaged one would never be replaced
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):  # a full disk, or a damaged index that could not be replaced
            super().save_overload(signature, compiled)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and cache it on disk."""
    function.__qualname__ += f"_{_VERSION}"  # Numba would miss a change in another file, or in the checking of bounds
    compiled = numba.njit(function, nogil=True, **_OPTIONS)
    with suppress(RuntimeError):  # no folder for the cache can be written
        compiled._cache = _OptionalCache(function)  # where cache=True would put Numba's own
    KERNELS.append(compiled)
    return compiled


def is_cached(compiled: Any) -> bool:
    """Whether a kernel can be called without waiting for the compiler."""
    folder = compiled.stats.cache_path
    return bool(compiled.signatures or (folder and any(Path(folder).glob(f"*{compiled.__qualname__}*.nbc"))))


def helper(function: Callable[..., Any]) -> Any:
    """Let kernels call a function, which is inlined into them. `njit` would compile it anew for each constant."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


class Vector(types.Type):
    """Numba's type for a vector of `lanes` float32 values."""

    def __init__(self, lanes: int) -> None:
        super().__init__(f"Vector({lanes})")
        self.lanes = lanes


@register_model(Vector)
class _Registers(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, _llvm(vector))


def _llvm(vector: Vector) -> ir.VectorType:
    return ir.VectorType(ir.FloatType(), vector.lanes)


def _address(context: Any, builder: Any, signature: Any, values: Any, count: int) -> Any:
    """The address of `array[index]`, which are the first two arguments. Any bounds check covers `count` values."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    index = values[1]
    if context.enable_boundscheck:
        for place in (index, builder.add(index, index.type(count - 1))):
            cgutils.do_boundscheck(context, builder, place, array.nitems)
    return builder.gep(array.data, [index])


def _filled(builder: Any, value: Any, vector: Vector) -> Any:
    first = builder.insert_element(_llvm(vector)(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), vector.lanes)(None))


@intrinsic(prefer_literal=True)
def zeros(_: Any, lanes: Any) -> Typed:
    """A vector of a constant width."""
    vector = Vector(lanes.literal_value)
    return vector(lanes), lambda *_: _llvm(vector)(None)


@intrinsic
def width(_: Any, vector: Any) -> Typed:
    """The number of values in a vector."""
    return types.intp(vector), lambda context, *_: context.get_constant(types.intp, vector.lanes)


@intrinsic
def filled(_: Any, value: Any, like: Any) -> Typed:
    """A vector with one value in every lane."""
    return like(types.float32, like), lambda context, builder, signature, values: _filled(builder, values[0], like)


@intrinsic
def get(_: Any, array: Any, index: Any) -> Typed:
    """`array[index]` without the test for a negative index."""

    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, 1))

    return array.dtype(array, types.intp), write


@intrinsic
def put(_: Any, array: Any, index: Any, value: Any) -> Typed:
    """`array[index] = value` without the test for a negative index."""

    def write(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values, 1))

    return types.none(array, types.intp, array.dtype), write


@intrinsic
def load(_: Any, array: Any, index: Any, like: Any) -> Typed:
    """The vector that begins at an index."""

    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature, values, like.lanes)
        return builder.load(builder.bitcast(address, _llvm(like).as_pointer()), align=4)

    return like(array, types.intp, like), write


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Typed:
    """Write a vector, beginning at an index."""

    def write(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, signature, values, vector.lanes)
        builder.store(values[2], builder.bitcast(address, _llvm(vector).as_pointer()), align=4)

    return types.none(array, types.intp, vector), write


@intrinsic
def add_product(_: Any, total: Any, factor: Any, vector: Any) -> Typed:
    """`total + factor * vector` for a number or a vector as the factor, in one instruction if the processor has it."""
    is_vector = isinstance(factor, Vector)

    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        factors = values[1] if is_vector else _filled(builder, values[1], vector)
        return builder.fadd(values[0], builder.fmul(factors, values[2], flags=["contract"]), flags=["contract"])

    return total(total, factor if is_vector else types.float32, vector), write


@intrinsic
def sum_of(_: Any, vector: Any) -> Typed:
    """The sum of a vector's lanes."""

    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _llvm(vector)])
        add = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{vector.lanes}f32")
        return builder.call(add, [ir.FloatType()(-0.0), values[0]], fastmath=["reassoc"])

    return types.float32(vector), write


@intrinsic
def where_larger(_: Any, first: Any, second: Any, then: Any, otherwise: Any) -> Typed:
    """`then` in the lanes where `first` is larger than `second` or is NaN, as torch's max-pooling decides."""

    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        larger = builder.fcmp_ordered(">", values[0], values[1])
        is_nan = builder.fcmp_unordered("uno", values[0], values[0])
        return builder.select(builder.or_(larger, is_nan), values[2], values[3])

    return then(first, second, then, otherwise), write


def _lanewise(operation: Any, instruction: str) -> None:
    """Let one of Python's operators take two vectors."""

    @intrinsic
    def apply(_: Any, first: Any, second: Any) -> Typed:
        def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return getattr(builder, instruction)(*values, flags=["contract"])

        return first(first, second), write

    @overload(operation, jit_options={"forceinline": True, **_OPTIONS})
    def choose(first: Any, second: Any) -> Any:
        def implementation(first: Any, second: Any) -> Any:
            return apply(first, second)

        return implementation if isinstance(first, Vector) else None


_lanewise(operator.add, "fadd")
_lanewise(operator.sub, "fsub")
_lanewise(operator.mul, "fmul")
_lanewise(operator.truediv, "fdiv")
_ROUNDER = 1.5 * 2**23
"""Adding this to a float32 rounds it to a whole number, which then stands in the last bits."""


@intrinsic
def _power_of_two(_: Any, rounded: Any) -> Typed:
    """2 to the power of the whole numbers to which `_ROUNDER` has been added."""

    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        whole = ir.VectorType(ir.IntType(32), rounded.lanes)
        exponent = builder.add(builder.bitcast(values[0], whole), whole([127] * rounded.lanes))
        return builder.bitcast(builder.shl(exponent, whole([23] * rounded.lanes)), _llvm(rounded))

    return rounded(rounded), write


@helper
def expm1(x: Vector) -> Vector:
    """exp(x) − 1 to float32's precision, with x held between −80 and 80. NaN stays NaN."""
    low = filled(-80, x)
    high = filled(80, x)
    x = where_larger(x, low, x, low)
    x = where_larger(filled(0, x) - x, low, x, high)
    rounded = x * filled(1 / np.log(2), x) + filled(_ROUNDER, x)
    whole = rounded - filled(_ROUNDER, x)
    rest = x - whole * filled(0.693359375, x) - whole * filled(np.log(2) - 0.693359375, x)  # the first product is exact
    series = filled(1 / 5040, x)
    for factor in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0):
        series = series * rest + filled(factor, x)
    power = _power_of_two(rounded)
    return power * (series * rest) + (power - filled(1, x))

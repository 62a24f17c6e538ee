"""Reads pickles as plain data: lists, dicts, numbers, texts and NumPy arrays. No function that they name is called."""

import io
import pickle
from typing import Any

import numpy as np

from fl_experiments.data.files.limits import check_limit
from fl_experiments.errors import InputError

_NUMPY_NAMES = ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar")


class _NumpyStub:
    """Stands in for a NumPy object, and only keeps what the pickle says about it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dict(dict):
    """Stands in for OrderedDict and defaultdict, whose argument is not called."""

    def __init__(self, *arguments: Any) -> None:
        pass


class _DataOnlyUnpickler(pickle.Unpickler):
    def __init__(self, content: bytes | bytearray, place: object) -> None:
        super().__init__(io.BytesIO(content), encoding="bytes")
        self.place = place

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _NUMPY_NAMES:
            return type(name, (_NumpyStub,), {})
        if module == "collections" and name in ("OrderedDict", "defaultdict"):
            return _Dict
        if module in ("builtins", "__builtin__") and name in ("list", "set"):
            return lambda items=(): [*items]
        if (module, name) == ("_codecs", "encode"):  # How the oldest protocols write bytes.
            return lambda text, encoding: text.encode("latin-1")
        raise InputError(
            f"{self.place} is a pickle that asks for {module}.{name}, and data files may not run code. "
            "If you trust it, load it in Python, and save its arrays with numpy.savez."
        )


def unpickle(content: bytes | bytearray, place: object) -> Any:
    """The value in a pickle. `place` names it in messages."""
    return _to_data(_DataOnlyUnpickler(content, place).load(), place, 1)


def _to_data(value: Any, place: object, depth: int) -> Any:
    """The value with lists for its tuples and sets, and with arrays or numbers for its NumPy stubs."""
    if not isinstance(value, dict | list | tuple | set | _NumpyStub):
        return value
    check_limit(depth, "levels of nesting", place)
    if isinstance(value, dict):
        return {_to_data(key, place, depth + 1): _to_data(item, place, depth + 1) for key, item in value.items()}
    if not isinstance(value, _NumpyStub):
        return [_to_data(item, place, depth + 1) for item in value]
    if type(value).__name__ == "scalar":
        return np.frombuffer(value.arguments[1], _dtype(value.arguments[0])).item()
    if type(value).__name__ == "_frombuffer":
        content, dtype, shape, order = value.arguments[:4]
    else:
        shape, dtype, is_fortran, content = value.state[-4:]
        order = "F" if is_fortran else "C"
    if isinstance(content, list):  # An array of objects.
        objects = np.fromiter(_to_data(content, place, depth), object, len(content)).reshape(shape)
        return objects.tolist()
    return np.frombuffer(content, _dtype(dtype)).reshape(shape, order=order)


def _dtype(stub: _NumpyStub) -> np.dtype:
    byte_order = stub.state[1]
    code = stub.arguments[0]
    return np.dtype(_as_text(byte_order) + _as_text(code))


def _as_text(text: str | bytes) -> str:
    """Python 2 pickled its texts as bytes."""
    return text.decode() if isinstance(text, bytes) else text

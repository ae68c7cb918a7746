"""Reading a pickle without running its code.

Numpy arrays and plain containers are rebuilt. Every other object becomes a `Placeholder`.
"""

import collections
import io
import pickle
from typing import Any

import numpy as np


class Placeholder:
    """A stand-in that records what a pickle asked for.

    A subclass stands for a pickled class or function, and its instances for the objects that this would make.
    """

    module: str
    name: str

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any, **keywords: Any) -> "Placeholder":
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        """Drop an item of a pickled mapping."""

    def extend(self, values: Any) -> None:
        """Drop the items of a pickled list or set."""

    append = add = extend


class _SafeUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if name == "_frombuffer" and module in ("numpy.core.numeric", "numpy._core.numeric"):
            return np.zeros(1).__reduce_ex__(5)[0]
        allowed = _numpy_builders() | {"numpy.ndarray": np.ndarray, "numpy.dtype": np.dtype}
        if f"{module}.{name}" in allowed:
            return allowed[f"{module}.{name}"]
        return type(name, (Placeholder,), {"module": module, "name": name})

    def persistent_load(self, pid: Any) -> None:
        """Skip a tensor's values, which torch keeps outside the pickle."""


def read_pickle_safely(pickled: bytes) -> Any:
    """Unpickle `pickled`, with a `Placeholder` for every object that would need code."""
    return _SafeUnpickler(io.BytesIO(pickled)).load()


def numpy_globals() -> list[Any]:
    """Return what `torch.serialization.safe_globals` must allow for numpy scalars and arrays."""
    builders = [(builder, name) for name, builder in _numpy_builders().items()]
    dtype_classes = {type(np.dtype(code)) for code in "?bhilqBHILQefdU"}
    return [*builders, np.ndarray, np.dtype, *dtype_classes]


def _numpy_builders() -> dict[str, Any]:
    """Return the functions that rebuild scalars and arrays, by their names in numpy 1 and 2."""
    builders = {}
    for core in ("numpy.core", "numpy._core"):
        builders[f"{core}.multiarray.scalar"] = np.float64(0).__reduce__()[0]
        builders[f"{core}.multiarray._reconstruct"] = np.zeros(0).__reduce__()[0]
    return builders

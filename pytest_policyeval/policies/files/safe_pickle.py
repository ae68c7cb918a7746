"""Reading a pickle without running it: numpy arrays are built, and every other object is only described."""

import collections
import io
import pickle
from typing import Any

import numpy as np


class Described:
    """Stands for a class or function in a pickle, and its instances for what that would have made."""

    module: str
    name: str

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any, **keywords: Any) -> "Described":
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, values: Any) -> None:
        pass

    append = add = extend


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if name == "_frombuffer" and module in ("numpy.core.numeric", "numpy._core.numeric"):
            return np.zeros(1).__reduce_ex__(5)[0]
        builders = {entry[1]: entry[0] for entry in numpy_globals() if isinstance(entry, tuple)}
        builders |= {"numpy.ndarray": np.ndarray, "numpy.dtype": np.dtype}
        return builders.get(f"{module}.{name}") or type(name, (Described,), {"module": module, "name": name})

    def persistent_load(self, pid: Any) -> None:
        """torch keeps the values of tensors outside the pickle."""


def read_inert(pickled: bytes) -> Any:
    return _Reader(io.BytesIO(pickled)).load()


def numpy_globals() -> list[Any]:
    """What pickled numpy scalars and arrays refer to, under the names of numpy 1 and 2."""
    builders = {"scalar": np.float64(0).__reduce__()[0], "_reconstruct": np.zeros(0).__reduce__()[0]}
    named = [
        (builder, f"numpy.{core}.multiarray.{name}") for name, builder in builders.items() for core in ("core", "_core")
    ]
    return [*named, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefdU"}]

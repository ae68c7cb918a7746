"""Telling whether an object's state has changed."""

import hashlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pytest_policyeval.arrays.jax_arrays import is_jax_array, jax_to_numpy

from .reach import is_a, is_environment, members

# Of a larger array, such as a replay buffer, only this many evenly spaced values are read.
_MAX_VALUES = 1 << 18
_MAX_OBJECTS = 100_000


def fingerprint(root: object) -> bytes:
    """Hash the values that an object holds, at any depth. The parameters of torch modules are left out."""
    digest = hashlib.sha256()
    queue = deque([root])
    # The objects are kept, as a temporary one would free its id for another.
    seen: dict[int, object] = {}
    while queue and len(seen) < _MAX_OBJECTS:
        value = queue.popleft()
        digest.update(type(value).__name__.encode())
        if is_jax_array(value):
            value = jax_to_numpy(value)
        if is_a(value, (np.ndarray, torch.Tensor)):
            for chunk in _contents(value):
                digest.update(chunk)
        elif is_a(value, (int, float, complex, str, bytes, np.generic)):
            digest.update(repr(value).encode())
        elif id(value) not in seen and not is_environment(value):
            seen[id(value)] = value
            if type(value) in (list, deque, dict, set):
                digest.update(repr(len(value)).encode())  # type: ignore[arg-type]
            for name, member in members(value):
                digest.update(name.encode(errors="replace"))
                queue.append(member)
    return digest.digest()


def _contents(array: Any) -> Iterator[bytes]:
    """Yield the shape and the values of an array or a plain tensor, as bytes."""
    if isinstance(array, np.ndarray):
        yield repr(array.shape).encode()
        stride = 1 + array.size // _MAX_VALUES
        yield array.flat[::stride].tobytes()
    elif type(array) is torch.Tensor and array.layout == torch.strided and not (array.is_meta or array.is_quantized):
        yield repr(array.shape).encode()
        stride = 1 + array.numel() // _MAX_VALUES
        values = array.detach().flatten()[::stride].cpu()
        yield values.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()

"""Reading what `torch.save` and safetensors wrote."""

import pickle
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from pytest_policyeval.base.errors import PolicyEvalError

from .archives import check_archive
from .probe import FileProbe
from .safe_pickle import numpy_globals
from .trust import require_trust


def read_tensors(path: Path, trusted: bool) -> Any:
    """Return what a file stores, with its tensors on the CPU.

    Args:
        path: A file from `torch.save` or safetensors.
        trusted: Whether objects other than tensors and plain data may be unpickled, which can run code.
    """
    probe = FileProbe(path)
    if probe.is_safetensors():
        return _read_safetensors(path)
    if not probe.is_torch_save():
        raise PolicyEvalError("it was written by neither torch.save nor safetensors, so it has no state dict.")
    if probe.members:
        check_archive(path)
    try:
        with torch.serialization.safe_globals(numpy_globals()):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        require_trust(trusted, f"it holds {_refused_object(error)} beside its tensors")
    return torch.load(path, map_location="cpu", weights_only=False)


def _read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        # The tensors of load_file() are mapped from the file, and may follow later writes to it.
        return safetensors.torch.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise PolicyEvalError(f"it is a safetensors file that was cut off or damaged ({error}).") from None


def _refused_object(error: pickle.UnpicklingError) -> str:
    """Describe the object that torch would not unpickle."""
    match = re.search(r"GLOBAL (\S+)", str(error))
    if match is None:
        return "pickled objects"
    return f"a pickled {match[1]}"

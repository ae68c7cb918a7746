"""Reading what `torch.save` and safetensors wrote, without running pickled code unless the user allows it."""

import pickle
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

from .archives import open_archive
from .safe_pickle import numpy_globals

# The first pickle in a file from before torch 1.6 holds this number.
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def is_safetensors(file: CheckpointFile) -> bool:
    return file._head[8:9] == b"{" and file._head[5:8] == b"\0\0\0"


def is_torch_save(file: CheckpointFile) -> bool:
    return file._has_member("data.pkl") or _LEGACY_MAGIC in file._head[:32]


def read_tensors(file: CheckpointFile) -> Any:
    if is_safetensors(file):
        try:
            # Not load_file, whose tensors may follow later writes to the file.
            return safetensors.torch.load(file.path.read_bytes())
        except safetensors.SafetensorError as error:
            raise PolicyEvalError(f"it is a safetensors file that was cut off or damaged ({error}).") from None
    if not is_torch_save(file):
        raise PolicyEvalError("it was written by neither torch.save nor safetensors, so it has no state dict.")
    if file._members:
        check_archive(file.path)
    try:
        with torch.serialization.safe_globals(numpy_globals()):
            return torch.load(file.path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        file._require_trust(f"it holds {f'a pickled {found[1]}' if found else 'pickled objects'} beside its tensors")
    return torch.load(file.path, map_location="cpu", weights_only=False)


def check_archive(path: Path) -> None:
    """torch does not check an archive's checksums, so a damaged tensor would load as other weights."""
    with open_archive(path) as archive:
        # torch writes zeros when it is told not to compute them.
        if any(entry.CRC for entry in archive.infolist()) and (damaged := archive.testzip()) is not None:
            raise PolicyEvalError(f"it is damaged: {damaged} does not match its checksum. Save or copy it again.")

"""TorchScript archives."""

import warnings
from typing import Any

import torch

from pytest_policyeval.policies.checkpoint_file import CheckpointFile
from pytest_policyeval.policies.exported import Exported
from pytest_policyeval.policies.tensor_files import check_archive

FORMAT = "TorchScript"
WHOLE = True


def recognises(file: CheckpointFile) -> bool:
    return file._has_member("constants.pkl")


def load(file: CheckpointFile) -> Any:
    check_archive(file.path)
    with warnings.catch_warnings(), file.path.open("rb") as stream:
        # torch warns that the format is deprecated, which whoever evaluates a file cannot change.
        warnings.filterwarnings("ignore", message=".*torch.jit.*")
        module = torch.jit.load(stream, map_location=file.device)  # type: ignore[no-untyped-call]
    return Exported(module.eval(), file.device)

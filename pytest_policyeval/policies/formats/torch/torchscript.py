"""The loader of TorchScript archives."""

import warnings
from typing import Any

import torch

from pytest_policyeval.policies.files.archives import check_archive
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

from .policy import ExportedPolicy

FORMAT = "TorchScript"
WHOLE_POLICY = True


def recognises(file: CheckpointFile) -> bool:
    """Tell whether the file is a TorchScript archive."""
    return file._probe.has_torch_member("constants.pkl")


def load(file: CheckpointFile) -> Any:
    """Load the module in evaluation mode."""
    check_archive(file.path)
    with warnings.catch_warnings(), file.path.open("rb") as stream:
        # torch warns that the format is deprecated, which whoever evaluates a file cannot change.
        warnings.filterwarnings("ignore", message=".*torch.jit.*")
        module = torch.jit.load(stream, map_location=file.device)  # type: ignore[no-untyped-call]
    return ExportedPolicy(module.eval(), file.device)

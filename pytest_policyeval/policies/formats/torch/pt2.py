"""The loader of `.pt2` archives from `torch.export`."""

import warnings
from typing import Any

import torch

from pytest_policyeval.policies.files.archives import check_archive
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile
from pytest_policyeval.policies.formats.rsl_rl.exports import observed_groups, on_actor_groups

from .policy import ExportedPolicy

FORMAT = "torch.export"
WHOLE_POLICY = True


def recognises(file: CheckpointFile) -> bool:
    """Tell whether the file is a `.pt2` archive, in the current layout or the older one."""
    return file._probe.has_torch_member("archive_format") or "serialized_exported_program.json" in file._probe.members


def load(file: CheckpointFile) -> Any:
    """Load the exported program, which needs the user's trust."""
    from torch.export.passes import move_to_device_pass

    file._require_trust("it is a .pt2 archive, which torch may unpickle parts of")
    check_archive(file.path)
    with warnings.catch_warnings(action="ignore"), file.path.open("rb") as stream:
        program = torch.export.load(stream)
        module = move_to_device_pass(program, file.device).module()
        policy = ExportedPolicy(module, file.device)
    if observed_groups(file) and _takes_tensor(program):
        return on_actor_groups(file, policy)
    return policy


def _takes_tensor(program: Any) -> bool:
    layout = program.call_spec.in_spec
    positional, _ = layout.unflatten([None] * layout.num_leaves)
    return tuple(positional) == (None,)

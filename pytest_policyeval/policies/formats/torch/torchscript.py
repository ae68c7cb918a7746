"""The loader of TorchScript archives."""

import re
import warnings
from typing import Any

import torch

from pytest_policyeval.policies.files.archives import check_archive
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile
from pytest_policyeval.policies.formats.rsl_rl.exports import observed_groups, on_actor_groups

from .policy import ExportedPolicy

FORMAT = "TorchScript"
WHOLE_POLICY = True

_DEVICE_ARGUMENT = re.compile(r"Device\?? device\b")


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
    move_constants(module, file.device)
    policy = ExportedPolicy(module.eval(), file.device)
    if observed_groups(file) and _takes_tensor(module):
        return on_actor_groups(file, policy)
    return policy


def move_constants(module: Any, device: str) -> None:
    """Make the module's code create its tensors on `device`. Call it before the module first runs.

    Tracing writes the device of that moment into the code, and `map_location` moves only weights.
    """
    for part in module.modules():
        for name in part._c._method_names():
            for node in part._c._get_method(name).graph.findAllNodes("prim::Constant"):
                if _only_places_tensors(node.output()):
                    node.s_("value", device)


def _only_places_tensors(constant: Any) -> bool:
    """Tell whether a constant is a device that only says where tensors go. One that is compared must stay."""
    if constant.type().kind() != "DeviceObjType":
        return False
    return all(_DEVICE_ARGUMENT.search(use.user.schema()) for use in constant.uses())


def _takes_tensor(module: Any) -> bool:
    _, *arguments = module.forward.schema.arguments
    return bool(arguments) and isinstance(arguments[0].type, torch.TensorType)

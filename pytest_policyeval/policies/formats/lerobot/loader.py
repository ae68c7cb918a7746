"""The loader of LeRobot's `pretrained_model` folder, or of the step folder that holds one."""

from typing import Any

from pytest_policyeval.base.errors import import_extra
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

from .folder import choose_folder, model_folder, read_saved_policy

FORMAT = "LeRobot"
WHOLE_POLICY = True


def recognises(file: CheckpointFile) -> bool:
    """Tell whether the folder holds a LeRobot policy."""
    return model_folder(file.path) is not None


def load(file: CheckpointFile) -> Any:
    """Load the policy and its two processors with LeRobot's own classes."""
    import_extra("lerobot", "lerobot")
    from .policy import LeRobotPolicy

    return LeRobotPolicy(read_saved_policy(choose_folder(file)), file)

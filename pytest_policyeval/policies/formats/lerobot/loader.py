"""LeRobot's `pretrained_model` folder, or the step folder that holds one."""

from typing import Any

from pytest_policyeval.base.errors import import_extra
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

from .folder import choose_folder, model_folder, read_saved

FORMAT = "LeRobot"
WHOLE_POLICY = True


def recognises(file: CheckpointFile) -> bool:
    return model_folder(file.path) is not None


def load(file: CheckpointFile) -> Any:
    import_extra("lerobot", "lerobot")
    from .policy import LeRobotPolicy

    return LeRobotPolicy(read_saved(choose_folder(file)), file)

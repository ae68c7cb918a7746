"""Evaluate robot policies as tests.

The names in `__all__` are public. They are imported on first use, so that loading the plugin stays cheap.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .evaluation.gates import Evaluation, Suite
    from .plugin.marker import from_fixture
    from .policies.checkpoint import Checkpoint
    from .policies.checkpoint_file import CheckpointFile
    from .policies.per_episode import PerEpisode
    from .policies.stamps import stamp
    from .policies.standalone import load_policy
    from .records.errors import GateFailed, PolicyEvalError
    from .reports.eval_tool import EvalTool
    from .rollout.episode import Episode
    from .tasks.gym_task import GymTask
    from .tasks.mujoco_task import MujocoTask
    from .tasks.placements import placements
    from .tasks.tensor_task import TensorTask
    from .training.evaluate import evaluate
    from .training.monitor import Monitor
    from .training.sb3_callback import SB3Callback

__all__ = [
    "Checkpoint",
    "CheckpointFile",
    "Episode",
    "EvalTool",
    "Evaluation",
    "GateFailed",
    "GymTask",
    "Monitor",
    "MujocoTask",
    "PerEpisode",
    "PolicyEvalError",
    "SB3Callback",
    "Suite",
    "TensorTask",
    "evaluate",
    "from_fixture",
    "load_policy",
    "placements",
    "stamp",
]

_HOMES = {
    "Checkpoint": "policies.checkpoint",
    "CheckpointFile": "policies.checkpoint_file",
    "Episode": "rollout.episode",
    "EvalTool": "reports.eval_tool",
    "Evaluation": "evaluation.gates",
    "GateFailed": "records.errors",
    "GymTask": "tasks.gym_task",
    "Monitor": "training.monitor",
    "MujocoTask": "tasks.mujoco_task",
    "PerEpisode": "policies.per_episode",
    "PolicyEvalError": "records.errors",
    "SB3Callback": "training.sb3_callback",
    "Suite": "evaluation.gates",
    "TensorTask": "tasks.tensor_task",
    "evaluate": "training.evaluate",
    "from_fixture": "plugin.marker",
    "load_policy": "policies.standalone",
    "placements": "tasks.placements",
    "stamp": "policies.stamps",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

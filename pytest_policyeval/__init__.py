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
    "Checkpoint": "pytest_policyeval.policies.checkpoint",
    "CheckpointFile": "pytest_policyeval.policies.checkpoint_file",
    "Episode": "pytest_policyeval.rollout.episode",
    "EvalTool": "pytest_policyeval.reports.eval_tool",
    "Evaluation": "pytest_policyeval.evaluation.gates",
    "GateFailed": "pytest_policyeval.records.errors",
    "GymTask": "pytest_policyeval.tasks.gym_task",
    "Monitor": "pytest_policyeval.training.monitor",
    "MujocoTask": "pytest_policyeval.tasks.mujoco_task",
    "PerEpisode": "pytest_policyeval.policies.per_episode",
    "PolicyEvalError": "pytest_policyeval.records.errors",
    "SB3Callback": "pytest_policyeval.training.sb3_callback",
    "Suite": "pytest_policyeval.evaluation.gates",
    "TensorTask": "pytest_policyeval.tasks.tensor_task",
    "evaluate": "pytest_policyeval.training.evaluate",
    "from_fixture": "pytest_policyeval.plugin.marker",
    "load_policy": "pytest_policyeval.policies.standalone",
    "placements": "pytest_policyeval.tasks.placements",
    "stamp": "pytest_policyeval.policies.stamps",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

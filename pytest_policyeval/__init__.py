"""Evaluate robot policies as tests.

The names in `__all__` are public. They are imported on first use, so that loading the plugin stays cheap.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_policyeval.base.errors import GateFailed, PolicyEvalError
    from pytest_policyeval.gates.evaluation import Evaluation, Suite
    from pytest_policyeval.plugin.collection.marker import from_fixture
    from pytest_policyeval.policies.calling.per_episode import PerEpisode
    from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile
    from pytest_policyeval.policies.loading.load_policy import load_policy
    from pytest_policyeval.policies.loading.stamps import stamp
    from pytest_policyeval.policies.references.checkpoint import Checkpoint
    from pytest_policyeval.reports.leaderboard.eval_tool import EvalTool
    from pytest_policyeval.rollout.episode import Episode
    from pytest_policyeval.run.api.evaluate import evaluate
    from pytest_policyeval.tasks.gymnasium.task import GymTask
    from pytest_policyeval.tasks.mujoco.task import MujocoTask
    from pytest_policyeval.tasks.placements import placements
    from pytest_policyeval.tasks.vector.task import TensorTask
    from pytest_policyeval.training.monitor import Monitor
    from pytest_policyeval.training.sb3_callback import SB3Callback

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
    "Checkpoint": "pytest_policyeval.policies.references.checkpoint",
    "CheckpointFile": "pytest_policyeval.policies.formats.checkpoint_file",
    "Episode": "pytest_policyeval.rollout.episode",
    "EvalTool": "pytest_policyeval.reports.leaderboard.eval_tool",
    "Evaluation": "pytest_policyeval.gates.evaluation",
    "GateFailed": "pytest_policyeval.base.errors",
    "GymTask": "pytest_policyeval.tasks.gymnasium.task",
    "Monitor": "pytest_policyeval.training.monitor",
    "MujocoTask": "pytest_policyeval.tasks.mujoco.task",
    "PerEpisode": "pytest_policyeval.policies.calling.per_episode",
    "PolicyEvalError": "pytest_policyeval.base.errors",
    "SB3Callback": "pytest_policyeval.training.sb3_callback",
    "Suite": "pytest_policyeval.gates.evaluation",
    "TensorTask": "pytest_policyeval.tasks.vector.task",
    "evaluate": "pytest_policyeval.run.api.evaluate",
    "from_fixture": "pytest_policyeval.plugin.collection.marker",
    "load_policy": "pytest_policyeval.policies.loading.load_policy",
    "placements": "pytest_policyeval.tasks.placements",
    "stamp": "pytest_policyeval.policies.loading.stamps",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

"""The starters of libraries whose environments run as a `TensorTask`. None is made, as that may download assets."""

from .template import EARNED_MOST, LASTED, Parts, import_simulator, quoted, refuse_unknown

_MJLAB_IMPORTS = """\
import pytest
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg

from pytest_policyeval import TensorTask"""
_MJLAB = """
TASK = {name}


def make(num_envs, seed, device):
    cfg = load_env_cfg(TASK)
    # EDIT: without the curriculum, commands have the ranges in the config. Set those that you want to test.
    cfg.scene.num_envs, cfg.seed, cfg.curriculum = num_envs, seed, {{}}
    return RslRlVecEnvWrapper(ManagerBasedRlEnv(cfg, device), load_rl_cfg(TASK).clip_actions)

"""

_ISAAC_LAB_IMPORTS = """\
import gymnasium
import pytest
from isaaclab_tasks.utils import parse_env_cfg

from pytest_policyeval import TensorTask"""
_ISAAC_LAB = """
TASK = {name}


def make(num_envs, seed, device):
    cfg = parse_env_cfg(TASK, device=device, num_envs=num_envs)
    cfg.seed = seed
    return gymnasium.make(TASK, cfg=cfg)

"""
_ISAAC_LAB_CONFTEST = """\
import pytest
from isaaclab.app import launch_simulation
from isaaclab_tasks.utils import parse_env_cfg


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main():
    with launch_simulation(parse_env_cfg({name})):
        # Isaac Sim ends the process as it closes. Without this, a failed gate may exit with 0.
        raise SystemExit((yield))
"""

_PLAYGROUND = """
TASK = {name}


def make(num_envs, seed, device):
    return registry.load(TASK)

"""
_BY_NAME = "{TASK: TensorTask(make)}"
_SIZES = "episodes=64, batch=64, "


def mjlab_parts(name: str) -> Parts:
    refuse_unknown("mjlab", name, import_simulator("mjlab.tasks.registry", "mjlab").list_tasks())
    return Parts(_BY_NAME, LASTED, _MJLAB_IMPORTS, _MJLAB.format(name=quoted(name)), _SIZES)


def isaac_lab_parts(name: str) -> Parts:
    import_simulator("isaaclab_tasks", "isaaclab")
    registered = import_simulator("gymnasium", "gymnasium").registry
    refuse_unknown("Isaac Lab", name, [each for each in registered if each.startswith("Isaac")])
    conftest = _ISAAC_LAB_CONFTEST.format(name=quoted(name))
    return Parts(_BY_NAME, LASTED, _ISAAC_LAB_IMPORTS, _ISAAC_LAB.format(name=quoted(name)), _SIZES, conftest)


def playground_parts(name: str) -> Parts:
    registry = import_simulator("mujoco_playground", "playground").registry
    refuse_unknown("MuJoCo Playground", name, registry.ALL_ENVS)
    rule = LASTED
    # These never terminate, so every policy would last.
    if name in registry.dm_control_suite.ALL_ENVS:
        rule = EARNED_MOST
    imports = "import pytest\nfrom mujoco_playground import registry\n\nfrom pytest_policyeval import TensorTask"
    return Parts(_BY_NAME, rule, imports, _PLAYGROUND.format(name=quoted(name)), _SIZES)

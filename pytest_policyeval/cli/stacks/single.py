"""The starters of libraries whose environments run as a `GymTask`."""

import math
from contextlib import closing
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError, error_context, import_extra

from .template import (
    EARNED_MOST,
    EXAMPLE_IDS,
    LASTED,
    OWN_SUCCESS,
    Parts,
    Rule,
    import_simulator,
    quoted,
    refuse_unknown,
)

# This is the time limit for an environment that has none of its own.
_MAX_STEPS = 1_000
# These packages register their environments as they are imported.
_SELF_REGISTERING = ("gym_aloha", "gym_pusht")


class _GymnasiumFacts(NamedTuple):
    has_time_limit: bool
    reward_threshold: float | None


def _inspect_gymnasium(env_id: str) -> _GymnasiumFacts:
    """Make the environment once, to check that it can be evaluated and to read its settings."""
    gymnasium = import_extra("gymnasium", "gymnasium")
    from pytest_policyeval.tasks.env_common.spaces import action_space
    from pytest_policyeval.tasks.gymnasium.adapters.known import adapt

    try:
        with error_context(f"the environment {env_id} could not be made"), closing(gymnasium.make(env_id)) as env:
            action_space(env.action_space)
            return _GymnasiumFacts(adapt(env).time_limit() is not None, env.spec.reward_threshold)
    except PolicyEvalError as error:
        message = str(error).partition("\n")[0]
        if isinstance(error.__cause__, gymnasium.error.UnregisteredEnv):
            message += f" For one that a package registers, write module:ID. --env takes {EXAMPLE_IDS}."
        raise PolicyEvalError(message) from None


def gymnasium_parts(env_id: str) -> Parts:
    package = env_id.rpartition(":")[2].partition("/")[0]
    if package in _SELF_REGISTERING and ":" not in env_id:
        env_id = f"{package}:{env_id}"
    has_time_limit, threshold = _inspect_gymnasium(env_id)
    parts = Parts(quoted(env_id), LASTED)
    if package in _SELF_REGISTERING:
        # Each row of a batch is an environment, which may have cameras to render.
        return parts._replace(rule=OWN_SUCCESS, sizes="episodes=50, batch=4, ")
    if threshold is not None and math.isfinite(threshold):
        check = f'"earned enough", episode.total_reward >= {float(threshold)!r}'
        parts = parts._replace(
            rule=Rule(check, "This is the reward threshold that the environment is registered with.")
        )
    if has_time_limit:
        return parts
    return parts._replace(
        task=f"GymTask({parts.task}, max_steps={_MAX_STEPS})",
        imports="import pytest\n\nfrom pytest_policyeval import GymTask",
    )


def dm_control_parts(name: str) -> Parts:
    suite = import_simulator("dm_control.suite", "dm_control")
    name = name.removesuffix("-v0")
    refuse_unknown("dm_control", name, [f"{domain}-{task}" for domain, task in suite.ALL_TASKS])
    domain, _, task = name.partition("-")
    load = f'suite.load({quoted(domain)}, {quoted(task)}, task_kwargs={{"random": seed}})'
    return Parts(
        task=f'GymTask({domain}_{task}, seed_argument="seed")',
        rule=EARNED_MOST,
        imports="import pytest\nfrom dm_control import suite\n\nfrom pytest_policyeval import GymTask",
        definitions=f"\n\ndef {domain}_{task}(seed):\n    return {load}\n\n",
    )


_ROBOSUITE = """

def make():
    # EDIT: give the robots, the controller and the cameras that the policy was trained with.
    return robosuite.make({name}, robots={robots}, horizon=200, use_camera_obs=False, has_offscreen_renderer=False)

"""


def robosuite_parts(name: str) -> Parts:
    refuse_unknown("robosuite", name, list(import_simulator("robosuite", "robosuite").ALL_ENVIRONMENTS))
    robots = '"Panda"'
    if name.startswith("TwoArm"):
        robots = '["Panda", "Panda"]'
    return Parts(
        task=f"{{{quoted(name)}: GymTask(make, reuse=True)}}",
        rule=OWN_SUCCESS,
        imports="import pytest\nimport robosuite\n\nfrom pytest_policyeval import GymTask",
        definitions=_ROBOSUITE.format(name=quoted(name), robots=robots),
        sizes="episodes=50, ",
    )


_LIBERO_IMPORTS = """\
import pytest
from libero.libero import benchmark
from libero.libero.envs import OffScreenRenderEnv

from pytest_policyeval import GymTask"""
_LIBERO = """
SUITE = benchmark.get_benchmark_dict()[{name}]()


def set_start(env, start):
    observation = env.set_init_state(start)
    for _ in range(10):  # The objects settle.
        observation, *_ = env.step([0, 0, 0, 0, 0, 0, -1])
    return observation


def task(index):
    # EDIT: give the pictures' size that the policy was trained with.
    keywords = dict(bddl_file_name=SUITE.get_task_bddl_file_path(index), camera_heights=256, camera_widths=256)
    starts = SUITE.get_task_init_states(index)
    return GymTask(
        OffScreenRenderEnv, env_kwargs=keywords, starts=starts, set_start=set_start, max_steps={steps}, reuse=True
    )


TASKS = {{name: task(index) for index, name in enumerate(SUITE.get_task_names())}}
"""
# The time limits with which OpenVLA and openpi report these suites.
_LIBERO_STEPS = {"libero_spatial": 220, "libero_object": 280, "libero_goal": 300, "libero_10": 520, "libero_90": 400}


def libero_parts(name: str) -> Parts:
    refuse_unknown("libero", name, _LIBERO_STEPS)
    import_simulator("libero", "hf-libero")
    return Parts(
        task="TASKS",
        rule=OWN_SUCCESS,
        imports=_LIBERO_IMPORTS,
        definitions=_LIBERO.format(name=quoted(name), steps=_LIBERO_STEPS[name]),
        sizes="",
    )

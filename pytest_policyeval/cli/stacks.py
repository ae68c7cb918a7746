"""The test that `policyeval init --env` writes for an environment of each library."""

import json
import math
from collections.abc import Callable, Collection
from contextlib import closing, redirect_stdout
from importlib import import_module
from io import StringIO
from typing import Any, NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError, choices, error_context, import_extra

EXAMPLE_IDS = "a Gymnasium id, dm_control/cartpole-swingup, robosuite/Lift or libero/libero_spatial"
# This is the time limit for an environment that has none of its own.
_MAX_STEPS = 1_000
# These packages register their environments as they are imported.
_SELF_REGISTERING = ("gym_aloha", "gym_pusht")
_TEST = """\
{imports}
{definitions}
# EDIT: name your checkpoint in place of "random", relative to this file, and add compare="old.zip" for a baseline.
# The flags --policy and --compare do the same for one run.
pytestmark = pytest.mark.policyeval(task={task}, {sizes}policy="random")


@pytest.mark.success_rule
def test_succeeds(episode):
    # EDIT: say what success is. {why}
    # A rule can read episode.survived, episode.ended_by("terminated"), episode.total_reward and episode.info.
    episode.check({check})


# EDIT: once the policy is your own, make this a test.
# def test_good_enough(evaluation):
#     evaluation.require_success(0.9)


def test_no_regression(evaluation):
    # EDIT: once there is a baseline, take out optional=True, which skips this gate without one.
    evaluation.require_not_worse(optional=True)
"""


class _Rule(NamedTuple):
    """The arguments of a starter's check, and a sentence on where it comes from."""

    check: str
    why: str


_LASTED = _Rule('"lasted", episode.survived', "This is only a guess, and is wrong if the aim is to end the episode.")
_OWN_SUCCESS = _Rule(
    '"succeeded", episode.trace["is_success"].any()', "This is the environment's own check, met at any step."
)


class _Parts(NamedTuple):
    """The parts of a starter's test that depend on the environment, as Python source."""

    task: str
    rule: _Rule
    imports: str = "import pytest"
    # What goes between the imports and the marker, with the blank lines around it.
    definitions: str = ""
    sizes: str = "episodes=100, "


def starter_test(env_id: str) -> str:
    """Return the source of a test for an environment, after checking that its library knows it."""
    library, _, name = env_id.partition("/")
    if library in _BY_LIBRARY:
        parts = _BY_LIBRARY[library](name)
    else:
        parts = _gymnasium(env_id)
    return _TEST.format(**parts._asdict(), **parts.rule._asdict())


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _import(module: str, package: str) -> Any:
    """Import a simulator, which the user installs as `package`."""
    try:
        with redirect_stdout(StringIO()):
            return import_module(module)
    except ImportError as error:
        raise PolicyEvalError(
            f"{module} could not be imported ({error}). Install it with: pip install {package}"
        ) from None


def _refuse_unknown(library: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise PolicyEvalError(f"{library} has no environment {name!r}. After {library}/ write one of {choices(known)}.")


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


def _gymnasium(env_id: str) -> _Parts:
    package = env_id.rpartition(":")[2].partition("/")[0]
    if package in _SELF_REGISTERING and ":" not in env_id:
        env_id = f"{package}:{env_id}"
    has_time_limit, threshold = _inspect_gymnasium(env_id)
    parts = _Parts(_quoted(env_id), _LASTED)
    if package in _SELF_REGISTERING:
        # Each row of a batch is an environment, which may have cameras to render.
        return parts._replace(rule=_OWN_SUCCESS, sizes="episodes=50, batch=4, ")
    if threshold is not None and math.isfinite(threshold):
        check = f'"earned enough", episode.total_reward >= {float(threshold)!r}'
        parts = parts._replace(
            rule=_Rule(check, "This is the reward threshold that the environment is registered with.")
        )
    if has_time_limit:
        return parts
    return parts._replace(
        task=f"GymTask({parts.task}, max_steps={_MAX_STEPS})",
        imports="import pytest\n\nfrom pytest_policyeval import GymTask",
    )


def _dm_control(name: str) -> _Parts:
    suite = _import("dm_control.suite", "dm_control")
    name = name.removesuffix("-v0")
    _refuse_unknown("dm_control", name, [f"{domain}-{task}" for domain, task in suite.ALL_TASKS])
    domain, _, task = name.partition("-")
    load = f'suite.load({_quoted(domain)}, {_quoted(task)}, task_kwargs={{"random": seed}})'
    return _Parts(
        task=f'GymTask({domain}_{task}, seed_argument="seed")',
        rule=_Rule('"earned enough", episode.total_reward >= 800', "This is only a guess. The most is usually 1,000."),
        imports="import pytest\nfrom dm_control import suite\n\nfrom pytest_policyeval import GymTask",
        definitions=f"\n\ndef {domain}_{task}(seed):\n    return {load}\n\n",
    )


_ROBOSUITE = """

def make():
    # EDIT: give the robots, the controller and the cameras that the policy was trained with.
    return robosuite.make({name}, robots={robots}, horizon=200, use_camera_obs=False, has_offscreen_renderer=False)

"""


def _robosuite(name: str) -> _Parts:
    _refuse_unknown("robosuite", name, list(_import("robosuite", "robosuite").ALL_ENVIRONMENTS))
    robots = '"Panda"'
    if name.startswith("TwoArm"):
        robots = '["Panda", "Panda"]'
    return _Parts(
        task=f"{{{_quoted(name)}: GymTask(make, reuse=True)}}",
        rule=_OWN_SUCCESS,
        imports="import pytest\nimport robosuite\n\nfrom pytest_policyeval import GymTask",
        definitions=_ROBOSUITE.format(name=_quoted(name), robots=robots),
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


def _libero(name: str) -> _Parts:
    _refuse_unknown("libero", name, _LIBERO_STEPS)
    _import("libero", "hf-libero")
    return _Parts(
        task="TASKS",
        rule=_OWN_SUCCESS,
        imports=_LIBERO_IMPORTS,
        definitions=_LIBERO.format(name=_quoted(name), steps=_LIBERO_STEPS[name]),
        sizes="",
    )


_BY_LIBRARY: dict[str, Callable[[str], _Parts]] = {
    "dm_control": _dm_control,
    "robosuite": _robosuite,
    "libero": _libero,
}

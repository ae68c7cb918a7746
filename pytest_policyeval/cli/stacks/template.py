"""The text that all starters share, and the parts of it that each library fills in."""

import json
from collections.abc import Collection
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from typing import Any, NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError, choices

EXAMPLE_IDS = (
    "a Gymnasium id, dm_control/cartpole-swingup, robosuite/Lift, libero/libero_spatial, playground/CartpoleBalance, "
    "Mjlab-Velocity-Flat-Unitree-Go1 or Isaac-Cartpole"
)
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


class Rule(NamedTuple):
    """The arguments of a starter's check, and a sentence on where it comes from."""

    check: str
    why: str


LASTED = Rule('"lasted", episode.survived', "This is only a guess, and is wrong if the aim is to end the episode.")
EARNED_MOST = Rule('"earned enough", episode.total_reward >= 800', "This is only a guess. The most is usually 1,000.")
OWN_SUCCESS = Rule(
    '"succeeded", episode.trace["is_success"].any()', "This is the environment's own check, met at any step."
)


class Parts(NamedTuple):
    """The parts of a starter's test that depend on the environment, as Python source."""

    task: str
    rule: Rule
    imports: str = "import pytest"
    # What goes between the imports and the marker, with the blank lines around it.
    definitions: str = ""
    sizes: str = "episodes=100, "
    # The whole of a conftest.py, for a simulator that must be started before the tests.
    conftest: str | None = None

    def test_source(self) -> str:
        """Return the whole test file."""
        return _TEST.format(**self._asdict(), **self.rule._asdict())


def quoted(text: str) -> str:
    """Return text as a Python literal."""
    return json.dumps(text, ensure_ascii=False)


def import_simulator(module: str, package: str) -> Any:
    """Import a simulator, which the user installs as `package`."""
    try:
        with redirect_stdout(StringIO()):
            return import_module(module)
    except ImportError as error:
        raise PolicyEvalError(
            f"{module} could not be imported ({error}). Install it with: pip install {package}"
        ) from None


def refuse_unknown(library: str, name: str, known: Collection[str]) -> None:
    """Raise unless the library has an environment of this name."""
    if name not in known:
        raise PolicyEvalError(f"{library} has no environment {name!r}. It has {choices(known)}.")

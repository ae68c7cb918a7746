"""`policyeval init` writes an evaluation that runs as it is."""

import argparse
import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError, error_context, import_extra
from pytest_policyeval.base.formatting import command_line, printable

_CARTPOLE_TEST = "test_cartpole.py"
# This is the time limit for an environment that has none of its own.
_MAX_STEPS = 1_000
_GYMNASIUM_TEST = """\
import pytest
{imports}
# EDIT: name your checkpoint in place of "random", relative to this file, and add compare="old.zip" for a baseline.
# The flags --policy and --compare do the same for one run.
pytestmark = pytest.mark.policyeval(task={task}, episodes=100, policy="random")


@pytest.mark.success_rule
def test_succeeds(episode):
    # EDIT: say what success is. {guess}
    # A rule can read episode.survived, episode.ended_by("terminated"), episode.total_reward and episode.info.
    episode.check({check})


# EDIT: once the policy is your own, make this a test.
# def test_good_enough(evaluation):
#     evaluation.require_success(0.9)


def test_no_regression(evaluation):
    # EDIT: once there is a baseline, take out optional=True, which skips this gate without one.
    evaluation.require_not_worse(optional=True)
"""


class _Starter(NamedTuple):
    """A starter is the files to write, and the sentences that introduce the commands to run."""

    files: Mapping[str, bytes]
    run_hint: str
    verify_hint: str


class _EnvFacts(NamedTuple):
    has_time_limit: bool
    reward_threshold: float | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the subcommand's arguments to its parser."""
    parser.add_argument("folder", metavar="DIR", help="where to write it; no file there is overwritten")
    parser.add_argument("--env", metavar="ID", help="a test for this Gymnasium environment, in place of the cartpole")


def main(arguments: argparse.Namespace) -> int:
    """Write the files, say how to run them, and return the exit code."""
    for name, value in (("DIR", arguments.folder), ("--env", arguments.env)):
        if value is not None and not value.strip():
            raise PolicyEvalError(f"{name} was given no value. If a variable should fill it, it is not set.")
    folder = Path(os.path.expanduser(arguments.folder))
    if arguments.env is None:
        starter = _cartpole()
    else:
        starter = _gymnasium(arguments.env)
    _write(folder, starter.files)

    target = str(folder)
    if target.startswith(("-", "@")):
        # pytest would take it for a flag, or for a file of arguments.
        target = f"./{target}"
    command = ["pytest", target]
    print(f"Wrote {', '.join(starter.files)} in {printable(str(folder))}.")
    print(f"\n{starter.run_hint}:\n    {command_line(command)}")
    print(f"\n{starter.verify_hint}:\n    {command_line([*command, '--policy-verify'])}")
    return 0


def _cartpole() -> _Starter:
    stored = sorted(files(__package__).joinpath("starter").iterdir(), key=lambda file: file.name)
    contents = {file.name.removesuffix(".in"): file.read_bytes() for file in stored}
    # The example leaves its checkpoints to flags. The starter names them in its marker.
    test, count = re.subn(
        rb"(mark\.policyeval\(.*)\)",
        rb'\1, policy="new.pt", compare="old.pt")',
        contents[_CARTPOLE_TEST],
    )
    if count != 1:
        raise PolicyEvalError(
            "this package was built from a checkout without symbolic links, so it lacks the cartpole. "
            "Clone it with git's core.symlinks=true, or copy examples/cartpole from the repository."
        )
    return _Starter(
        contents | {_CARTPOLE_TEST: test},
        "Compare the two checkpoints",
        f"The task is in cartpole.py, and its rule and gates are in {_CARTPOLE_TEST}. After changing them, check them",
    )


def _inspect_env(env_id: str) -> _EnvFacts:
    """Make the environment once, to check that it can be evaluated and to read its settings."""
    gymnasium = import_extra("gymnasium", "gymnasium")
    from pytest_policyeval.tasks.env_common.spaces import action_space
    from pytest_policyeval.tasks.gymnasium.adapters.known import adapt

    try:
        with error_context(f"the environment {env_id} could not be made"), closing(gymnasium.make(env_id)) as env:
            action_space(env.action_space)
            return _EnvFacts(adapt(env).time_limit() is not None, env.spec.reward_threshold)
    except PolicyEvalError as error:
        message = str(error).partition("\n")[0]
        if isinstance(error.__cause__, gymnasium.error.UnregisteredEnv):
            message += " For one that a package registers, write module:ID."
        raise PolicyEvalError(message) from None


def _gymnasium(env_id: str) -> _Starter:
    has_time_limit, threshold = _inspect_env(env_id)
    if threshold is not None and math.isfinite(threshold):
        guess = "This is the reward threshold that the environment is registered with."
        check = f'"earned enough", episode.total_reward >= {float(threshold)!r}'
    else:
        guess = "This is only a guess, and is wrong if the aim is to end the episode."
        check = '"lasted", episode.survived'
    task = json.dumps(env_id, ensure_ascii=False)
    imports = ""
    if not has_time_limit:
        task = f"GymTask({task}, max_steps={_MAX_STEPS})"
        imports = "\nfrom pytest_policyeval import GymTask\n"
    text = _GYMNASIUM_TEST.format(imports=imports, task=task, guess=guess, check=check)

    without_module = env_id.rpartition(":")[2]
    stem = re.sub(r"[^a-z0-9]+", "_", without_module.lower()).strip("_")
    name = f"test_{stem}.py"
    return _Starter(
        {name: text.encode()},
        "Run it, with random actions and no gate yet",
        f"Then edit the lines of {name} that are marked EDIT: the policy, the rule and the gates. Check the result",
    )


def _write(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Write all of the files or none, and overwrite nothing."""
    taken = [name for name in contents if os.path.lexists(folder / name)]
    if taken:
        them = "it" if len(taken) == 1 else "them"
        raise PolicyEvalError(
            f"{folder} has {', '.join(taken)} already, so nothing was written. "
            f"Choose another folder, or move {them} away."
        )
    try:
        with ExitStack() as undo:
            for level in reversed([folder, *folder.parents]):
                if not level.is_dir():
                    level.mkdir()
                    undo.callback(_remove, level)
            for name, content in contents.items():
                with open(folder / name, "xb") as file:
                    undo.callback(_remove, folder / name)
                    file.write(content)
            undo.pop_all()
    except OSError as error:
        raise PolicyEvalError(
            f"{error.filename or folder} could not be made ({error.strerror}), so nothing was written. "
            "Choose another folder."
        ) from None


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            path.rmdir()
        else:
            path.unlink()

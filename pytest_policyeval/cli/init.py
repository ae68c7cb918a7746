"""`policyeval init` writes an evaluation that runs as it is."""

import argparse
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import command_line, printable

from .output import write_output
from .stacks.known import parts_for
from .stacks.template import EXAMPLE_IDS

_CARTPOLE_TEST = "test_cartpole.py"


class _Starter(NamedTuple):
    """A starter is the files to write, and the sentences that introduce the commands to run."""

    files: Mapping[str, bytes]
    run_hint: str
    verify_hint: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the subcommand's arguments to its parser."""
    parser.add_argument("folder", metavar="DIR", help="where to write it; no file there is overwritten")
    parser.add_argument(
        "--env", metavar="ID", help=f"a test for this environment, in place of the cartpole: {EXAMPLE_IDS}"
    )


def main(arguments: argparse.Namespace) -> int:
    """Write the files, say how to run them, and return the exit code."""
    for name, value in (("DIR", arguments.folder), ("--env", arguments.env)):
        if value is not None and not value.strip():
            raise PolicyEvalError(f"{name} was given no value. If a variable should fill it, it is not set.")
    folder = Path(os.path.expanduser(arguments.folder))
    if arguments.env is None:
        starter = _cartpole()
    else:
        starter = _for_environment(arguments.env)
    _write(folder, starter.files)

    target = str(folder)
    if target.startswith(("-", "@")):
        # pytest would take it for a flag, or for a file of arguments.
        target = f"./{target}"
    command = ["pytest", target]
    write_output(f"Wrote {', '.join(starter.files)} in {printable(str(folder))}.\n")
    write_output(f"\n{starter.run_hint}:\n    {command_line(command)}\n")
    write_output(f"\n{starter.verify_hint}:\n    {command_line([*command, '--policy-verify'])}\n")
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


def _for_environment(env_id: str) -> _Starter:
    without_module = env_id.rpartition(":")[2]
    stem = re.sub(r"[^a-z0-9]+", "_", without_module.lower()).strip("_")
    name = f"test_{stem}.py"
    parts = parts_for(env_id)
    contents = {name: parts.test_source().encode()}
    if parts.conftest is not None:
        contents["conftest.py"] = parts.conftest.encode()
    return _Starter(
        contents,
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

"""This module is the entry point of the `policyeval` command."""

import argparse
import sys
from collections.abc import Sequence

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import printable

from .output import discard_output
from .run import run_pytest

_BAD_INPUT = 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit code.

    Args:
        arguments: The words after `policyeval`. By default, they are taken from `sys.argv`.
    """
    if arguments is None:
        arguments = sys.argv[1:]
    try:
        if arguments and arguments[0] == "run":
            # Everything after the subcommand is pytest's, --help included.
            return run_pytest(arguments[1:])
        parsed = _parser().parse_args(arguments)
        code: int = parsed.main(parsed)
        sys.stdout.flush()
    except PolicyEvalError as error:
        message = "\n".join(printable(line) for line in str(error).split("\n"))
        print(f"policyeval: ERROR: {message}", file=sys.stderr)
        return _BAD_INPUT
    except OSError as error:
        discard_output()
        print(f"policyeval: ERROR: {printable(str(error))}", file=sys.stderr)
        return _BAD_INPUT
    return code


def _parser() -> argparse.ArgumentParser:
    # These are imported here, so that `run` does not wait for numpy and scipy.
    from importlib.metadata import version

    from . import compare, init, leaderboard, pin, report
    from .doctor import command as doctor

    parser = argparse.ArgumentParser(prog="policyeval", description="Evaluate robot policies as tests.")
    parser.add_argument("--version", action="version", version=version("pytest-policyeval"))
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help="run pytest with the arguments that follow, and exit with 2 even if it crashes")
    for name, module, purpose in (
        ("init", init, "write an evaluation to start from"),
        ("compare", compare, "compare two results folders, episode by episode"),
        ("pin", pin, "add a failure of a run to a cases file, as a gate"),
        ("report", report, "print one table over many results folders"),
        ("leaderboard", leaderboard, "rank the entries of a leaderboard"),
        ("doctor", doctor, "print versions and devices, and check the warp engine on a GPU"),
    ):
        command = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    return parser

"""The `policyeval` command."""

import argparse
import sys
from collections.abc import Sequence

from .run import run_pytest


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="policyeval", description="Evaluate robot policies as tests.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help="run pytest with the arguments that follow, and exit with 2 even if it crashes")
    # Everything after the command is pytest's, --help included.
    parser.parse_args(arguments[:1])
    return run_pytest(arguments[1:])

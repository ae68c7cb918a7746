"""`policyeval pin` adds a failure of a run to a cases file."""

import argparse
from dataclasses import replace
from pathlib import Path

from pytest_policyeval.base.formatting import printable
from pytest_policyeval.history.pinning import offered_case, pin

from .output import write_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the subcommand's arguments to its parser."""
    parser.add_argument("results", type=Path, metavar="RESULTS", help="the results folder of the run")
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--episode", type=int, metavar="N", help="one of the evaluation's own failures")
    what.add_argument("--case", metavar="NAME", help="a case that a search found")
    parser.add_argument("--evaluation", metavar="NAME", help="the evaluation, where the run has several")
    parser.add_argument("--to", type=Path, required=True, metavar="FILE", help="the cases file, which may be new")
    parser.add_argument("--known", action="store_true", help="let the case fail until it is mended")


def main(arguments: argparse.Namespace) -> int:
    """Pin the case, and return the exit code."""
    offered = offered_case(arguments.results, arguments.evaluation, arguments.episode, arguments.case)
    path = arguments.to.expanduser()
    case, is_new = pin(replace(offered, known=arguments.known), path)
    if is_new:
        text = f"Pinned {case.name} in {path}. It is a gate wherever a marker names that file in cases=."
        if case.known:
            text += " It is marked as known, so it may fail."
    else:
        text = f"{path} has this case already, as {case.name}. Nothing was added."
        if case.known != arguments.known:
            text += f' Its "known" is still {str(case.known).lower()}: edit the file to change that.'
    write_output(f"{printable(text)}\n")
    return 0

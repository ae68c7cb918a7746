"""`policyeval compare` gives the paired verdict of two results folders, and simulates nothing."""

import argparse
import shutil
from pathlib import Path

from pytest_policyeval.base.formatting import printable
from pytest_policyeval.base.typed_rates import parse_tolerance
from pytest_policyeval.history.stored.read import read_run
from pytest_policyeval.reports.folder import ResultsFolder
from pytest_policyeval.reports.terminal import run_sections
from pytest_policyeval.reports.write import PAGE, REPORT, append_step_summary, write_reports
from pytest_policyeval.run.api.stored_comparison import compare_runs
from pytest_policyeval.run.asked_gates import AskedGates
from pytest_policyeval.run.planning import refuse_overwriting

from .arguments import nonempty_path
from .output import write_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the subcommand's arguments to its parser."""
    parser.add_argument("new", type=_folder, metavar="NEW", help="the results folder of the policy")
    parser.add_argument("old", type=_folder, metavar="OLD", help="that of the baseline")
    parser.add_argument("--fail-if-worse", action="store_true", help="exit with 1 if NEW is clearly worse")
    parser.add_argument("--tolerance", metavar="T", help="exit with 1 unless NEW is shown to lose at most this much")
    parser.add_argument(
        "--out",
        type=_folder,
        default="policyeval-comparison",
        metavar="DIR",
        help="for the reports (default: %(default)s)",
    )
    parser.add_argument("--verbose", "-v", action="store_true", help="print each evaluation's report, however many")


def main(arguments: argparse.Namespace) -> int:
    """Write and print the reports, and return the exit code."""
    for folder in (arguments.new, arguments.old):
        refuse_overwriting(folder / REPORT, arguments.out, "--out")
    results = ResultsFolder(arguments.out)
    try:
        results.prepare()
        run = compare_runs(read_run(arguments.new), read_run(arguments.old), _asked_gates(arguments))
        write_reports(run, results, {}, Path.cwd())
    finally:
        results.release()
    append_step_summary(results)
    width = shutil.get_terminal_size().columns
    for title, lines in run_sections(run, width, verbose=arguments.verbose):
        write_output(f" policyeval: {printable(title)} ".center(width, "=") + "\n")
        write_output("".join(f"{line.text}\n" for line in lines))
    write_output(f"\nReport: {printable(str(arguments.out / PAGE))}\n")
    return int(not run.passed)


def _asked_gates(arguments: argparse.Namespace) -> AskedGates:
    flags: dict[str, object] = {}
    if arguments.fail_if_worse:
        flags["fail_if_worse"] = True
    if arguments.tolerance is not None:
        flags["tolerance"] = parse_tolerance(arguments.tolerance, "--tolerance")
    return AskedGates.of(flags, {})


def _folder(text: str) -> Path:
    path = nonempty_path(text).expanduser()
    if path.name == REPORT:
        return path.parent
    return path

"""`policyeval report` prints one table over many results folders, and draws their history."""

import argparse
import os
from pathlib import Path

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.history.find_runs import results_folders
from pytest_policyeval.history.read_episodes import read_episodes
from pytest_policyeval.history.table.as_json import table_json
from pytest_policyeval.history.table.as_svg import table_svg
from pytest_policyeval.history.table.as_text import table_text
from pytest_policyeval.history.table.grouping import KEYS
from pytest_policyeval.history.table.table import ALL_METRICS, make_table
from pytest_policyeval.history.trend.page import trend_html
from pytest_policyeval.history.trend.page_file import write_page
from pytest_policyeval.history.trend.series import make_trend

from .arguments import nonempty_path
from .output import write_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the subcommand's arguments to its parser."""
    parser.add_argument(
        "folders", nargs="+", type=nonempty_path, metavar="DIR", help="a results folder, or a folder with some below it"
    )
    parser.add_argument(
        "--by",
        action="extend",
        type=_names,
        metavar="KEY,...",
        help=f"what makes a row: any of {', '.join(KEYS)}, tag:KEY or a label (default: checkpoint)",
    )
    parser.add_argument(
        "--metrics",
        action="extend",
        type=_names,
        nargs="?",
        const=[ALL_METRICS],
        metavar="NAME,...",
        help="show the means of these metrics; with no name, of all",
    )
    parser.add_argument(
        "--pass-at", action="extend", type=_counts, metavar="K,...", help="show pass@K, averaged over tasks"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--svg", type=nonempty_path, metavar="FILE", help="also draw cost against success rate")
    parser.add_argument(
        "--html", type=nonempty_path, metavar="FILE", help="also draw each evaluation's trend over the runs"
    )


def main(arguments: argparse.Namespace) -> int:
    """Print the table, draw the charts that were asked for, and return the exit code."""
    if arguments.svg and arguments.html and os.path.realpath(arguments.svg) == os.path.realpath(arguments.html):
        raise PolicyEvalError(f"--svg and --html both name {arguments.html}. Give each a file of its own.")
    episodes = []
    try:
        for folder in results_folders(arguments.folders):
            episodes += read_episodes(folder)
    except OSError as error:
        raise PolicyEvalError(f"{error.filename} cannot be read: {error.strerror}.") from None
    table = make_table(
        episodes,
        by=list(dict.fromkeys(arguments.by or ["checkpoint"])),
        metrics=arguments.metrics or [],
        ks=sorted(set(arguments.pass_at or [])),
    )
    if arguments.svg:
        _write_chart(arguments.svg, table_svg(table))
    if arguments.html:
        write_page(arguments.html, trend_html(make_trend(episodes, table), table, arguments.html))
    if arguments.json:
        write_output(table_json(table))
    else:
        write_output(table_text(table))
    return 0


def _write_chart(path: Path, svg: str) -> None:
    try:
        # A typing mistake must not overwrite a result or a checkpoint.
        if path.suffix.lower() != ".svg" and path.is_file():
            raise PolicyEvalError(f"--svg would replace {path}, which is not an .svg file. Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(svg, encoding="utf-8")
    except OSError as error:
        raise PolicyEvalError(f"{path} cannot be written: {error.strerror}. Choose another --svg.") from None


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise argparse.ArgumentTypeError(f"{text!r} names nothing")
    return names


def _counts(text: str) -> list[int]:
    words = _names(text)
    if not all(word.isdecimal() and int(word) > 0 for word in words):
        raise argparse.ArgumentTypeError(f"K must be a whole number from 1 up, not {text!r}")
    return [int(word) for word in words]

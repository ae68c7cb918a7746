"""`policyeval report`: one table over many results folders."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.history.find_runs import results_folders
from pytest_policyeval.history.read_episodes import read_episodes
from pytest_policyeval.history.table.as_json import table_json
from pytest_policyeval.history.table.as_svg import table_svg
from pytest_policyeval.history.table.as_text import table_text
from pytest_policyeval.history.table.grouping import KEYS
from pytest_policyeval.history.table.table import ALL_METRICS, make_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", type=_path, metavar="DIR", help="a results folder, or a folder with some below it"
    )
    parser.add_argument(
        "--by",
        action="extend",
        type=_names,
        metavar="KEY,...",
        help=f"what makes a row: any of {', '.join(KEYS)} or a label (default: checkpoint)",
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
    parser.add_argument("--svg", type=_path, metavar="FILE", help="also draw cost against success rate")


def main(arguments: argparse.Namespace) -> int:
    try:
        episodes = [each for folder in results_folders(arguments.folders) for each in read_episodes(folder)]
    except OSError as error:
        raise PolicyEvalError(f"{error.filename} cannot be read: {error.strerror}.") from None
    by = _once(arguments.by or ["checkpoint"])
    table = make_table(episodes, by, arguments.metrics or [], sorted(set(arguments.pass_at or [])))
    if arguments.svg:
        _write_chart(arguments.svg, table_svg(table))
    text = table_json(table) if arguments.json else table_text(table)
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _write_chart(path: Path, svg: str) -> None:
    try:
        # A slip on the command line must not cost a result or a checkpoint.
        if path.suffix.lower() != ".svg" and path.is_file():
            raise PolicyEvalError(f"--svg would replace {path}, which is not an .svg file. Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(svg, encoding="utf-8")
    except OSError as error:
        raise PolicyEvalError(f"{path} cannot be written: {error.strerror}. Choose another --svg.") from None


def _once(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("it is empty. If a variable should have filled it, that is not set")
    return Path(text)


def _names(text: str) -> list[str]:
    if names := [name.strip() for name in text.split(",") if name.strip()]:
        return names
    raise argparse.ArgumentTypeError(f"{text!r} names nothing")


def _counts(text: str) -> list[int]:
    if all(name.isdecimal() and int(name) > 0 for name in _names(text)):
        return [int(name) for name in _names(text)]
    raise argparse.ArgumentTypeError(f"K must be a whole number from 1 up, not {text!r}")

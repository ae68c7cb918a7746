"""This module reads which files, tests and episodes pytest's positional arguments ask for."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest


class NodeArgument(NamedTuple):
    """This is a positional argument of pytest, split at its first `::`."""

    path: Path
    # The rest of the node id. It is empty for a whole file or folder.
    rest: str


def _node_argument(config: pytest.Config, argument: str) -> NodeArgument:
    file, _, rest = argument.partition("::")
    return NodeArgument((config.invocation_params.dir / file).resolve(), rest)


def replayed_ids(config: pytest.Config) -> list[NodeArgument]:
    """Return the episodes that were asked for by node id."""
    replayed = []
    for argument in map(str, config.args):
        if re.search(r"[\[-]episode-\d+\]$", argument.partition("::")[2]):
            replayed.append(_node_argument(config, argument))
    return replayed


def narrowed_files(config: pytest.Config) -> set[Path]:
    """Return the files of which only some class or test was asked for."""
    arguments = [_node_argument(config, str(argument)) for argument in config.args]
    narrowed = {argument.path for argument in arguments if argument.rest}
    whole = {argument.path for argument in arguments if not argument.rest}
    return narrowed - whole

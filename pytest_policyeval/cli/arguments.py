"""This module parses the kinds of argument that several subcommands take."""

import argparse
from pathlib import Path


def nonempty_path(text: str) -> Path:
    """Parse a path. An empty one would mean the current folder."""
    if not text:
        raise argparse.ArgumentTypeError("it is empty. If a variable should have filled it, that is not set")
    return Path(text)

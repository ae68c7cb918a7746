"""Finds the loader of a checkpoint.

To add a format, write a module with the four names of `Loader`, and add it to `known_formats.FORMATS`.
"""

from importlib import import_module
from typing import Any, Protocol, cast

from pytest_policyeval.policies.known_formats import FORMATS

from .checkpoint_file import CheckpointFile


class Loader(Protocol):
    """A module that loads one format."""

    #: The format's name in reports.
    FORMAT: str
    #: True if the file holds a whole policy, which needs no load function. False for a state dict
    #: whose layout tells the architecture: the user's load function comes before such a loader.
    WHOLE_POLICY: bool

    def recognises(self, file: CheckpointFile) -> bool:
        """Tell from the content, never the name, whether a file has this format. This needs no extra."""

    def load(self, file: CheckpointFile) -> Any:
        """Return the policy. The format's library is imported here, since it may not be installed."""


LOADERS = tuple(cast(Loader, import_module(f"{__package__}.{each.module}")) for each in FORMATS)


def loader_for(file: CheckpointFile) -> Loader | None:
    """Return the loader of the file's format, or None if the format is unknown."""
    for loader in LOADERS:
        if loader.recognises(file):
            return loader
    return None


def whole_policy_format(file: CheckpointFile) -> str | None:
    """Return the name of the file's format, if it is one that holds a whole policy."""
    for loader in LOADERS:
        if loader.WHOLE_POLICY and loader.recognises(file):
            return loader.FORMAT
    return None

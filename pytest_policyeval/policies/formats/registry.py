"""The list of checkpoint formats.

To add a format, write a module with the four names of `Loader`, and add it to `FORMATS`.
"""

from typing import Any, Protocol

from . import onnx
from .checkpoint_file import CheckpointFile
from .lerobot import loader as lerobot
from .rsl_rl import loader as rsl_rl
from .sb3 import loader as sb3
from .torch import pt2, torchscript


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


#: The first format that recognises a file loads it. Formats of whole policies come first, because
#: recognising a state dict means reading its tensors.
FORMATS: tuple[Loader, ...] = (
    lerobot,
    onnx,
    sb3,
    pt2,
    torchscript,
    rsl_rl,
)


def loader_for(file: CheckpointFile) -> Loader | None:
    """Return the loader of the file's format, or None if the format is unknown."""
    for loader in FORMATS:
        if loader.recognises(file):
            return loader
    return None


def whole_policy_format(file: CheckpointFile) -> str | None:
    """Return the name of the file's format, if it is one that holds a whole policy."""
    for loader in FORMATS:
        if loader.WHOLE_POLICY and loader.recognises(file):
            return loader.FORMAT
    return None

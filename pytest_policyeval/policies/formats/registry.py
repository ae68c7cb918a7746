"""One module for each checkpoint format. Formats are told by content, never by a file's name.

Each module in `_formats` is a `Loader`. It imports its library inside `load`, so recognising a file needs no extra.
"""

from typing import Any, Protocol

from .checkpoint_file import CheckpointFile


class Loader(Protocol):
    #: The format's name in reports.
    FORMAT: str
    #: True where the file holds a whole policy. False for a state dict whose layout tells the architecture: the user's
    #: load function comes before such a loader.
    WHOLE: bool

    def recognises(self, file: CheckpointFile) -> bool: ...

    def load(self, file: CheckpointFile) -> Any: ...


def self_describing(file: CheckpointFile) -> Loader | None:
    return _find(file, whole=True)


def loader_for(file: CheckpointFile) -> Loader | None:
    return _find(file, whole=True) or _find(file, whole=False)


def _formats() -> list[Loader]:
    """Return the formats, in the order in which they are tried."""
    from . import onnx as onnx_model
    from .lerobot import loader as lerobot
    from .rsl_rl import loader as rsl_rl
    from .sb3 import loader as stable_baselines
    from .torch import pt2 as torch_export
    from .torch import torchscript

    return [lerobot, onnx_model, rsl_rl, stable_baselines, torch_export, torchscript]


def _find(file: CheckpointFile, whole: bool) -> Loader | None:
    return next((loader for loader in _formats() if loader.WHOLE is whole and loader.recognises(file)), None)

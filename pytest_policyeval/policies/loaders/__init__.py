"""One module for each checkpoint format. Formats are told by content, never by a file's name.

Every public module here is a `Loader`. It imports its library inside `load`, so that recognising a file needs no extra.
"""

import pkgutil
from importlib import import_module
from typing import Any, Protocol, cast

from ..checkpoint_file import CheckpointFile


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


def _find(file: CheckpointFile, whole: bool) -> Loader | None:
    names = (module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))
    loaders = (cast(Loader, import_module(f"{__name__}.{name}")) for name in names)
    return next((loader for loader in loaders if loader.WHOLE is whole and loader.recognises(file)), None)

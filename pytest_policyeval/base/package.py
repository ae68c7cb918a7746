"""Where this package is installed."""

import os
from pathlib import Path

PACKAGE_FOLDER = Path(__file__).parents[1]


def source_path(name: str) -> str:
    """Return the file of a module of this package, or the folder of a subpackage.

    Nothing is imported. A folder ends with a separator. An unknown name is an error, so that a
    module cannot be moved unnoticed.
    """
    path = PACKAGE_FOLDER.joinpath(*name.split(".")[1:])
    if path.is_dir():
        return os.path.join(path, "")
    if not path.with_suffix(".py").is_file():
        raise ModuleNotFoundError(f"there is no module {name}")
    return str(path.with_suffix(".py"))

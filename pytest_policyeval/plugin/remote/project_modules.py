"""This module lists the project's imported modules, which a remote worker needs to have too."""

import os
import sys
from pathlib import Path

from pytest_policyeval.base.project_code import is_project_file


def project_modules() -> dict[str, Path]:
    """Return the file of each imported module that is the project's own, by the module's name."""
    files = {}
    # Another thread may import something, so this walks a copy.
    for name, module in list(sys.modules.items()):
        # `__main__` and its aliases are the script that started pytest.
        if name.startswith("__"):
            continue
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and os.path.isabs(file) and is_project_file(file):
            files[name] = Path(file)
    return files

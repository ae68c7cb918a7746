"""Whether a class, a function or a module is the project's own, and not a library's."""

import os
import sys
import sysconfig
from functools import cache
from types import FunctionType, ModuleType

from .package import PACKAGE_FOLDER

LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_INSTALLED = tuple(
    os.path.join(spelling, "")
    for folder in (str(PACKAGE_FOLDER), sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"))
    for spelling in (folder, os.path.realpath(folder))
)
_NOT_FILES = ("/proc/", "/sys/", "/dev/")
# Rewritten asserts lead into these, and they may be installed in a folder of any name.
_TEST_RUNNER = ("_pytest", "pytest", "pluggy")


# The cache asks about every imported module, before and after each batch.
@cache
def is_project_file(path: str) -> bool:
    """Return whether a file is outside Python, the installed libraries and this package.

    The files of an editable install count as the project's.
    """
    if path.startswith(("<", *_INSTALLED)):
        return False
    if path.startswith(_NOT_FILES) and not path.startswith("/dev/shm/"):
        return False
    return not any(f"{os.sep}{name}{os.sep}" in path for name in LIBRARY_FOLDERS)


def file_of(module: object) -> str | None:
    """Return the file of one of the project's modules, or None for anything else."""
    if not issubclass(type(module), ModuleType):
        return None
    # getattr would make a lazy module load itself.
    file = object.__getattribute__(module, "__dict__").get("__file__")
    if isinstance(file, str) and is_project_file(file) and os.path.isfile(file):
        return file
    return None


def is_project_module(module: object) -> bool:
    return file_of(module) is not None and not _is_test_runner(vars(module).get("__name__"))


def is_project_package_or_module(module: object) -> bool:
    """Also count a folder with no `__init__.py`, which has no file of its own."""
    if is_project_module(module):
        return True
    if type(module) is not ModuleType or vars(module).get("__file__"):
        return False
    return any(is_project_file(os.path.join(folder, "")) for folder in vars(module).get("__path__", ()))


def is_project_class(cls: type) -> bool:
    return is_project_module(sys.modules.get(cls.__module__))


def is_project_function(function: FunctionType) -> bool:
    if not is_project_file(function.__code__.co_filename):
        return False
    return not _is_test_runner(function.__globals__.get("__name__"))


def _is_test_runner(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _TEST_RUNNER

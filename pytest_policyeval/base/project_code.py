"""Whether a class, a function or a module is the project's own, and not a library's."""

import sys
from types import FunctionType

from pytest_policyeval.cache.inputs.files import is_project_file
from pytest_policyeval.cache.inputs.modules import file_of

# Rewritten asserts lead into these, and they may be installed in a folder of any name.
_TEST_RUNNER = ("_pytest", "pytest", "pluggy")


def is_project_module(module: object) -> bool:
    return file_of(module) is not None and not _is_test_runner(vars(module).get("__name__"))


def is_project_class(cls: type) -> bool:
    return is_project_module(sys.modules.get(cls.__module__))


def is_project_function(function: FunctionType) -> bool:
    return is_project_file(function.__code__.co_filename) and not _is_test_runner(function.__globals__.get("__name__"))


def _is_test_runner(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _TEST_RUNNER

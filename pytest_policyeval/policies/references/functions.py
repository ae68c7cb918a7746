"""Naming and hashing a checkpoint's `observe` and `act` functions, for the report."""

import hashlib
import inspect
import re
from collections.abc import Mapping
from functools import partial
from types import CodeType
from typing import Any

from pytest_policyeval.tasks.fingerprint.code import CodeReader

from .weights_hash import weights_sha256


def function_name(function: object) -> str:
    """Return a short name for a function or any other callable."""
    if isinstance(function, partial):
        return function_name(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def functions_sha256(functions: Mapping[str, Any]) -> str:
    """Hash callables by option: their code, the project's code and constants that it names, and their attributes.

    As in a stamp, comments, layout and paths are no change.
    """
    parts = [(option, _describe(function)) for option, function in sorted(functions.items())]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _describe(function: Any) -> list[object]:
    reader = CodeReader()
    owner = getattr(function, "__self__", function)
    parts: list[object] = [reader.describe(function), reader.describe(owner), weights_sha256(owner)]
    if inspect.isfunction(function):
        parts.append(reader.describe([function.__defaults__, function.__kwdefaults__]))
        # Source does not tell two lambdas on one line apart, and a prompt or a library gives none.
        if function.__name__ == "<lambda>" or function.__name__ not in reader.code:
            parts.append(_bytecode(function.__code__))
            parts.append(reader.describe(inspect.getclosurevars(function).nonlocals))
    elif not inspect.ismodule(owner):
        # Of a library's object, such as itemgetter("state"), the reader knows only the class.
        parts.append(re.sub(r" at 0x\w+", "", repr(owner)))
    return [*parts, sorted(reader.code.items()), sorted(reader.constants.items())]


def _bytecode(code: CodeType) -> list[object]:
    constants = [_bytecode(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return [code.co_code, code.co_names, constants]

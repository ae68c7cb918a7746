"""`--policy PATH`, with a space.

pytest chooses its rootdir and ini file before it knows our flags, so it takes such a value for a test path and may
load another project's settings. That choice cannot be undone, so the run starts over with `--policy=PATH`.
"""

import os
import shlex
import sys
from collections.abc import Sequence

import pytest

from .options import OPTIONS

_FLAGS = frozenset(option.flag for option in OPTIONS.values())
_ADDOPTS = "PYTEST_ADDOPTS"


def joined(arguments: Sequence[str]) -> list[str]:
    """The arguments, with each of our flags joined to its value where that is a path that exists."""
    result: list[str] = []
    for argument in arguments:
        if result and result[-1] in _FLAGS and "--" not in result and os.path.exists(argument.partition("::")[0]):
            result[-1] += f"={argument}"
        else:
            result.append(argument)
    return result


def _given(config: pytest.Config) -> tuple[list[str], list[str]]:
    return shlex.split(os.environ.get(_ADDOPTS, "")), [str(argument) for argument in config.invocation_params.args]


def needs_restart(config: pytest.Config) -> bool:
    return any(joined(arguments) != arguments for arguments in _given(config))


def disarm(config: pytest.Config, parser: pytest.Parser, arguments: list[str]) -> None:
    """Keep the first start from loading conftest files, capturing output or starting other plugins' work."""
    arguments[:] = ["--noconftest"]
    if config.pluginmanager.has_plugin("capture"):
        arguments.append("--capture=no")
    config.known_args_namespace = parser.parse_known_args(arguments)
    for path in config.getini("pythonpath"):
        if str(path) in sys.path:
            sys.path.remove(str(path))


def restart(config: pytest.Config) -> int:
    from_environment, typed = _given(config)
    with pytest.MonkeyPatch.context() as patch:
        if from_environment:
            patch.setenv(_ADDOPTS, shlex.join(joined(from_environment)))
        return pytest.main(joined(typed), plugins=config.invocation_params.plugins)

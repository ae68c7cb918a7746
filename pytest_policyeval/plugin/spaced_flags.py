"""This module makes `--policy PATH`, written with a space, work like `--policy=PATH`.

pytest chooses its rootdir and ini file before it knows this plugin's flags. So it takes such a
value for a test path, and may load another project's settings. That choice cannot be undone, so
the run starts over with `--policy=PATH`.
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
    """Join each of this plugin's flags to its value with "=", where the value is an existing path."""
    result: list[str] = []
    for argument in arguments:
        follows_flag = bool(result) and result[-1] in _FLAGS and "--" not in result
        path = argument.partition("::")[0]
        if follows_flag and os.path.exists(path):
            result[-1] += f"={argument}"
        else:
            result.append(argument)
    return result


def needs_restart(config: pytest.Config) -> bool:
    """Return whether pytest may have taken a flag's value for a test path."""
    sources = (_environment_arguments(), _command_line_arguments(config))
    return any(joined(arguments) != arguments for arguments in sources)


def disarm(config: pytest.Config, parser: pytest.Parser, arguments: list[str]) -> None:
    """Keep the first start from loading conftest files, capturing output or running other plugins.

    Args:
        config: The configuration of the start that will be abandoned.
        parser: Its parser.
        arguments: Its arguments, which are replaced in place.
    """
    arguments[:] = ["--noconftest"]
    if config.pluginmanager.has_plugin("capture"):
        arguments.append("--capture=no")
    config.known_args_namespace = parser.parse_known_args(arguments)
    # These may come from the wrong project's ini file.
    for path in config.getini("pythonpath"):
        if str(path) in sys.path:
            sys.path.remove(str(path))


def restart(config: pytest.Config) -> int:
    """Run pytest again with the flags joined to their values, and return its exit code."""
    from_environment = _environment_arguments()
    arguments = joined(_command_line_arguments(config))
    with pytest.MonkeyPatch.context() as patch:
        if from_environment:
            patch.setenv(_ADDOPTS, shlex.join(joined(from_environment)))
        return pytest.main(arguments, plugins=config.invocation_params.plugins)


def _environment_arguments() -> list[str]:
    return shlex.split(os.environ.get(_ADDOPTS, ""))


def _command_line_arguments(config: pytest.Config) -> list[str]:
    return [str(argument) for argument in config.invocation_params.args]

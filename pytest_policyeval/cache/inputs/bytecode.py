"""Reading from a function's bytecode which global names it uses, and which modules it imports."""

import dis
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import resolve_name
from types import CodeType, ModuleType

from pytest_policyeval.base.project_code import file_of

from .modules import files_of_name

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of the functions and classes inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def global_names(code: CodeType) -> list[str]:
    """Return the global names that the code loads."""
    return [each.argval for each in dis.get_instructions(code) if each.opname in _GLOBAL_LOADS]


def import_project_modules(code: CodeType, package: str | None) -> Iterator[ModuleType]:
    """Import and yield the project's modules that the code imports.

    Their values count whether or not the code has run yet.
    """
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    # An import loads its level and its list of members, and then runs IMPORT_NAME.
    for level, members, instruction in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if instruction.opname != "IMPORT_NAME":
            continue
        # An import in a branch that is never taken may well fail.
        with suppress(Exception):
            name = resolve_name("." * level.argval + instruction.argval, package)
            for candidate in _possible_modules(name, members.argval or ()):
                with suppress(Exception):
                    if any(files_of_name(candidate)) and file_of(module := import_module(candidate)):
                        yield module


def _possible_modules(name: str, members: tuple[str, ...]) -> list[str]:
    """Return a module's packages, the module, and its imported members, which may be submodules."""
    parts = name.split(".")
    from_the_top = [".".join(parts[: count + 1]) for count in range(len(parts))]
    return from_the_top + [f"{name}.{member}" for member in members]

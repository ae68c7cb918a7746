"""The public names, as lines of text. `python tests/support/public_surface.py` prints them."""

import argparse
import inspect
import re

from harness import ROOT

import pytest_policyeval
from pytest_policyeval.cli.main import _parser
from pytest_policyeval.gates.search import Case, Search
from pytest_policyeval.gates.sweeps.sweep import Sweep
from pytest_policyeval.plugin import hooks, hookspecs
from pytest_policyeval.plugin.collection import marker
from pytest_policyeval.policies.loading.load_policy import LoadedPolicy
from pytest_policyeval.tasks.mujoco.sim import Sim

# Users are handed these, and never make one.
_HANDED_OUT = ("CheckpointFile", "Episode", "Evaluation", "Suite")


def signature(name, function):
    """One line for each parameter, so that adding an optional one changes no other."""
    yield f"{name}()"
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters):
        default = "" if each.default is each.empty else f"={each.default!r}"
        where = {each.KEYWORD_ONLY: "*, ", each.VAR_KEYWORD: "**"}.get(each.kind, "_, " * place)
        yield f"{name}({where}{each.name}{default})"


def _instance_attributes(cls):
    """Return the names that a class annotates, and those that its constructor sets."""
    names = list(inspect.get_annotations(cls))
    if inspect.isfunction(constructor := vars(cls).get("__init__")):
        names += re.findall(r"\bself\.(\w+)(?::[^=\n]+)? = ", _source(constructor))
    return names


def _source(function):
    # A dataclass's constructor has no source.
    if function.__code__.co_filename.startswith("<"):
        return ""
    return inspect.getsource(function)


def members(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("pytest_policyeval")]
    names = {member for base in own for member in (*vars(base), *_instance_attributes(base))}
    for member in sorted(name for name in names if not name.startswith("_")):
        value = inspect.getattr_static(cls, member, ...)
        if inspect.isfunction(value):
            yield from signature(f"{name}.{member}", value)
        else:
            yield f"{name}.{member}" + (f" = {value!r}" if isinstance(value, int | float | str | None) else "")


class Options:
    """Stands in for pytest's parser, which has no public way to list what was added."""

    def __init__(self):
        self.lines = []

    def getgroup(self, *_):
        return self

    def addoption(self, flag, **_):
        self.lines.append(f"pytest {flag}")

    def addini(self, name, *_, **__):
        self.lines.append(f"ini {name}")


def surface():
    for name in pytest_policyeval.__all__:
        thing = getattr(pytest_policyeval, name)
        if inspect.isclass(thing) and issubclass(thing, Exception):
            yield f"{name} is an {thing.__base__.__name__}"
            continue
        if inspect.ismodule(thing):
            for member in thing.__all__:
                yield from signature(f"{name}.{member}", getattr(thing, member))
            continue
        yield from [name] if name in _HANDED_OUT else signature(name, thing)
        if inspect.isclass(thing):
            yield from members(name, thing)
    for cls in (Sweep, Search, Case, Sim, LoadedPolicy):
        yield from members(cls.__name__, cls)
    hooks.pytest_addoption(options := Options())
    yield from options.lines
    yield from (f"marker {name}" for name in hooks._MARKERS)
    yield from (f"marker policyeval({keyword}=)" for keyword in marker._KEYWORDS)
    yield from (f"fixture {name}" for name in re.findall(r"@pytest.fixture.*\ndef (\w+)", inspect.getsource(hooks)))
    for name, function in vars(hookspecs).items():
        yield from signature(name, function) if name.startswith("pytest_") else ()
    (commands,) = (each for each in _parser()._actions if isinstance(each, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        yield f"policyeval {name}"
        yield from (f"policyeval {name} {flag}" for flag in re.findall(r"--[\w-]+", command.format_usage()))


PINNED = ROOT / "tests" / "released" / "public_surface.txt"


def keys(value, path=""):
    """Return the path of every key in some JSON."""
    if isinstance(value, dict):
        return {key for name, inner in value.items() for key in {f"{path}.{name}"} | keys(inner, f"{path}.{name}")}
    return {key for inner in value for key in keys(inner, f"{path}[]")} if isinstance(value, list) else set()


if __name__ == "__main__":
    print("\n".join(surface()))

"""This module decides what Ray's workers are sent: files, pytest arguments and environment variables."""

import os
import pickle
import re
import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_policyeval.plugin.collection.targets import Planned
from pytest_policyeval.plugin.options import Settings
from pytest_policyeval.plugin.remote.project_modules import project_modules

from .actor import WorkerCommand
from .driver import ClusterSpec
from .project_files import ManifestBuilder

# This is a name and not an import, because that module imports this one.
_WORKER_MODULE = f"{__package__}.worker_session"
# These describe a machine or a process, so a worker keeps its own values.
_MACHINE_VARIABLES = re.compile(
    r"PATH|HOME|USER|PWD|TMPDIR|DISPLAY|HOSTNAME|VIRTUAL_ENV|MUJOCO_GL|PYOPENGL_PLATFORM"
    r"|PYTHON(PATH|HOME)|(CUDA|RAY|LD|CONDA|XDG|PYTEST)_.*"
)
_QUOTED_NAME = re.compile(r"""["'](\w+)["']""")


class SessionSpec(NamedTuple):
    """The spec tells a worker how to start the same pytest run. Its paths are the controller's.

    Attributes:
        arguments: The command line for pytest.
        folder: The folder in which pytest was started.
        home: The user's home folder.
        roots: The folders of code that are sent.
        import_path: The entries of `sys.path` that lead to that code.
    """

    arguments: list[str]
    folder: str
    home: str
    roots: list[str]
    import_path: list[str]


class _CodeLocation(NamedTuple):
    """A location is a folder of the project's code, and the `sys.path` entry that leads to it."""

    root: Path
    import_entry: Path


class _ProjectCode(NamedTuple):
    """This is where the project's code is, and which files there have been imported."""

    roots: list[Path]
    import_path: list[Path]
    imported_files: list[Path]


def cluster_spec(config: pytest.Config, settings: Settings, planned: Iterable[Planned]) -> ClusterSpec:
    """Describe this run for Ray's driver.

    Args:
        config: The configuration of the pytest run that the workers repeat.
        settings: The plugin's settings.
        planned: The evaluations, whose checkpoints are sent.
    """
    from pytest_policyeval.rollout.job import available_cores

    code = _find_project_code(config)
    cores = settings.get("threads") or 1
    cache = settings.path("cache")

    excluded = [settings.out]
    if cache:
        excluded.append(cache)
    builder = ManifestBuilder(excluded)
    _add_project(builder, config, code)
    _add_checkpoints(builder, planned)

    session = SessionSpec(
        arguments=_worker_arguments(config, cores, cache),
        folder=str(config.invocation_params.dir),
        home=os.path.expanduser("~"),
        roots=[str(root) for root in code.roots],
        import_path=[str(entry) for entry in code.import_path],
    )
    variables = _worker_variables(code.imported_files)
    return ClusterSpec(
        address=settings.get("ray"),
        manifest=builder.manifest,
        command=WorkerCommand(_WORKER_MODULE, pickle.dumps(session), variables),
        cores_per_worker=cores,
        device=settings.get("device"),
        local_cores=available_cores(),
    )


def _find_project_code(config: pytest.Config) -> _ProjectCode:
    modules = project_modules()
    search_path = [Path(os.path.abspath(entry)) for entry in sys.path]
    roots = [config.rootpath, *config.getini("pythonpath")]
    entries = [entry for entry in search_path if entry.is_relative_to(config.rootpath)]
    for name, file in modules.items():
        location = _locate_module(name, file, search_path)
        if location is not None:
            roots.append(location.root)
            entries.append(location.import_entry)

    # Entries keep the order of sys.path, and those that are not on it come last.
    import_path = [entry for entry in search_path if entry in entries] + entries
    roots = _without_repeats(Path(os.path.abspath(root)) for root in roots)
    imported_files = [file for file in modules.values() if any(map(file.is_relative_to, roots))]
    return _ProjectCode(roots, _without_repeats(import_path), imported_files)


def _locate_module(name: str, file: Path, search_path: Iterable[Path]) -> _CodeLocation | None:
    packages = name.split(".")[:-1]
    if file.stem == "__init__" and not packages:
        # This is a top-level package. If it is an editable install, it may not be on sys.path.
        return _CodeLocation(root=file.parent, import_entry=file.parent.parent)
    for entry in search_path:
        if file != entry.joinpath(*packages, file.name):
            continue
        if packages:
            return _CodeLocation(root=entry / packages[0], import_entry=entry)
        return _CodeLocation(root=entry, import_entry=entry)
    return None


def _without_repeats(paths: Iterable[Path]) -> list[Path]:
    return list(dict.fromkeys(paths))


def _add_project(builder: ManifestBuilder, config: pytest.Config, code: _ProjectCode) -> None:
    for root in code.roots:
        builder.add_code(root)
    for file in code.imported_files:
        builder.add_whole(file)
    if config.inipath:
        builder.add_whole(config.inipath)
    builder.manifest.folders.add(os.path.realpath(config.invocation_params.dir))


def _add_checkpoints(builder: ManifestBuilder, planned: Iterable[Planned]) -> None:
    for evaluation in planned:
        for source in evaluation.sources.values():
            if source.path is None:
                continue
            builder.add_checkpoint(source.path)
            normalize = source.checkpoint.normalize
            if normalize not in ("auto", "none"):
                builder.add_whole(source.base / os.path.expanduser(normalize))


def _worker_arguments(config: pytest.Config, cores: int, cache: Path | None) -> list[str]:
    """Return the user's arguments, followed by the flags that a worker must have."""
    given = shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
    given += [str(argument) for argument in config.invocation_params.args]

    added = [f"--rootdir={config.rootpath}", f"--policy-threads={cores}", "--color=no", "--quiet"]
    if config.inipath:
        added.append(f"--config-file={config.inipath}")
    if cache:
        added.append(f"--policy-cache={cache}")
    if config.pluginmanager.has_plugin("_cov"):
        added.append("--no-cov")

    if "--" not in given:
        return given + added
    # Whatever follows "--" is taken for a path.
    end_of_flags = given.index("--")
    return given[:end_of_flags] + added + given[end_of_flags:]


def _worker_variables(files: Iterable[Path]) -> dict[str, str]:
    """Return the environment variables that the project's code names. Others may be secrets."""
    quoted_names: set[str] = set()
    for file in files:
        with suppress(OSError):
            quoted_names.update(_QUOTED_NAME.findall(file.read_text(errors="replace")))

    variables = {}
    for name, value in os.environ.items():
        if name in quoted_names and not _MACHINE_VARIABLES.fullmatch(name):
            variables[name] = value
    for name in ("PYTEST_PLUGINS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD"):
        variables[name] = os.environ.get(name, "")
    # The controller's value is already among the arguments, and the node's must not apply.
    variables["PYTEST_ADDOPTS"] = ""
    return variables

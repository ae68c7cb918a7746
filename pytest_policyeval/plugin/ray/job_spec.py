"""What Ray's workers are sent: the project's files, and how to start the same pytest run in a copy of them."""

import os
import pickle
import re
import shlex
import site
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_policyeval.base.package import PACKAGE_FOLDER
from pytest_policyeval.plugin.collection.targets import Planned
from pytest_policyeval.plugin.options import Settings

from .actor import Guest
from .driver import ClusterSpec
from .project_files import Packer

# These describe a machine or a process, so a worker keeps its own.
_OWN_VARIABLES = re.compile(
    r"PATH|HOME|USER|PWD|TMPDIR|DISPLAY|HOSTNAME|VIRTUAL_ENV|MUJOCO_GL|PYOPENGL_PLATFORM|PYTHON(PATH|HOME)"
    r"|(CUDA|RAY|LD|CONDA|XDG|PYTEST)_.*"
)


class SessionSpec(NamedTuple):
    """Paths are this machine's."""

    arguments: list[str]
    folder: str
    home: str
    # The folders that are sent.
    roots: list[str]
    import_path: list[str]


def order_for(config: pytest.Config, settings: Settings, planned: Iterable[Planned]) -> ClusterSpec:
    from pytest_policyeval.rollout.job import available_cores

    cache = settings.path("cache")
    packer = Packer([settings.out, *filter(None, [cache])])
    modules = project_modules()
    roots, import_path = _code(config, modules)
    for root in roots:
        packer.add_code(root)
    sent = [file for file in modules.values() if any(map(file.is_relative_to, roots))]
    for file in filter(None, [*sent, config.inipath]):
        packer.add_whole(file)
    for source in (source for each in planned for source in each.sources.values() if source.path is not None):
        assert source.path is not None
        packer.add_checkpoint(source.path)
        if source.checkpoint.normalize not in ("auto", "none"):
            packer.add_whole(source.base / os.path.expanduser(source.checkpoint.normalize))
    packer.shipment.folders.add(os.path.realpath(config.invocation_params.dir))

    cores = settings.get("threads") or 1
    given = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *map(str, config.invocation_params.args)]
    ours = [f"--rootdir={config.rootpath}", f"--policy-threads={cores}", "--color=no", "--quiet"]
    ours += [f"--config-file={config.inipath}"] if config.inipath else []
    ours += [f"--policy-cache={cache}"] if cache else []
    ours += ["--no-cov"] if config.pluginmanager.has_plugin("_cov") else []
    end = given.index("--") if "--" in given else len(given)
    briefing = SessionSpec(
        [*given[:end], *ours, *given[end:]],
        str(config.invocation_params.dir),
        os.path.expanduser("~"),
        [*map(str, roots)],
        import_path,
    )
    guest = Guest("pytest_policyeval.plugin.ray.worker_session", pickle.dumps(briefing), _variables(sent))
    return ClusterSpec(settings.get("ray"), packer.shipment, guest, cores, settings.get("device"), available_cores())


def project_modules() -> dict[str, Path]:
    """The files of the imported modules that no installer put in place."""
    libraries = [*map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")), site.getusersitepackages()]
    installed = tuple(os.path.join(folder, "") for folder in (*libraries, str(PACKAGE_FOLDER)))
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in [*sys.modules.items()]}
    return {
        name: Path(file)
        for name, file in files.items()
        if isinstance(file, str) and os.path.isabs(file) and not name.startswith("__")
        if not file.startswith(installed) and not re.search(r"/(site|dist)-packages/", file)
    }


def _code(config: pytest.Config, modules: dict[str, Path]) -> tuple[list[Path], list[str]]:
    """The folders that hold the project's code, and the entries of the import path that lead to it."""
    search = [Path(os.path.abspath(entry)) for entry in sys.path]
    roots, entries = [config.rootpath], [entry for entry in search if entry.is_relative_to(config.rootpath)]
    roots += config.getini("pythonpath")
    for name, file in modules.items():
        if file.stem == "__init__" and "." not in name:
            # A package, perhaps of an editable install, which needs no entry.
            roots.append(file.parent)
            entries.append(file.parent.parent)
        elif entry := next((each for each in search if file == each.joinpath(*name.split(".")[:-1], file.name)), None):
            roots.append(entry / name.partition(".")[0] if "." in name else entry)
            entries.append(entry)
    entries.sort(key=lambda entry: search.index(entry) if entry in search else len(search))
    return list(dict.fromkeys(Path(os.path.abspath(root)) for root in roots)), [*map(str, dict.fromkeys(entries))]


def _variables(files: Iterable[Path]) -> dict[str, str]:
    """Those that the project's code names. Others may be secrets that a cluster has no business with."""
    named: set[str] = set()
    for file in files:
        with suppress(OSError):
            named.update(re.findall(r"""["'](\w+)["']""", file.read_text(errors="replace")))
    variables = {name: os.environ[name] for name in named & os.environ.keys() if not _OWN_VARIABLES.fullmatch(name)}
    for_pytest = ("PYTEST_PLUGINS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    return variables | {name: os.environ.get(name, "") for name in for_pytest} | {"PYTEST_ADDOPTS": ""}

"""Finding what a reference names, without loading it."""

import hashlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError, error_context
from pytest_policyeval.schema.plan import CheckpointPlan

from .checkpoint import (
    SERVER_SCHEMES,
    TRANSFORMS,
    Checkpoint,
    can_be_typed,
    given_options,
    parse_checkpoint,
    typed_options,
)
from .run_folders import pick_from_run
from .weights_hash import weights_sha256

BUILT_IN = ("noop", "random")
# Workers agree on answers by key. A key is this prefix, `best:` or `latest:`, followed by a path.
HASH = "sha256:"
# Set on a Ray worker, to two lines: the folder that holds its copy of the sender's paths, and the sender's home.
SHIPPED = "POLICYEVAL_SHIPPED"
STAMP_SUFFIX = ".stamp.json"
# Stands for the hash of a stamp that does not exist.
_ABSENT = "none"
_IMPORT = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")

# Takes a key and this worker's answer, and returns the answer of whichever worker came first.
AgreeOnValue = Callable[[str, str], str]


@dataclass(frozen=True)
class Source:
    """A located policy. With neither `path` nor `policy`, it is a built-in policy or a server."""

    checkpoint: Checkpoint
    plan: CheckpointPlan
    # The folder that relative paths and module names are looked up from.
    base: Path
    path: Path | None = None
    policy: Any = None
    # The `observe` and `act` functions that were given, by option.
    transforms: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    # The `module:attribute` and options that named a `Checkpoint` which the command line cannot spell.
    alias: str | None = None

    @property
    def is_built_in(self) -> bool:
        """Whether the policy is `noop` or `random`."""
        return self.policy is None and self.plan.reference in BUILT_IN

    @property
    def is_server(self) -> bool:
        """Whether the policy runs on a server."""
        return self.path is None and self.policy is None and not self.is_built_in

    @property
    def typed(self) -> str:
        """The reference and its options, as on the command line."""
        return self.alias or self.plan.reference + typed_options(self.checkpoint)


def locate(value: object, base: Path, task: str, agree: AgreeOnValue = lambda key, mine: mine) -> Source:
    """Find and hash what a reference names.

    Args:
        value: A reference as on the command line, a path, a `Checkpoint` or the policy itself.
        base: The folder that relative paths and module names are looked up from.
        task: The task's name, which replaces `{task}` in the reference.
        agree: Makes all workers choose the same checkpoint of a run, and compares their hashes.
    """
    source = _locate_policy(_as_checkpoint(value, base, task), base, task, agree)
    return _with_transforms(source)


def _locate_policy(checkpoint: Checkpoint, base: Path, task: str, agree: AgreeOnValue) -> Source:
    if not isinstance(checkpoint.reference, str | os.PathLike):
        policy = checkpoint.reference
        name = getattr(policy, "__name__", type(policy).__name__)
        return Source(checkpoint, _plan(checkpoint, name, weights_sha256(policy)), base, policy=policy)

    reference = os.fspath(checkpoint.reference).replace("{task}", task)
    if reference in BUILT_IN or reference.startswith(SERVER_SCHEMES):
        return Source(checkpoint, _plan(checkpoint, reference, None), base)

    path = _on_disk(reference, base)
    if os.path.exists(path):
        return _file_source(checkpoint, reference, path, base, agree)

    run, _, which = reference.rpartition(":")
    names_a_run = which in ("best", "latest")
    if names_a_run and run and os.path.isdir(folder := _on_disk(run, base)):
        # On Ray, the sender has chosen already, and choosing may read every checkpoint of the run.
        mine = "" if SHIPPED in os.environ else _pick(folder, which)
        chosen = agree(f"{which}:{folder}", mine)
        return _file_source(checkpoint, os.path.join(run, chosen), folder / chosen, base, agree)

    if _IMPORT.fullmatch(reference) and (not names_a_run or _importable(run, base)):
        policy = import_attribute(reference, base)
        if isinstance(policy, Checkpoint):
            return _locate_imported(policy, reference, checkpoint, base, task, agree)
        return Source(checkpoint, _plan(checkpoint, reference, weights_sha256(policy)), base, policy=policy)

    raise PolicyEvalError(
        f"the checkpoint {reference} does not exist (looked from {base}). A policy is a file, a folder, "
        "RUN:best, RUN:latest, module:attribute, ws://host:port, noop or random."
    )


def _locate_imported(
    imported: Checkpoint, name: str, named_by: Checkpoint, base: Path, task: str, agree: AgreeOnValue
) -> Source:
    """Locate a `Checkpoint` that was named as `module:attribute`. Options after that name replace its own."""
    checkpoint = _as_checkpoint(replace(imported, **given_options(named_by)), base, task)
    source = _locate_policy(checkpoint, base, task, agree)
    if can_be_typed(checkpoint):
        return source
    return replace(source, alias=name + typed_options(named_by))


def _with_transforms(source: Source) -> Source:
    """Import the checkpoint's `observe` and `act`, and add their names and their hash to the plan."""
    given = {option: value for option, value in given_options(source.checkpoint).items() if option in TRANSFORMS}
    if not given:
        return source
    # At the top of the module, this would import numpy before any evaluation needs it.
    from .functions import function_name, functions_sha256

    functions = {}
    names: dict[str, Any] = {}
    for option, value in given.items():
        if isinstance(value, str):
            functions[option] = _import_function(option, value, source.base)
            names[option] = value
        else:
            functions[option] = value
            names[option] = function_name(value)
    plan = replace(source.plan, **names, transforms_sha256=functions_sha256(functions))
    return replace(source, plan=plan, transforms=functions)


def _import_function(option: str, name: str, base: Path) -> Any:
    if not _IMPORT.fullmatch(name):
        raise PolicyEvalError(f"{option}={name} names no function. Write {option}=module:function.")
    function = import_attribute(name, base)
    if not callable(function):
        raise PolicyEvalError(f"{option}={name} is a {type(function).__name__}. It must be a function of a batch.")
    return function


def _as_checkpoint(value: object, base: Path, task: str) -> Checkpoint:
    if isinstance(value, str):
        checkpoint = parse_checkpoint(value.replace("{task}", task), base)
    elif isinstance(value, Checkpoint):
        checkpoint = value
    else:
        checkpoint = Checkpoint(value)
    if SHIPPED in os.environ and checkpoint.normalize not in ("auto", "none"):
        checkpoint = replace(checkpoint, normalize=_on_disk(os.fspath(checkpoint.normalize), base))
    return checkpoint


def _plan(checkpoint: Checkpoint, reference: str, sha256: str | None) -> CheckpointPlan:
    load = checkpoint.load if isinstance(checkpoint.load, str) else None
    chunk = None if checkpoint.chunk is None else int(checkpoint.chunk)
    return CheckpointPlan(reference, checkpoint.weights, sha256, chunk, load)


def _file_source(checkpoint: Checkpoint, reference: str, path: Path, base: Path, agree: AgreeOnValue) -> Source:
    """Hash a checkpoint and its stamp, and check that all workers have the same ones."""
    with error_context(f"the checkpoint {reference} could not be read"):
        hashes = {path: path_sha256(path), stamp_path(path): _stamp_sha256(path)}
    for file, mine in hashes.items():
        first = agree(f"{HASH}{file}", mine)
        if first != mine:
            raise PolicyEvalError(
                f"workers disagree on {file}: its SHA-256 is {mine[:12]} here, and {first[:12]} elsewhere. Give every "
                "machine the same file, and evaluate a copy that the trainer does not overwrite."
            )
    return Source(checkpoint, _plan(checkpoint, reference, hashes[path]), base, path=path)


def own_answer(key: str) -> str | None:
    """Return what `locate` would answer for a key on this machine, or None if the checkpoint is not here."""
    which, _, name = key.partition(":")
    checkpoint = Path(name.removesuffix(STAMP_SUFFIX))
    if not os.path.exists(checkpoint):
        return None
    with error_context(f"the checkpoint {name} could not be read"):
        if which in ("best", "latest"):
            return _pick(checkpoint, which)
        if not key.startswith(HASH):
            return None
        if name.endswith(STAMP_SUFFIX):
            return _stamp_sha256(checkpoint)
        return path_sha256(checkpoint)


def _pick(run: Path, which: str) -> str:
    return pick_from_run(run, which).relative_to(run).as_posix()


def stamp_path(checkpoint: Path) -> Path:
    """Return the path of a checkpoint's stamp, whether or not it exists."""
    return Path(f"{checkpoint}{STAMP_SUFFIX}")


def _stamp_sha256(checkpoint: Path) -> str:
    stamp = stamp_path(checkpoint)
    if os.path.isfile(stamp) and os.access(stamp, os.R_OK):
        return path_sha256(stamp)
    return _ABSENT


def _on_disk(name: str, base: Path) -> Path:
    """Return where a path that the user wrote is on this machine. On a Ray worker, that is in the shipped copy."""
    if SHIPPED not in os.environ:
        return base / os.path.expanduser(name)
    copy_root, _, senders_home = os.environ[SHIPPED].partition("\n")
    if name == "~" or name.startswith("~/"):
        name = senders_home + name.removeprefix("~")
    if os.path.isabs(name) and not name.startswith(copy_root):
        return Path(copy_root + name)
    return base / name


def import_attribute(reference: str, base: Path) -> Any:
    """Import `module:attribute`. The module is looked for in `base`, and then on Python's path."""
    module, _, attribute = reference.partition(":")
    sys.path.insert(0, str(base))
    try:
        with error_context(f"{reference} could not be imported"):
            imported = importlib.import_module(module)
            _refuse_shadowed_module(module.partition(".")[0], base)
            return reduce(getattr, attribute.split("."), imported)
    finally:
        sys.path.remove(str(base))


def _refuse_shadowed_module(name: str, base: Path) -> None:
    """Refuse a module in `base` whose name was already taken by a module from elsewhere."""
    local = PathFinder.find_spec(name, [str(base)])
    if local is None or not local.origin:
        return
    imported = getattr(sys.modules[name], "__file__", None)
    if not imported or not os.path.samefile(imported, local.origin):
        raise PolicyEvalError(
            f"{name} is already imported from {imported}, and Python would use that in place of {local.origin}. "
            "Rename one of them."
        )


def _importable(module: str, base: Path) -> bool:
    top = module.partition(".")[0]
    return top in sys.modules or PathFinder.find_spec(top, [*sys.path, str(base)]) is not None


def path_sha256(path: Path) -> str:
    """Return a file's SHA-256. For a folder, return that of its files' names and hashes."""
    if path.is_dir():
        files = sorted(file.relative_to(path).as_posix() for file in _files_below(path))
        listing = "".join(f"{path_sha256(path / name)}  {name}\n" for name in files if not name.startswith("."))
        return hashlib.sha256(listing.encode(errors="surrogateescape")).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _files_below(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files below a folder. Links to folders are followed, unless they lead back up."""
    real = folder.resolve()
    if any(each.is_relative_to(real) for each in ancestors) or not os.access(real, os.R_OK | os.X_OK):
        return
    for entry in folder.iterdir():
        if entry.is_file():
            yield entry
        elif entry.is_dir() and (ancestors or not entry.name.startswith(".")):
            yield from _files_below(entry, (*ancestors, real))

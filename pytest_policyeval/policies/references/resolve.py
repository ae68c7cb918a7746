"""Finding what a reference names, without loading it."""

import hashlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError, error_context
from pytest_policyeval.schema.plan import CheckpointPlan

from .checkpoint import Checkpoint, parse_checkpoint, typed_options
from .run_folders import pick_from_run

BUILT_IN = ("noop", "random")
# What workers agree on begins with one of these, or with best: or latest:, and goes on with a path.
HASH = "sha256:"
# Set on a Ray worker, to two lines: the folder that holds its copy of the sender's paths, and the sender's home.
SHIPPED = "POLICYEVAL_SHIPPED"
_STAMP, _ABSENT = ".stamp.json", "none"
_IMPORT = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


@dataclass(frozen=True)
class Source:
    """With neither `path` nor `policy`, the reference is a built-in policy or a server."""

    checkpoint: Checkpoint
    plan: CheckpointPlan
    # What relative paths and module names are looked up from.
    base: Path
    path: Path | None = None
    policy: Any = None

    @property
    def is_built_in(self) -> bool:
        return self.policy is None and self.plan.reference in BUILT_IN

    @property
    def is_server(self) -> bool:
        return self.path is None and self.policy is None and not self.is_built_in

    @property
    def typed(self) -> str:
        return self.plan.reference + typed_options(self.checkpoint)


def locate(value: object, base: Path, task: str, agree: Callable[[str, str], str] = lambda key, mine: mine) -> Source:
    """Resolve and hash a reference. `agree(key, mine)` gives the choice of whichever worker chose first."""
    if isinstance(value, str):
        value = parse_checkpoint(value.replace("{task}", task), base)
    checkpoint = value if isinstance(value, Checkpoint) else Checkpoint(value)
    if SHIPPED in os.environ and checkpoint.normalize not in ("auto", "none"):
        checkpoint = replace(checkpoint, normalize=_on_disk(os.fspath(checkpoint.normalize), base))

    def source(reference: str, sha256: str | None = None, **found: Any) -> Source:
        load = checkpoint.load if isinstance(checkpoint.load, str) else None
        chunk = None if checkpoint.chunk is None else int(checkpoint.chunk)
        return Source(checkpoint, CheckpointPlan(reference, checkpoint.weights, sha256, chunk, load), base, **found)

    if not isinstance(checkpoint.reference, str | os.PathLike):
        policy = checkpoint.reference
        return source(getattr(policy, "__name__", type(policy).__name__), _weights_sha256(policy), policy=policy)
    reference = os.fspath(checkpoint.reference).replace("{task}", task)
    if reference in BUILT_IN or reference.startswith(("ws://", "wss://")):
        return source(reference)
    run, _, which = reference.rpartition(":")
    if not os.path.exists(path := _on_disk(reference, base)):
        if which in ("best", "latest") and run and os.path.isdir(folder := _on_disk(run, base)):
            # The sender has chosen already, and choosing may read every checkpoint of the run.
            chosen = agree(f"{which}:{folder}", "" if SHIPPED in os.environ else _pick(folder, which))
            reference, path = os.path.join(run, chosen), folder / chosen
        elif _IMPORT.fullmatch(reference) and (which not in ("best", "latest") or _importable(run, base)):
            policy = import_attribute(reference, base)
            if isinstance(policy, Checkpoint):
                return locate(policy, base, task, agree)
            return source(reference, _weights_sha256(policy), policy=policy)
        else:
            raise PolicyEvalError(
                f"the checkpoint {reference} does not exist (looked from {base}). A policy is a file, a folder, "
                "RUN:best, RUN:latest, module:attribute, ws://host:port, noop or random."
            )
    with error_context(f"the checkpoint {reference} could not be read"):
        hashes = {path: path_sha256(path), Path(f"{path}{_STAMP}"): _stamp_sha256(path)}
    for file, mine in hashes.items():
        if (first := agree(f"{HASH}{file}", mine)) != mine:
            raise PolicyEvalError(
                f"workers disagree on {file}: its SHA-256 is {mine[:12]} here, and {first[:12]} elsewhere. Give every "
                "machine the same file, and evaluate a copy that the trainer does not overwrite."
            )
    return source(reference, hashes[path], path=path)


def own_answer(key: str) -> str | None:
    """What `locate` would propose for this key on this machine. None where the checkpoint is not here."""
    which, _, name = key.partition(":")
    if not os.path.exists(checkpoint := Path(name.removesuffix(_STAMP))):
        return None
    with error_context(f"the checkpoint {name} could not be read"):
        if not key.startswith(HASH):
            return _pick(checkpoint, which) if which in ("best", "latest") else None
        return _stamp_sha256(checkpoint) if name.endswith(_STAMP) else path_sha256(checkpoint)


def _pick(run: Path, which: str) -> str:
    return pick_from_run(run, which).relative_to(run).as_posix()


def _stamp_sha256(checkpoint: Path) -> str:
    stamp = Path(f"{checkpoint}{_STAMP}")
    return path_sha256(stamp) if os.path.isfile(stamp) and os.access(stamp, os.R_OK) else _ABSENT


def _on_disk(name: str, base: Path) -> Path:
    if SHIPPED not in os.environ:
        return base / os.path.expanduser(name)
    copy, _, home = os.environ[SHIPPED].partition("\n")
    name = re.sub(r"^~(?=/|$)", lambda _: home, name)
    return Path(copy + name) if os.path.isabs(name) and not name.startswith(copy) else base / name


def import_attribute(reference: str, base: Path) -> Any:
    """`module:attribute`, looked for in `base` and then on Python's path."""
    module, _, attribute = reference.partition(":")
    top = module.partition(".")[0]
    sys.path.insert(0, str(base))
    try:
        with error_context(f"{reference} could not be imported"):
            imported, here = importlib.import_module(module), PathFinder.find_spec(top, [str(base)])
            found = getattr(sys.modules[top], "__file__", None)
            if here and here.origin and not (found and os.path.samefile(found, here.origin)):
                raise PolicyEvalError(
                    f"{top} is already imported from {found}, and Python would use that in place of {here.origin}. "
                    "Rename one of them."
                )
            return reduce(getattr, attribute.split("."), imported)
    finally:
        sys.path.remove(str(base))


def _importable(module: str, base: Path) -> bool:
    top = module.partition(".")[0]
    return top in sys.modules or PathFinder.find_spec(top, [*sys.path, str(base)]) is not None


def path_sha256(path: Path) -> str:
    """A file's SHA-256; for a folder, that of its files' names and hashes."""
    if path.is_dir():
        files = sorted(file.relative_to(path).as_posix() for file in _files_below(path))
        listing = "".join(f"{path_sha256(path / name)}  {name}\n" for name in files if not name.startswith("."))
        return hashlib.sha256(listing.encode(errors="surrogateescape")).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Through links to folders too, unless they lead back up."""
    real = folder.resolve()
    if any(each.is_relative_to(real) for each in above) or not os.access(real, os.R_OK | os.X_OK):
        return
    for entry in folder.iterdir():
        if entry.is_file():
            yield entry
        elif entry.is_dir() and (above or not entry.name.startswith(".")):
            yield from _files_below(entry, (*above, real))


def _weights_sha256(policy: object) -> str | None:
    """For a torch module. Workers that each made one with random weights then disagree, as they should."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(policy, torch.nn.Module):
        return None
    tensors = {name: value for name, value in policy.state_dict().items() if type(value) is torch.Tensor}
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        plain = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        digest.update(name.encode() + plain.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest() if tensors else None

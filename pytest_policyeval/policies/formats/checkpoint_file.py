"""What a loader is handed."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.files.archives import ZIP_MAGIC, open_archive
from pytest_policyeval.policies.references.resolve import Source, path_sha256
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.tasks.protocol import Simulation, Task


class DescribesItself(PolicyEvalError):
    """`state_dict()` was asked of a file that holds a whole policy."""


@dataclass(frozen=True)
class LoadSettings:
    # None: CUDA where there is one. A module that was handed over as an object then stays where it is.
    device: str | None = None
    trust: bool = False
    sampled: bool = False
    timeout: float | None = None
    # Loaders of other packages, tried before ours: each gives a policy, or None for a file that is not its own.
    plugins: tuple[Any, ...] = field(default=(), compare=False)


class CheckpointFile:
    """A checkpoint on disk, and what it is being loaded for."""

    def __init__(self, source: Source, task: Task, simulation: Simulation, settings: LoadSettings, device: str) -> None:
        assert source.path is not None
        #: The file or folder.
        self.path: Path = source.path
        #: The torch device that the policy should run on.
        self.device = device
        #: The task that it will be evaluated on.
        self.task = task
        #: Whether the user allows the file's pickled code to run.
        self.trusted = settings.trust
        self._source = source
        self._simulation = simulation
        self._files: dict[str, str] = {}
        self._notices: list[Notice] = []
        # The options that the loader has looked at. One that it ignored must not be reported as applied.
        self._heeded: set[str] = set()
        self._handed_out: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"CheckpointFile({str(self.path)!r})"

    @property
    def weights(self) -> str:
        """`raw` or `ema`. A loader that reads this takes on choosing the weights."""
        self._heeded.add("weights")
        return self._source.checkpoint.weights

    def state_dict(self, *, key: str | None = None) -> dict[str, Any]:
        """The model's tensors on the CPU, raw or EMA as asked, without `module.` and `_orig_mod.` prefixes.

        `key` names the entry that holds them, in a file that has several models.
        """
        from pytest_policyeval.policies.files.state_dicts import select_weights

        from .registry import self_describing

        if (loader := self_describing(self)) is not None:
            raise DescribesItself(f"it is a whole policy ({loader.FORMAT}) and needs no load function.")
        weights = select_weights(self._contents, self.weights, key)
        self._handed_out.update({f"{key}.{name}": value for name, value in weights.items()})
        return weights

    def depends_on(self, path: str | os.PathLike[str]) -> Path:
        """Say that another file shapes the policy's actions, so that it is hashed into the report. Returns it."""
        path = Path(path)
        self._files[Path(os.path.relpath(path, self.path.parent)).as_posix()] = path_sha256(path)
        return path

    @property
    def _normalize(self) -> str | Path:
        """`auto`, `none`, or the file of observation statistics."""
        self._heeded.add("normalize")
        value = self._source.checkpoint.normalize
        return str(value) if value in ("auto", "none") else self._source.base / os.path.expanduser(value)

    def _notice(self, kind: str, text: str) -> None:
        self._notices.append(Notice(kind, f"{self._source.plan.reference}: {text}"))

    def _require_trust(self, reason: str) -> None:
        if not self.trusted:
            raise PolicyEvalError(
                f"{reason}, and loading that can run code. If you trust whoever wrote the file, add --policy-trust "
                "(in Python, trust=True)."
            )

    @cached_property
    def _head(self) -> bytes:
        """The first bytes; none for a folder."""
        if self.path.is_dir():
            return b""
        with self.path.open("rb") as file:
            return file.read(512)

    @cached_property
    def _members(self) -> frozenset[str]:
        """The names in a zip archive; none for anything else."""
        if not self._head.startswith(ZIP_MAGIC):
            return frozenset()
        with open_archive(self.path) as archive:
            return frozenset(archive.namelist())

    def _has_member(self, name: str) -> bool:
        """Whether a torch archive holds `name`. These keep everything under one folder of any name."""
        return any(member.partition("/")[2] == name for member in self._members)

    @cached_property
    def _contents(self) -> Any:
        """What `torch.save` or safetensors stored."""
        from pytest_policyeval.policies.files.tensors import read_tensors

        return read_tensors(self)

"""The object that every loader is handed, whether it is ours, a plugin's or a user's."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pytest_policyeval.arrays.random_streams import Stream
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.files.probe import FileProbe
from pytest_policyeval.policies.files.trust import require_trust
from pytest_policyeval.policies.references.resolve import Source, path_sha256
from pytest_policyeval.schema.setup import GpuArithmetic, Notice
from pytest_policyeval.tasks.protocol import Simulation, Task


class WholePolicyError(PolicyEvalError):
    """`state_dict()` was called on a file that holds a whole policy."""


@dataclass(frozen=True)
class LoadSettings:
    """The settings of a run that affect how its policies are loaded.

    Args:
        device: The torch device. None means CUDA if there is one, except that a module which was
            passed as an object stays where it is.
        trust: Whether code in checkpoints may run.
        sampled: Whether policies sample their actions.
        timeout: The time limit of a batch, in seconds.
        plugins: The loaders of other packages, which are tried before ours. Each returns a policy,
            or None for a file that is not its own.
        key_stream: The stream of a policy's JAX keys, if it takes any.
    """

    device: str | None = None
    trust: bool = False
    sampled: bool = False
    timeout: float | None = None
    plugins: tuple[Any, ...] = field(default=(), compare=False)
    key_stream: Stream = Stream.POLICY_KEYS


class CheckpointFile:
    """A checkpoint on disk, as a `load` function receives it.

    Attributes:
        path: The file or folder.
        device: The torch device that the policy should run on.
        task: The task that the policy will be evaluated on.
        trusted: Whether the user allows the file's pickled code to run.
    """

    # Members with an underscore are hidden from users, but shared with `formats` and `loading`.

    def __init__(
        self,
        source: Source,
        task: Task,
        simulation: Simulation,
        settings: LoadSettings,
        device: str,
        whole_policy_format: "Callable[[CheckpointFile], str | None]",
    ) -> None:
        assert source.path is not None
        self.path: Path = source.path
        self.device = device
        self.task = task
        self.trusted = settings.trust
        self._source = source
        self._simulation = simulation
        self._probe = FileProbe(source.path)
        # This is a function because recognising a format can fail, as on a damaged or huge zip,
        # and that must not stop a load function which reads the file by itself.
        self._whole_policy_format = whole_policy_format
        # The SHA-256 of each file that was passed to depends_on(), by its relative path.
        self._dependencies: dict[str, str] = {}
        self._notices: list[Notice] = []
        # It is set by a loader that fixes these settings itself. Other policies follow torch's.
        self._gpu: GpuArithmetic | None = None
        self._device_notice: Notice | None = None
        # An option that the loader never read must not be reported as applied.
        self._options_read: set[str] = set()
        # What state_dict() has returned, by its `key` argument.
        self._returned_weights: dict[str | None, dict[str, Any]] = {}

    def __repr__(self) -> str:
        return f"CheckpointFile({str(self.path)!r})"

    @property
    def weights(self) -> str:
        """The weights to load: `raw` or `ema`. A loader that reads this must choose them itself."""
        self._options_read.add("weights")
        return self._source.checkpoint.weights

    def state_dict(self, *, key: str | None = None) -> dict[str, Any]:
        """Return the model's tensors on the CPU, raw or EMA as the user asked.

        The prefixes `module.` and `_orig_mod.` are removed from their names.

        Args:
            key: The entry that holds the model, in a file that has several.
        """
        # Imported late, so that importing this class does not import torch.
        from pytest_policyeval.policies.files.state_dicts import select_weights

        format_name = self._whole_policy_format(self)
        if format_name is not None:
            raise WholePolicyError(f"it is a whole policy ({format_name}) and needs no load function.")
        weights = select_weights(self._contents, self.weights, key)
        # A load function may rename or remove entries of the dict that it gets.
        self._returned_weights[key] = dict(weights)
        return weights

    def depends_on(self, path: str | os.PathLike[str]) -> Path:
        """Declare that another file affects the policy's actions, so that the report has its hash.

        Args:
            path: The other file or folder.

        Returns:
            The same path, as a `Path`.
        """
        path = Path(path)
        relative = Path(os.path.relpath(path, self.path.parent))
        self._dependencies[relative.as_posix()] = path_sha256(path)
        return path

    @property
    def _normalize(self) -> str | Path:
        """The `normalize` option: `auto`, `none`, or the file of observation statistics."""
        self._options_read.add("normalize")
        value = self._source.checkpoint.normalize
        if value in ("auto", "none"):
            return str(value)
        return self._source.base / os.path.expanduser(value)

    def _notice(self, kind: str, text: str) -> None:
        """Add a notice about this checkpoint to the report."""
        self._notices.append(Notice(kind, f"{self._source.plan.reference}: {text}"))

    def _require_trust(self, reason: str) -> None:
        require_trust(self.trusted, reason)

    @cached_property
    def _contents(self) -> Any:
        """What `torch.save` or safetensors stored in the file."""
        from pytest_policyeval.policies.files.tensors import read_tensors

        return read_tensors(self.path, self.trusted)

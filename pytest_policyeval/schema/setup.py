"""This module holds what is known only once the task is built and the checkpoints are loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# The kind of the notices about values of a condition that may have changed nothing.
IDLE_CONDITION = "idle condition"
# The device of a user's function that holds no torch module, on a machine with a GPU.
UNKNOWN_DEVICE = "an unknown device"


@dataclass(frozen=True)
class Notice:
    """A notice is something that a reader must know before believing the numbers."""

    kind: str
    text: str


@dataclass(frozen=True)
class Bank:
    """A bank is a list of stored starts. Episode `i` has start `i % size`."""

    size: int
    sha256: str


@dataclass(frozen=True)
class TaskSetup:
    """This describes a task as it was built."""

    source: str
    engine: str
    # The control period in seconds, if the task has one.
    dt: float | None
    max_steps: int | None
    model_sha256: str | None
    has_stages: bool = False
    has_margins: bool = False
    bank: Bank | None = None
    # Whether the environment is known to take actions outside the bounds that it declares.
    ignores_bounds: bool = False
    labels: Mapping[str, str] = field(default_factory=dict)
    on_gpu: bool = False
    # Whether the action bounds are only what an environment declares, and not a rule that the task states.
    bounds_from_env: bool = False
    reuses_envs: bool = False
    # Whether MuJoCo Warp's deterministic mode was on. It is None on any other engine.
    warp_deterministic: bool | None = None
    # For each pushed body that can move along only one horizontal line, its (x, y) direction.
    push_axes: Mapping[str, tuple[float, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class ServerSetup:
    """This describes the server that a policy runs on, with its replicas."""

    protocol: str
    addresses: tuple[str, ...]
    # The most requests that one worker may have in flight.
    concurrency: int
    # The hash of the metadata, without the keys that describe the process and not the checkpoint.
    metadata_sha256: str
    # What the first replica says about itself, as JSON.
    metadata: Mapping[str, Any] = field(compare=False)


@dataclass(frozen=True)
class GpuArithmetic:
    """These are the settings that change a network's results on a GPU."""

    # Whether float32 numbers may be multiplied with 10 bits of precision.
    tf32: bool
    # Whether the kernels are timed and the fastest is taken, which may differ from run to run.
    kernel_search: bool


@dataclass(frozen=True)
class PolicySetup:
    """This describes a policy as it was loaded."""

    format: str
    device: str = field(default="cpu", compare=False)
    # The other files that shape the policy's actions: name -> SHA-256.
    files: Mapping[str, str] = field(default_factory=dict)
    notices: tuple[Notice, ...] = ()
    server: ServerSetup | None = None
    # For a stored baseline: the checkpoint as its own report states it, with that report's `run_id`.
    stored: Mapping[str, Any] | None = None
    # It is None unless the policy runs on CUDA.
    gpu: GpuArithmetic | None = field(default=None, compare=False)
    # Why it runs on another device than the one that was chosen. As with the device, workers may differ.
    device_notice: Notice | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Setup:
    """This describes the task and the players of one evaluation."""

    task: TaskSetup
    # By role, and the adversary if there is one.
    policies: Mapping[str, PolicySetup]
    # The fingerprints of the "task" and the "rules". Workers may differ in a value that these read, such as a log.
    fingerprints: Mapping[str, Any] = field(default_factory=dict, compare=False)

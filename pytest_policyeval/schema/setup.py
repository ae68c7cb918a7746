"""What is known about an evaluation only once its task is built and its checkpoints are loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Notice:
    """Something that a reader must know before believing the numbers."""

    kind: str
    text: str


@dataclass(frozen=True)
class TaskSetup:
    source: str
    engine: str
    dt: float | None
    max_steps: int | None
    model_sha256: str | None
    has_stages: bool = False
    has_margins: bool = False
    labels: Mapping[str, str] = field(default_factory=dict)
    on_gpu: bool = False
    # Whether the action bounds are only what an environment declares, and not a rule that the task states.
    bounds_from_env: bool = False


@dataclass(frozen=True)
class PolicySetup:
    format: str
    device: str = field(default="cpu", compare=False)
    # The other files that shape the policy's actions: name -> SHA-256.
    files: Mapping[str, str] = field(default_factory=dict)
    notices: tuple[Notice, ...] = ()


@dataclass(frozen=True)
class Setup:
    task: TaskSetup
    # By role, and the adversary if there is one.
    policies: Mapping[str, PolicySetup]

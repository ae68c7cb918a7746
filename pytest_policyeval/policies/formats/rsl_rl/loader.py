"""The loader of checkpoints from rsl_rl's runners. It does not need rsl_rl itself."""

from typing import Any

from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

from .actor import Actor
from .config import read_config
from .heads import choose_head
from .tensors import actor_tensors, is_runner_file

FORMAT = "rsl_rl"
WHOLE_POLICY = False


def recognises(file: CheckpointFile) -> bool:
    """Tell whether the file has the entries that rsl_rl's runners save."""
    return file._probe.is_torch_save() and is_runner_file(file._contents)


def load(file: CheckpointFile) -> Any:
    """Rebuild the actor from its tensors and the config beside them."""
    tensors = actor_tensors(file._contents)
    config = read_config(file, tensors)
    return Actor(tensors, config, choose_head(tensors, config))

"""Checkpoints of rsl_rl's runners, rebuilt in plain torch from their tensors and the config beside them."""

from typing import Any

from pytest_policyeval.policies.checkpoint_file import CheckpointFile
from pytest_policyeval.policies.tensor_files import is_torch_save

from ._rsl_rl_actor import Actor
from ._rsl_rl_config import read_config
from ._rsl_rl_heads import choose_head
from ._rsl_rl_tensors import actor_tensors, is_runner_file

FORMAT = "rsl_rl"
WHOLE = False


def recognises(file: CheckpointFile) -> bool:
    return is_torch_save(file) and is_runner_file(file._contents)


def load(file: CheckpointFile) -> Any:
    tensors = actor_tensors(file._contents)
    config = read_config(file, tensors)
    return Actor(tensors, config, choose_head(tensors, config))

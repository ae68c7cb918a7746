"""Gives an exported actor the observation groups that it was trained on.

An export takes one array, where mjlab and Isaac Lab observe a dict of groups. The critic's may have the same size
as the actor's, so the size cannot choose.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from pytest_policyeval.arrays.trees import Mask, Tree, map_leaves
from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.policies.calling.protocol import RowPolicy
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

from .config import Section, clip_limit, config_paths, listed_groups, read_root

# The names of the acting model in a config. A distillation run has the first, and up to rsl_rl 3 a run has the last.
_MODELS = ("student", "actor", "policy")
# The groups of tasks that leave no doubt without a config, and the one that the policy reads.
_USUAL_GROUPS = {
    "actor": {"actor", "critic"},
    "policy": {"policy", "critic"},
    "state": {"state", "privileged_state"},
}


def observed_groups(file: CheckpointFile) -> tuple[str, ...]:
    """Return the names of the observation groups that the policy is given. Most kinds of task have none."""
    # The checkpoint's own `observe` has then chosen its inputs.
    if "observe" in file._source.transforms:
        return ()
    return getattr(file._simulation, "observation_groups", ())


def on_actor_groups(
    file: CheckpointFile, export: RowPolicy, *, input_name: str | None = None, other_inputs: Collection[str] = ()
) -> RowPolicy:
    """Return a policy that runs an export on the task's observation groups, as its trainer ran the actor.

    Args:
        file: The export's file. Its run's config is looked for beside it.
        export: A policy that takes the actor's groups joined into one array.
        input_name: The key of that array, if the export takes a dict.
        other_inputs: The groups that the export takes under their own names, such as images.
    """
    observed = observed_groups(file)
    if not observed:
        return export
    root = _run_config(file)
    groups = _actor_groups(root, observed)
    if not set(groups) <= set(observed):
        raise PolicyEvalError(
            f"{root.path} says that it reads the observation groups {choices(groups)}, but the task gives "
            f"{choices(observed)}. Check that it was trained on this task."
        )
    joined = [group for group in groups if group not in other_inputs]
    return _GroupedExport(export, joined, input_name, clip_limit(root))


def clipped_as_in_training(file: CheckpointFile, export: RowPolicy) -> RowPolicy:
    """Return an export that takes each group under its own name, with its run's `clip_actions`."""
    if not observed_groups(file):
        return export
    return _GroupedExport(export, (), None, clip_limit(_run_config(file)))


def _run_config(file: CheckpointFile) -> Section:
    """Return the config of the export's run. If there is none, it is empty, and has the path at which to write one."""
    paths = config_paths(file.path)
    # Isaac Lab's play writes its exports into this folder of the run.
    folder = file.path.resolve().parent
    if folder.name == "exported":
        paths.append(folder.parent / "params" / "agent.yaml")
    for path in paths:
        if path.is_file():
            return read_root(file.depends_on(path))
    return Section(paths[0], "", {})


def _actor_groups(root: Section, observed: tuple[str, ...]) -> tuple[str, ...]:
    sets = root.section("obs_groups")
    model = _acting_model(root) or _acting_model(sets)
    if model is not None:
        if listed := listed_groups(sets, model):
            return listed
        # This is rsl_rl's own rule.
        return (model,) if model in observed else ("policy",)
    for group, usual in _USUAL_GROUPS.items():
        if group in observed and usual.issuperset(observed):
            return (group,)
    raise PolicyEvalError(
        f"it takes one array, but the task observes the groups {choices(observed)}, and no config says which of them "
        f"it was trained on. Keep it in its run's folder, or list them in order in {root.path}:\n"
        "    obs_groups: {actor: [NAME]}"
    )


def _acting_model(section: Section) -> str | None:
    """Return the name under which a section has the model that acts, if it has one."""
    return next((name for name in _MODELS if section.get(name)), None)


class _GroupedExport(RowPolicy):
    """Joins observation groups for an export, and clips its actions as rsl_rl's wrapper did in training."""

    def __init__(self, export: RowPolicy, groups: Sequence[str], input_name: str | None, limit: float | None) -> None:
        self._export = export
        self._groups = groups
        self._input_name = input_name
        self._limit = limit
        self.samples = export.samples

    def reset(self, seeds: Sequence[int]) -> None:
        self._export.deterministic = self.deterministic
        self._export.reset(seeds)

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        return self._clipped(self._export.act_on(self._inputs(observation), live))

    def act_on_device(self, observation: Tree) -> Tree | None:
        actions = self._export.act_on_device(self._inputs(observation))
        if actions is None:
            return None
        return self._clipped(actions)

    def value(self, observation: Tree, live: Mask) -> Any:
        return self._export.value(self._inputs(observation), live)

    def _inputs(self, observation: Tree) -> Tree:
        if not self._groups:
            return observation
        parts = [observation[group] for group in self._groups]
        if len(parts) == 1:
            joined = parts[0]
        elif torch.is_tensor(parts[0]):
            joined = torch.cat(parts, dim=-1)
        else:
            joined = np.concatenate(parts, axis=-1)
        if self._input_name is None:
            return joined
        return {**observation, self._input_name: joined}

    def _clipped(self, actions: Tree) -> Tree:
        limit = self._limit
        if limit is None:
            return actions
        return map_leaves(lambda leaf: leaf.clip(-limit, limit), actions)

"""A LeRobot policy between its two processors, run in the order of LeRobot's own evaluation."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import Any

import safetensors
import torch

from pytest_policyeval.arrays.trees import Mask, Tree, map_leaves
from pytest_policyeval.base.errors import PolicyEvalError, choices, import_extra
from pytest_policyeval.policies.calling.protocol import RowPolicy
from pytest_policyeval.policies.calling.torch_modules import copy_for_policy, to_numpy
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

from .checks import check_statistics, check_weights
from .folder import Saved
from .inputs import TEXT, Inputs
from .language import responds_to_instruction, takes_instruction
from .trust import foreign_code

_DEVICE, _RENAME = "device_processor", "rename_observations_processor"
_STATE = "observation.state"


class LeRobotPolicy(RowPolicy):
    # LeRobot's own evaluation hands actions to the environment as the postprocessor gives them.
    trainer_clips = False

    def __init__(self, saved: Saved, file: CheckpointFile) -> None:
        factory = import_extra("lerobot.policies.factory", "lerobot")
        if (reason := foreign_code(saved)) is not None:
            file._require_trust(reason)
        config = _config(saved, file)
        # A policy with spare camera slots fills them itself.
        features = {name: feature for name, feature in config.input_features.items() if "empty_camera" not in name}
        self._inputs = _inputs(saved, features)
        self._takes_instruction = takes_instruction(saved)
        try:
            self._before, self._after = factory.make_pre_post_processors(
                config,
                pretrained_path=str(saved.folder),
                # Inputs does the renaming, so that it checks the very features that the policy gets.
                preprocessor_overrides=_overrides(
                    saved.before, {_DEVICE: {"device": file.device}, _RENAME: {"rename_map": {}}}
                ),
                postprocessor_overrides=_overrides(saved.after, {_DEVICE: {"device": "cpu"}}),
            )
            self._policy = factory.get_policy_class(config.type).from_pretrained(str(saved.folder), config=config)
            check_weights(self._policy, saved.weights)
        except safetensors.SafetensorError as error:
            raise PolicyEvalError(
                f"one of its safetensors files was cut off or damaged ({error}). Save or copy it again."
            ) from None
        modes = getattr(config, "normalization_mapping", None) or {}
        check_statistics(self._before, features, modes)
        check_statistics(self._after, config.output_features, modes)
        self._policy.to(file.device).eval()
        self._autocast = torch.device(file.device).type if config.use_amp else None
        # ACT looks up the state's device even where the state is not one of its inputs.
        stateless = config.type == "act" and _STATE not in features
        self._stand_ins = {_STATE: torch.empty(0, device=file.device)} if stateless else {}
        # Keeps a chunk of relative actions tied to the state that it was planned from. Older releases lack it.
        if bind := getattr(import_module("lerobot.processor"), "bind_relative_anchor", None):
            bind(self._policy, self._before)

    def reset(self, seeds: Sequence[int]) -> None:
        self._first_step = True
        for part in (self._policy, self._before, self._after):
            part.reset()

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        batch = self._batch(observation)
        instructions = batch.get(TEXT, [""] * len(live))
        blank = any(is_live and not text.strip() for text, is_live in zip(instructions, live, strict=True))
        # Trying instructions resets the policy, which is harmless only before its first action.
        if blank and (self._first_step or self._takes_instruction is not None):
            self._refuse_if_it_takes_an_instruction(observation, len(live))
        self._first_step = False
        return self._act(batch)

    def _refuse_if_it_takes_an_instruction(self, observation: Tree, width: int) -> None:
        def first_action(instruction: str) -> Tree:
            self.reset(())
            return self._act(self._batch(observation) | {TEXT: [instruction] * width})

        if self._takes_instruction is None:
            self._takes_instruction = responds_to_instruction(first_action)
            self.reset(())
        if self._takes_instruction:
            raise PolicyEvalError(
                "the policy follows an instruction, but the task gives none, or an empty one. "
                f"Observe a dict with the instruction, as text, under {TEXT!r}."
            )

    def _batch(self, observation: Tree) -> dict[str, Any]:
        return self._inputs.batch(map_leaves(copy_for_policy, observation))

    def _act(self, batch: dict[str, Any]) -> Tree:
        with torch.no_grad(), torch.autocast(self._autocast) if self._autocast else nullcontext():
            answer = self._policy.select_action(self._stand_ins | self._before(batch))
            if isinstance(answer, Mapping):
                answer = answer["action"]
            return to_numpy(self._after(answer))


def _config(saved: Saved, file: CheckpointFile) -> Any:
    base = import_module("lerobot.configs.policies").PreTrainedConfig
    if (kind := saved.config.get("type")) not in base.get_known_choices():
        unknown = f"its policy type {kind!r} is none of this LeRobot's ({choices(sorted(base.get_known_choices()))})"
        file._require_trust(f"{unknown}. It needs a newer LeRobot or a plugin")
        import_module("lerobot.utils.import_utils").register_third_party_plugins()
        if kind not in base.get_known_choices():
            raise PolicyEvalError(f"{unknown}. Install the LeRobot release or the plugin that it was trained with.")
    config = base.from_pretrained(str(saved.folder), cli_overrides=[f"--device={file.device}"])
    if not config.input_features or not config.output_features:
        raise PolicyEvalError("its config.json lists no input or no output features. Evaluate a trained checkpoint.")
    config.device, config.pretrained_path = file.device, saved.folder
    if hasattr(config, "trust_remote_code"):
        config.trust_remote_code = file.trusted
    if hasattr(config, "pretrained_backbone_weights"):
        # These would be downloaded only for the checkpoint's to overwrite them.
        config.pretrained_backbone_weights = None
    return config


def _inputs(saved: Saved, features: Mapping[str, Any]) -> Inputs:
    steps = {step.get("registry_name", ""): step.get("config", {}) for step in saved.before}
    return Inputs(
        shapes={name: tuple(feature.shape) for name, feature in features.items()},
        images=frozenset(name for name, feature in features.items() if feature.type == "VISUAL"),
        renames=steps.get(_RENAME, {}).get("rename_map") or {},
    )


def _overrides(steps: list[dict[str, Any]], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """LeRobot refuses an override for a step that the processor does not have."""
    return {name: wanted[name] for step in steps if (name := step.get("registry_name", "")) in wanted}

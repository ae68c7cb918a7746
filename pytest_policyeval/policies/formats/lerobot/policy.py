"""Running a LeRobot policy between its two processors, as LeRobot's own evaluation does."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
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
from .folder import SavedPolicy
from .inputs import TEXT, Inputs
from .language import responds_to_instruction, takes_instruction
from .trust import reason_to_need_trust

_DEVICE = "device_processor"
_RENAME = "rename_observations_processor"
_STATE = "observation.state"


class LeRobotPolicy(RowPolicy):
    """A LeRobot policy with its preprocessor and postprocessor.

    Args:
        saved: The contents of the checkpoint's folder.
        file: The checkpoint, which gives the device and the user's trust.
    """

    # LeRobot's own evaluation hands actions to the environment as the postprocessor gives them.
    trainer_clips = False

    def __init__(self, saved: SavedPolicy, file: CheckpointFile) -> None:
        factory = import_extra("lerobot.policies.factory", "lerobot")
        reason = reason_to_need_trust(saved)
        if reason is not None:
            file._require_trust(reason)
        config = _load_config(saved, file)
        # A policy with spare camera slots fills them itself.
        features = {name: feature for name, feature in config.input_features.items() if "empty_camera" not in name}
        self._inputs = _inputs(saved, features)
        self._takes_instruction = takes_instruction(saved)
        try:
            self._load_processors(factory, config, saved, file.device)
            policy_class = factory.get_policy_class(config.type)
            self._policy = policy_class.from_pretrained(str(saved.folder), config=config)
            check_weights(self._policy, saved.weights)
        except safetensors.SafetensorError as error:
            raise PolicyEvalError(
                f"one of its safetensors files was cut off or damaged ({error}). Save or copy it again."
            ) from None
        modes = getattr(config, "normalization_mapping", None) or {}
        check_statistics(self._preprocessor, features, modes)
        check_statistics(self._postprocessor, config.output_features, modes)
        self._policy.to(file.device).eval()
        self._autocast_device = None
        if config.use_amp:
            self._autocast_device = torch.device(file.device).type
        self._dummy_inputs = {}
        if config.type == "act" and _STATE not in features:
            # ACT looks up the state's device even if the state is not one of its inputs.
            self._dummy_inputs[_STATE] = torch.empty(0, device=file.device)
        # This ties a chunk of relative actions to the state that it was planned from. Older releases lack it.
        bind_anchor = getattr(import_module("lerobot.processor"), "bind_relative_anchor", None)
        if bind_anchor is not None:
            bind_anchor(self._policy, self._preprocessor)

    def _load_processors(self, factory: Any, config: Any, saved: SavedPolicy, device: str) -> None:
        # Inputs does the renaming, so that it checks the very features that the policy gets.
        before = {_DEVICE: {"device": device}, _RENAME: {"rename_map": {}}}
        after = {_DEVICE: {"device": "cpu"}}
        self._preprocessor, self._postprocessor = factory.make_pre_post_processors(
            config,
            pretrained_path=str(saved.folder),
            preprocessor_overrides=_overrides(saved.preprocessor_steps, before),
            postprocessor_overrides=_overrides(saved.postprocessor_steps, after),
        )

    def reset(self, seeds: Sequence[int]) -> None:
        self._first_step = True
        for part in (self._policy, self._preprocessor, self._postprocessor):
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

    def _autocast(self) -> AbstractContextManager[Any]:
        if self._autocast_device is None:
            return nullcontext()
        return torch.autocast(self._autocast_device)

    def _act(self, batch: dict[str, Any]) -> Tree:
        with torch.no_grad(), self._autocast():
            action = self._policy.select_action(self._dummy_inputs | self._preprocessor(batch))
            if isinstance(action, Mapping):
                action = action["action"]
            return to_numpy(self._postprocessor(action))


def _load_config(saved: SavedPolicy, file: CheckpointFile) -> Any:
    base = import_module("lerobot.configs.policies").PreTrainedConfig
    kind = saved.config.get("type")
    if kind not in base.get_known_choices():
        unknown = f"its policy type {kind!r} is none of this LeRobot's ({choices(sorted(base.get_known_choices()))})"
        file._require_trust(f"{unknown}. It needs a newer LeRobot or a plugin")
        import_module("lerobot.utils.import_utils").register_third_party_plugins()
        if kind not in base.get_known_choices():
            raise PolicyEvalError(f"{unknown}. Install the LeRobot release or the plugin that it was trained with.")
    config = base.from_pretrained(str(saved.folder), cli_overrides=[f"--device={file.device}"])
    if not config.input_features or not config.output_features:
        raise PolicyEvalError("its config.json lists no input or no output features. Evaluate a trained checkpoint.")
    config.device = file.device
    config.pretrained_path = saved.folder
    if hasattr(config, "trust_remote_code"):
        config.trust_remote_code = file.trusted
    if hasattr(config, "pretrained_backbone_weights"):
        # These would be downloaded only for the checkpoint's to overwrite them.
        config.pretrained_backbone_weights = None
    return config


def _inputs(saved: SavedPolicy, features: Mapping[str, Any]) -> Inputs:
    steps = {step.get("registry_name", ""): step.get("config", {}) for step in saved.preprocessor_steps}
    return Inputs(
        shapes={name: tuple(feature.shape) for name, feature in features.items()},
        images=frozenset(name for name, feature in features.items() if feature.type == "VISUAL"),
        renames=steps.get(_RENAME, {}).get("rename_map") or {},
    )


def _overrides(steps: list[dict[str, Any]], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the overrides of steps that a processor has, since LeRobot refuses any other."""
    names = [step.get("registry_name", "") for step in steps]
    return {name: wanted[name] for name in names if name in wanted}

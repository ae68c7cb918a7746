"""The loader of ONNX models, which run on ONNX Runtime."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Array, Mask, Tree
from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.policies.calling.protocol import RowPolicy

from .checkpoint_file import CheckpointFile
from .onnx_session import open_session
from .rsl_rl.exports import clipped_as_in_training, observed_groups, on_actor_groups

FORMAT = "ONNX"
WHOLE_POLICY = True

_NUMPY_TYPES = {"float": "float32", "double": "float64"}
_ACTION_NAMES = ("actions", "action", "deterministic_continuous_actions", "continuous_actions")
# The protobuf starts with the IR version, then the producer, domain, model version, comment or graph.
_HEADER = re.compile(rb"\x08[\x03-\x40][\x12\x1a\x22\x28\x32\x3a\x42]")
# A tensor that is stored in another file has the key "location", then the length of that file's name.
_EXTERNAL_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f])")


def recognises(file: CheckpointFile) -> bool:
    """Tell whether the file starts as an ONNX model does."""
    return _HEADER.match(file._probe.head) is not None


def load(file: CheckpointFile) -> Any:
    """Open the model on the requested GPU if ONNX Runtime can, and otherwise on the CPU with a notice."""
    session = open_session(file)
    for path in _external_weights(file.path):
        file.depends_on(path)
    policy = _OnnxPolicy(session)
    # An input that is named after one of the task's observation groups gets that group.
    unmatched = [name for name in policy.input_names if name not in observed_groups(file)]
    if not unmatched:
        return clipped_as_in_training(file, policy)
    if len(unmatched) > 1:
        return policy
    return on_actor_groups(file, policy, input_name=unmatched[0], other_inputs=policy.input_names)


def _external_weights(model: Path) -> list[Path]:
    """Return the other files in which a model keeps tensors."""
    content = model.read_bytes()
    names = set()
    for match in _EXTERNAL_LOCATION.finditer(content):
        length = ord(match[1])
        names.add(content[match.end() : match.end() + length])
    paths = [model.parent / os.fsdecode(name) for name in sorted(names)]
    return [path for path in paths if path.is_file()]


class _OnnxPolicy(RowPolicy):
    """Runs an ONNX model. One with a fixed batch size is run on blocks of that many rows.

    An input `X_in` that has an output `X_out` is hidden state.
    """

    def __init__(self, session: Any) -> None:
        self._session = session
        output_names = [output.name for output in session.get_outputs()]
        self._observation_inputs = []
        # The inputs of hidden state, by the name of the output that feeds each.
        self._state_inputs = {}
        for node in session.get_inputs():
            output_name = node.name.removesuffix("_in") + "_out"
            if node.name.endswith("_in") and output_name in output_names:
                self._state_inputs[output_name] = node
            else:
                self._observation_inputs.append(node)
        #: The names of the inputs that are not hidden state.
        self.input_names = [node.name for node in self._observation_inputs]
        other_outputs = [name for name in output_names if name not in self._state_inputs]
        self._outputs = [_action_output(other_outputs), *self._state_inputs]
        self._block_size = self._fixed_batch_size()

    def reset(self, seeds: Sequence[int]) -> None:
        # The hidden state of each block, by the block's first row.
        self._hidden: dict[int, dict[str, Array]] = {}

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        feed = self._feed(observation)
        size = self._block_size or len(live)
        actions = None
        for start in range(0, len(live), size):
            if not live[start : start + size].any():
                continue
            # The last block is filled up with copies of the last row.
            rows = np.minimum(np.arange(start, start + size), len(live) - 1)
            block = self._run_block(start, size, {name: values[rows] for name, values in feed.items()})
            if block.shape[:1] != (size,):
                raise PolicyEvalError(f"its output {self._outputs[0]!r} has shape {block.shape} for {size} rows.")
            if actions is None:
                actions = np.zeros((len(live), *block.shape[1:]), block.dtype)
            actions[start : start + size] = block[: len(live) - start]
        return actions

    def _fixed_batch_size(self) -> int | None:
        """Return the number of rows that the model needs, or None if it takes any number."""
        shape = self._observation_inputs[0].shape
        if not shape:
            return 1
        if isinstance(shape[0], int) and shape[0]:
            return shape[0]
        # Hidden state with no dynamic axis has room for one row only.
        for node in self._state_inputs.values():
            if all(isinstance(length, int) for length in node.shape):
                return 1
        return None

    def _run_block(self, start: int, size: int, feed: dict[str, Array]) -> Array:
        nodes = self._state_inputs.values()
        if start not in self._hidden:
            self._hidden[start] = {node.name: _zero_state(node, size) for node in nodes}
        action, *state = self._session.run(self._outputs, feed | self._hidden[start])
        self._hidden[start] = {node.name: value for node, value in zip(nodes, state, strict=True)}
        return np.asarray(action)

    def _feed(self, observation: Tree) -> dict[str, Array]:
        """Match the observation to the model's inputs, and convert it to their dtypes."""
        names = self.input_names
        if not isinstance(observation, Mapping):
            observation = {names[0]: observation}
        elif len(observation) == len(names) == 1:
            observation = dict(zip(names, observation.values(), strict=True))
        if not set(names) <= set(observation):
            raise PolicyEvalError(
                f"it takes the inputs {choices(names)}, but the task gives {choices(observation)}. Observe a dict with "
                "those keys. Hidden state is recognised as an input X_in with an output X_out."
            )
        for node in self._observation_inputs:
            _check_shape(node, observation[node.name].shape[1:])
        return {node.name: observation[node.name].astype(_dtype(node)) for node in self._observation_inputs}


def _action_output(names: list[str]) -> str:
    for name in _ACTION_NAMES:
        if name in names:
            return name
    return names[0]


def _check_shape(node: Any, shape: tuple[int, ...]) -> None:
    """Check the shape of one episode's input. An axis whose length is not a number takes any length."""
    expected = tuple(node.shape[1:])
    fits = len(shape) == len(expected) and all(
        not isinstance(wanted, int) or wanted == length for wanted, length in zip(expected, shape, strict=True)
    )
    if not fits:
        raise PolicyEvalError(
            f"its input {node.name!r} has shape {expected} for each episode, but the task's is {shape}."
        )


def _zero_state(node: Any, batch_size: int) -> Array:
    shape = [length if isinstance(length, int) else batch_size for length in node.shape]
    return np.zeros(shape, _dtype(node))


def _dtype(node: Any) -> Any:
    name = node.type.removeprefix("tensor(").removesuffix(")")
    if name == "string":
        return object
    return np.dtype(_NUMPY_TYPES.get(name, name))

"""ONNX models, run by ONNX Runtime."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pytest_policyeval.arrays.devices import cuda_index
from pytest_policyeval.arrays.trees import Array, Mask, Tree
from pytest_policyeval.base.errors import PolicyEvalError, choices, import_extra
from pytest_policyeval.base.formatting import utf8_path
from pytest_policyeval.policies.calling.protocol import RowPolicy

from .checkpoint_file import CheckpointFile

FORMAT = "ONNX"
WHOLE_POLICY = True

_TYPES = {"float": "float32", "double": "float64"}
_ACTION_NAMES = ("actions", "action", "deterministic_continuous_actions", "continuous_actions")
# In the protobuf of a tensor that is stored in another file: the key "location", then the length of the file's name.
_EXTERNAL = re.compile(rb"\n\x08location\x12([\x01-\x7f])")


def recognises(file: CheckpointFile) -> bool:
    """The protobuf starts with the IR version, and then the producer, domain, model version, comment or graph."""
    return re.match(rb"\x08[\x03-\x40][\x12\x1a\x22\x28\x32\x3a\x42]", file._probe.head) is not None


def load(file: CheckpointFile) -> Any:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    # More threads would compete with the physics, and could change the order of sums.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    on_cuda = file.device.startswith("cuda") and "CUDAExecutionProvider" in runtime.get_available_providers()
    cuda = [("CUDAExecutionProvider", {"device_id": cuda_index(file.device)})] if on_cuda else []
    file.device = file.device if on_cuda else "cpu"
    session = runtime.InferenceSession(utf8_path(file.path), options, providers=[*cuda, "CPUExecutionProvider"])
    content = file.path.read_bytes()
    for name in sorted({content[m.end() : m.end() + m[1][0]] for m in _EXTERNAL.finditer(content)}):
        if (weights := file.path.parent / os.fsdecode(name)).is_file():
            file.depends_on(weights)
    return _OnnxPolicy(session)


class _OnnxPolicy(RowPolicy):
    """An input `X_in` with an output `X_out` is hidden state. A model of fixed width runs the batch in blocks."""

    def __init__(self, session: Any) -> None:
        self._session = session
        inputs, outputs = session.get_inputs(), [output.name for output in session.get_outputs()]
        self._state = {
            each.name[:-2] + "out": each
            for each in inputs
            if each.name.endswith("_in") and each.name[:-2] + "out" in outputs
        }
        self._inputs = [each for each in inputs if each not in self._state.values()]
        others = [name for name in outputs if name not in self._state]
        self._outputs = [next((name for name in _ACTION_NAMES if name in others), others[0]), *self._state]
        width = self._inputs[0].shape[0] if self._inputs[0].shape else 1
        self._width = width if isinstance(width, int) else None
        if self._state and not all(any(not isinstance(n, int) for n in each.shape) for each in self._state.values()):
            self._width = self._width or 1

    def reset(self, seeds: Sequence[int]) -> None:
        self._memory: dict[int, dict[str, Array]] = {}

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        feed, width = self._feed(observation), self._width or len(live)
        actions = None
        for start in range(0, len(live), width):
            if live[start : start + width].any():
                # The last block is filled up with copies of the last row.
                rows = np.minimum(np.arange(start, start + width), len(live) - 1)
                block = self._run(start, width, {name: values[rows] for name, values in feed.items()})
                if block.shape[:1] != (width,):
                    raise PolicyEvalError(f"its output {self._outputs[0]!r} has shape {block.shape} for {width} rows.")
                if actions is None:
                    actions = np.zeros((len(live), *block.shape[1:]), block.dtype)
                actions[start : start + width] = block[: len(live) - start]
        return actions

    def _run(self, block: int, width: int, feed: dict[str, Array]) -> Array:
        if block not in self._memory:
            self._memory[block] = {
                each.name: np.zeros([n if isinstance(n, int) else width for n in each.shape], _dtype(each))
                for each in self._state.values()
            }
        action, *state = self._session.run(self._outputs, feed | self._memory[block])
        self._memory[block] = {each.name: value for each, value in zip(self._state.values(), state, strict=True)}
        return np.asarray(action)

    def _feed(self, observation: Tree) -> dict[str, Array]:
        names = [each.name for each in self._inputs]
        if not isinstance(observation, Mapping):
            observation = {names[0]: observation}
        elif len(observation) == len(names) == 1:
            observation = dict(zip(names, observation.values(), strict=True))
        if not set(names) <= set(observation):
            raise PolicyEvalError(
                f"it takes the inputs {choices(names)}, but the task gives {choices(observation)}. Observe a dict with "
                "those keys. Hidden state is recognised as an input X_in with an output X_out."
            )
        for each in self._inputs:
            shape, expected = observation[each.name].shape[1:], tuple(each.shape[1:])
            if len(shape) != len(expected) or any(
                isinstance(n, int) and n != m for n, m in zip(expected, shape, strict=True)
            ):
                raise PolicyEvalError(
                    f"its input {each.name!r} has shape {expected} for each episode, but the task's is {shape}."
                )
        return {each.name: observation[each.name].astype(_dtype(each)) for each in self._inputs}


def _dtype(value: Any) -> Any:
    name = value.type.removeprefix("tensor(").removesuffix(")")
    return object if name == "string" else np.dtype(_TYPES.get(name, name))

"""Chooses the adapter that fits an environment."""

from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks.vector.adapter import VectorAdapter

from .gymnasium_api import GymnasiumAdapter
from .isaac_lab import IsaacLabAdapter
from .mjlab import MjlabAdapter
from .playground.adapter import PlaygroundAdapter
from .step_tensor import StepTensorAdapter

#: The first that recognises an environment runs it. A new contract is a file beside these, and a line here.
ADAPTERS: tuple[type[VectorAdapter], ...] = (
    PlaygroundAdapter,
    StepTensorAdapter,
    MjlabAdapter,
    IsaacLabAdapter,
    GymnasiumAdapter,
)


def adapter_for(env: Any) -> type[VectorAdapter]:
    """Return the entry of `ADAPTERS` that runs the environment."""
    for adapter in ADAPTERS:
        if adapter.recognises(env):
            return adapter
    raise PolicyEvalError(
        f"TensorTask's function returned a {type(env).__name__}, which has neither step_tensor() "
        "nor num_envs and step(). For a single environment, use GymTask."
    )

"""Torch at the policy's edge: devices and conversions."""

from typing import Any

import numpy as np
import torch

from pytest_policyeval.arrays.trees import Array, Tree, map_leaves

_OTHER_FLOATS = (torch.bfloat16, torch.float16, torch.float64)


def device_of(module: torch.nn.Module) -> str:
    tensor = next(module.parameters(), next(module.buffers(), None))
    return "cpu" if tensor is None else str(tensor.device)


def copy_for_policy(leaf: Array) -> Any:
    """Return a copy that a policy may change. Text becomes a list of strings."""
    if leaf.dtype == object:
        return leaf.tolist()
    return leaf.copy()


def input_dtypes(module: torch.nn.Module) -> list[torch.dtype]:
    """Return the types to try for a module's floats: float32, and then those of its weights.

    Float32 comes first because a module that accepts it may scale its input before casting it.
    """
    tensors: list[Any] = [*module.parameters(), *module.buffers()]
    for part in module.modules():
        tensors += vars(part).values()
    if isinstance(module, torch.jit.ScriptModule) and module._c._has_method("forward"):
        # Freezing and tracing turn weights into constants of the graph.
        # The nodes are valid only while a variable holds their graph.
        graph: Any = module.inlined_graph
        constants = graph.findAllNodes("prim::Constant")
        tensors += [node.t("value") for node in constants if node.hasAttribute("value") and node.kindOf("value") == "t"]
    if isinstance(module, torch.fx.GraphModule):
        tensors += [node.meta.get("val") for node in module.graph.nodes if node.op == "placeholder"]
    found = [tensor.dtype for tensor in tensors if isinstance(tensor, torch.Tensor) and tensor.dtype in _OTHER_FLOATS]
    return [torch.float32, *dict.fromkeys(found)]


def to_torch(observation: Tree, device: str, dtype: torch.dtype = torch.float32) -> Tree:
    """Return new tensors, with floats as `dtype`. Text becomes a list of strings."""
    if device == "cpu" and dtype is torch.float32 and type(observation) is np.ndarray and observation.dtype.kind == "f":
        return torch.from_numpy(observation.astype(np.float32, order="C"))

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, dtype if leaf.is_floating_point() else leaf.dtype, copy=True)
        if leaf.dtype == object:
            return leaf.tolist()
        if leaf.dtype.kind != "f":
            return torch.from_numpy(np.array(leaf, order="C")).to(device)
        # numpy has no bfloat16, so half precision is reached through float32.
        precision = np.float64 if dtype is torch.float64 else np.float32
        return torch.from_numpy(np.array(leaf, precision, order="C")).to(device, dtype)

    return map_leaves(convert, observation)


def to_numpy(action: Any) -> Tree:
    """Arrays in place of tensors and lists. Anything else is left for the action space to refuse."""
    if isinstance(action, torch.Tensor):
        # With nothing to detach or move, forcing would still make a new tensor at each step.
        if action.is_cpu and action.dtype == torch.float32 and not (action.requires_grad or action.is_neg()):
            return action.numpy()
        return (action.float() if action.dtype == torch.bfloat16 else action).numpy(force=True)
    if isinstance(action, dict):
        return {key: to_numpy(value) for key, value in action.items()}
    return action if action is None or isinstance(action, tuple) else np.asarray(action)

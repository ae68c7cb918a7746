"""Converting observations and actions between numpy and a torch module's device and dtype."""

from typing import Any

import numpy as np
import torch

from pytest_policyeval.arrays.jax_arrays import is_jax_array, jax_to_numpy
from pytest_policyeval.arrays.trees import Array, Tree, map_leaves

_OTHER_FLOATS = (torch.bfloat16, torch.float16, torch.float64)


def device_of(module: torch.nn.Module) -> str:
    """Return the device of a module's first parameter or buffer, or `cpu` if it has neither."""
    tensor = next(module.parameters(), next(module.buffers(), None))
    if tensor is None:
        return "cpu"
    return str(tensor.device)


def copy_for_policy(leaf: Array) -> Any:
    """Return a copy that a policy may change. Text becomes a list of strings."""
    if leaf.dtype == object:
        return leaf.tolist()
    return leaf.copy()


def input_dtypes(module: torch.nn.Module) -> list[torch.dtype]:
    """Return the dtypes to try for a module's floats: float32, and then those of its weights.

    Float32 comes first because a module that accepts it may scale its input before casting it.
    """
    tensors: list[Any] = [*module.parameters(), *module.buffers()]
    for part in module.modules():
        tensors += vars(part).values()
    if isinstance(module, torch.jit.ScriptModule) and module._c._has_method("forward"):
        tensors += _graph_constants(module)
    if isinstance(module, torch.fx.GraphModule):
        tensors += [node.meta.get("val") for node in module.graph.nodes if node.op == "placeholder"]
    dtypes = [torch.float32]
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and tensor.dtype in _OTHER_FLOATS and tensor.dtype not in dtypes:
            dtypes.append(tensor.dtype)
    return dtypes


def _graph_constants(module: Any) -> list[torch.Tensor]:
    """Return the tensors in a TorchScript graph. Freezing and tracing turn weights into these."""
    # The nodes are valid only while a variable holds their graph.
    graph = module.inlined_graph
    tensors = []
    for node in graph.findAllNodes("prim::Constant"):
        if node.hasAttribute("value") and node.kindOf("value") == "t":
            tensors.append(node.t("value"))
    return tensors


def to_torch(observation: Tree, device: str, dtype: torch.dtype = torch.float32) -> Tree:
    """Return new tensors, with floats as `dtype`. Text becomes a list of strings."""
    # This shortcut is for the usual case, since the function runs at every step.
    if device == "cpu" and dtype is torch.float32 and type(observation) is np.ndarray and observation.dtype.kind == "f":
        return torch.from_numpy(observation.astype(np.float32, order="C"))

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            if leaf.is_floating_point():
                return leaf.to(device, dtype, copy=True)
            return leaf.to(device, copy=True)
        if leaf.dtype == object:
            return leaf.tolist()
        if leaf.dtype.kind != "f":
            return torch.from_numpy(np.array(leaf, order="C")).to(device)
        # numpy has no bfloat16, so half precision is reached through float32.
        precision = np.float64 if dtype is torch.float64 else np.float32
        return torch.from_numpy(np.array(leaf, precision, order="C")).to(device, dtype)

    return map_leaves(convert, observation)


def to_numpy(action: Any) -> Tree:
    """Replace tensors and lists with arrays. Tuples and None are left for the action space to refuse."""
    if isinstance(action, torch.Tensor):
        # force=True would make a new tensor at each step, even with nothing to detach or move.
        if action.is_cpu and action.dtype == torch.float32 and not (action.requires_grad or action.is_neg()):
            return action.numpy()
        if action.dtype == torch.bfloat16:
            action = action.float()
        return action.numpy(force=True)
    if isinstance(action, dict):
        return {key: to_numpy(value) for key, value in action.items()}
    if action is None or isinstance(action, tuple):
        return action
    if is_jax_array(action):
        return jax_to_numpy(action)
    return np.asarray(action)

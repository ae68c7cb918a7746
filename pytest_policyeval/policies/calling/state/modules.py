"""Running torch modules in evaluation mode, and leaving them as they were found."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch

from pytest_policyeval.base.errors import PolicyEvalError

from .reach import Reach, script_attributes

_MODE_DEPENDENT = (torch.nn.modules.batchnorm._BatchNorm, torch.nn.modules.dropout._DropoutNd)


class _SavedBuffer(NamedTuple):
    module: Any
    name: str
    # The buffer object itself, and a copy of its values. Both are None for an unset buffer.
    buffer: Any
    values: Any


class _SavedAttribute(NamedTuple):
    module: Any
    name: str
    value: Any


class SavedBuffers:
    """A copy of the modules' buffers, and of TorchScript's attributes, which serve as buffers there."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._buffers: list[_SavedBuffer] = []
        self._attributes: list[_SavedAttribute] = []
        for part in _submodules(modules):
            buffers = dict(part._buffers.items())
            for name, buffer in buffers.items():
                if buffer is None:
                    self._buffers.append(_SavedBuffer(part, name, None, None))
                elif not (torch.nn.parameter.is_lazy(buffer) or buffer.is_meta):
                    self._buffers.append(_SavedBuffer(part, name, buffer, buffer.detach().clone()))
            if isinstance(part, torch.jit.ScriptModule):
                for name, value in script_attributes(part).items():
                    if name not in buffers and name != "training" and _is_data(value):
                        self._attributes.append(_SavedAttribute(part, name, _deep_copy(value)))

    def restore(self) -> None:
        """Put back what has changed. Whatever has not is left untouched, so autograd sees no write."""
        for part, name, buffer, saved in self._buffers:
            if buffer is not None and not _equal(buffer, saved):
                buffer.data = saved.clone()
            if getattr(part, name, None) is not buffer:
                setattr(part, name, buffer)
        for part, name, saved in self._attributes:
            if not _equal(part._c.getattr(name), saved):
                part._c.setattr(name, _deep_copy(saved))


@contextmanager
def evaluating(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Run a block in evaluation mode. Modes and buffers come back as they were, so no batch sees another's."""
    roots = list(modules)
    with ExitStack() as undo:
        undo.callback(SavedBuffers(roots).restore)
        for part in _submodules(roots):
            if hasattr(part, "training"):
                undo.callback(setattr, part, "training", part.training)
            if isinstance(part, torch.nn.parallel.DistributedDataParallel):
                # Its next call would wait for all other ranks, to send them its buffers.
                undo.callback(setattr, part, "require_forward_param_sync", part.require_forward_param_sync)
                part.require_forward_param_sync = False
        for root in roots:
            # An override of train() may do more than set flags. LoRA's merges weights, which must be undone.
            undo.callback(_set_mode, root, getattr(root, "training", False))
            _set_mode(root, False)
        yield


def refuse_late_modules(policy: object, known: Iterable[torch.nn.Module]) -> None:
    """Refuse a policy that has made a network since its batch began, and left it in training mode."""
    seen = {id(part) for part in _submodules(known)}
    for found in Reach(policy).modules():
        for part in found.value.modules():
            if id(part) not in seen and isinstance(part, _MODE_DEPENDENT) and part.training:
                raise PolicyEvalError(
                    f"it made a network while it ran ({found.path or type(found.value).__name__}), whose "
                    f"{type(part).__name__} is in training mode. Call .eval() on the network where it is made."
                )


def _set_mode(root: torch.nn.Module, training: bool) -> None:
    """Set training mode with `train()` where that is safe to call, and otherwise set the flags."""
    if all(_train_sets_mode(cls) for cls in {type(part) for part in root.modules()}):
        # A module from torch.export has its mode built in, and raises.
        with suppress(NotImplementedError):
            if training:
                root.train()
            else:
                root.eval()
        return
    for part in root.modules():
        part.training = training


def _train_sets_mode(cls: type[torch.nn.Module]) -> bool:
    """Tell torch's `train(mode)` from an agent's `train(batch)`, which takes a step of learning."""
    if cls.train is torch.nn.Module.train:
        return True
    parameters = list(inspect.signature(cls.train).parameters.values())[1:]
    if not parameters:
        return False
    first = parameters[0]
    return first.name == "mode" or isinstance(first.default, bool) or first.kind is first.VAR_POSITIONAL


def _submodules(modules: Iterable[torch.nn.Module]) -> list[Any]:
    """Return the modules and all their descendants, each once."""
    by_id = {}
    for root in modules:
        for part in root.modules():
            by_id[id(part)] = part
    return list(by_id.values())


def _is_data(value: Any) -> bool:
    """Tell whether a TorchScript attribute is plain data, which can be saved and restored."""
    if isinstance(value, dict):
        return _is_data(list(value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    # An LSTM lists its parameters in an attribute too, and copies of those would not be trained.
    if isinstance(value, torch.Tensor):
        return not (value.is_leaf and value.requires_grad)
    return isinstance(value, int | float | str | None)


def _deep_copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: _deep_copy(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_deep_copy(inner) for inner in value]
    if isinstance(value, tuple):
        return tuple(_deep_copy(inner) for inner in value)
    return value


def _equal(value: Any, saved: Any) -> bool:
    if isinstance(value, torch.Tensor) and isinstance(saved, torch.Tensor):
        if value.shape != saved.shape or value.device != saved.device or value.layout != torch.strided:
            return False
        return torch.equal(value, saved)
    if isinstance(value, dict) and isinstance(saved, dict):
        return _equal(list(value.items()), list(saved.items()))
    if isinstance(value, list | tuple) and isinstance(saved, list | tuple):
        return len(value) == len(saved) and all(map(_equal, value, saved))
    return type(value) is type(saved) and bool(value == saved)

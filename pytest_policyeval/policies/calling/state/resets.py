"""Finding the `reset` methods that start a policy's episodes afresh.

If a policy has a `reset` of its own, only that is called. Otherwise the objects inside it are reset.
There the name alone proves nothing: a normaliser's `reset` forgets its statistics, and a replay
buffer's forgets its data. So an inner object is reset only if its `reset` takes seeds, or once
acting is seen to change the object.
"""

import dis
import inspect
import re
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.calling.protocol import DrivenPolicy
from pytest_policyeval.policies.calling.signatures import layers_of
from pytest_policyeval.policies.calling.torch_modules import device_of

from .fingerprint import fingerprint
from .reach import Reach, Reached, is_a, is_environment, is_library_object, members, modules_in
from .reset_call import ResetCall

_OTHER_RESET_NAMES = re.compile(r"reset_(hidden|memory|state|rnn|lstm|gru|carry|history|episode|policy|agent)\w*")


@dataclass(eq=False)
class _Resettable:
    """An object inside a policy that has a `reset`."""

    value: Any
    # Its name in messages.
    name: str
    reset: ResetCall
    # Whether it is known to hold the state of an episode.
    stateful: bool = False
    # Its fingerprint at the start of the batch. This is taken only while `stateful` is false.
    initial_fingerprint: bytes | None = None


class Resets:
    """Finds and calls the `reset` methods of one policy.

    Args:
        policy: The user's callable.
    """

    def __init__(self, policy: Any) -> None:
        self._own: _Resettable | None = None
        self._parts: list[_Resettable] = []
        for layer in layers_of(policy):
            method: Any = getattr(layer, "reset", None)
            if _is_method(method) and not is_environment(layer):
                reset = _reset_call(layer, method, "reset", own=True)
                self._own = _Resettable(layer, "the policy", reset, stateful=True)
                break

    @property
    def stateful(self) -> list[Any]:
        """The objects that are reset."""
        return [part.value for part in self._stateful_parts()]

    @property
    def undecided(self) -> bool:
        """Whether an inner object has a `reset` that may yet turn out to be needed."""
        return any(not part.stateful for part in self._parts)

    def begin(self, reach: Reach) -> None:
        """Find the inner objects, as a batch begins."""
        if self._own is None:
            stateful = {id(value) for value in self.stateful}
            self._parts = _find_resettables(reach)
            for part in self._parts:
                part.stateful |= id(part.value) in stateful

    def reset(self, seeds: Any) -> None:
        """Reset every object that is known to need it."""
        self._seeds = seeds
        for part in self._stateful_parts():
            part.reset(seeds)
        for part in self._parts:
            if not part.stateful and part.initial_fingerprint is None:
                part.initial_fingerprint = fingerprint(part.value)

    def learn_from_changes(self) -> bool:
        """Mark the objects that the first call changed as stateful. Return whether there were any."""
        return _mark_stateful(self._changed())

    def learn_from_error(self, error: Exception) -> bool:
        """Mark as stateful the object in whose method the first call failed. Return whether there was one.

        An object that was never reset often fails so, because its `reset` makes its attributes.
        """
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            owner = frame.f_locals.get("self")
            if _mark_stateful([part for part in self._parts if part.value is owner and not part.stateful]):
                return True
        return self.learn_from_changes()

    def finish(self) -> None:
        """End a batch. Refuse it if an object that changed after the first step began with stale state."""
        for part in self._changed():
            _mark_stateful([part])
            part.reset(self._seeds)
            if fingerprint(part.value) != part.initial_fingerprint:
                raise PolicyEvalError(
                    f"the policy has no reset of its own, and {part.reset.label} was found to be needed only after "
                    "episodes had run without it. Give the policy a reset() that calls it. For a function, write "
                    "policy.reset = agent.reset."
                )
        # State that has stopped changing, such as a latch, would be invisible to the next evaluation.
        for part in self._parts:
            if part.stateful and not part.reset.takes_seeds:
                part.reset(self._seeds)

    def _stateful_parts(self) -> list[_Resettable]:
        return [part for part in (self._own, *self._parts) if part is not None and part.stateful]

    def _changed(self) -> list[_Resettable]:
        """Return the objects that are not known to be stateful, but have changed in this batch."""
        watched = [part for part in self._parts if not part.stateful and part.initial_fingerprint is not None]
        return [part for part in watched if fingerprint(part.value) != part.initial_fingerprint]


def _mark_stateful(parts: list[_Resettable]) -> bool:
    """Mark objects as needing a reset, and return whether there were any."""
    for part in parts:
        if _is_running_average(part.value):
            raise PolicyEvalError(
                f"{part.name} updates its running statistics as the policy acts, so each episode would depend on those "
                "before it, and its reset would erase what training learned. Freeze it for the evaluation. If it is "
                "meant to start afresh in each episode, give the policy a reset() that calls its reset."
            )
        part.stateful = True
    return bool(parts)


def _is_running_average(value: Any) -> bool:
    """Tell a normaliser, which holds a mean and a count of samples, from an agent."""
    names = {name.strip("_").lower() for name, _ in members(value)}
    has_mean = bool(names & {"mean", "running_mean", "obs_mean"})
    has_count = bool(names & {"count", "n", "num_batches_tracked"})
    return has_mean and has_count


def _returns_values(value: Any, reach: Reach) -> bool:
    """Tell whether the policy's code may call a method of this object that returns something."""
    methods: dict[str, Any] = {}
    for cls in reversed(type(value).__mro__[:-1]):
        methods.update(vars(cls))
    called = [member for name, member in methods.items() if name in reach.all_names or name == "__getitem__"]
    return any(_may_return_a_value(member) for member in called if callable(member) or is_a(member, property))


def _may_return_a_value(method: Any) -> bool:
    if not is_a(method, types.FunctionType):
        return True
    for before, instruction in pairwise(dis.get_instructions(method)):
        # Python 3.12 and 3.13 return a constant with one instruction.
        if instruction.opname == "RETURN_CONST" and instruction.argval is not None:
            return True
        if instruction.opname == "RETURN_VALUE" and (before.opname, before.argval) != ("LOAD_CONST", None):
            return True
    return False


def _find_resettables(reach: Reach) -> list[_Resettable]:
    """Return the outermost objects that have a `reset`, which is responsible for all that they hold."""
    parts: dict[Reached, _Resettable] = {}
    for found in reach.objects:
        name = _reset_name(found.value)
        if name is None or any(holder in parts for holder in found.holders()):
            continue
        path = found.path or type(found.value).__name__
        reset = _reset_call(found.value, getattr(found.value, name), f"{path}.{name}")
        if name in reach.names and (reset.takes_seeds or not reset.understood):
            # The policy calls this one itself, with arguments of its own.
            continue
        is_used = not found.name.isidentifier() or found.name in reach.names or _is_variable(found)
        # An object with step() and reset(seed) is more often a simulator than a controller.
        seeded = reset.takes_seeds and is_used and not hasattr(type(found.value), "step")
        stateful = seeded or is_a(found.value, DrivenPolicy)
        # A meter or a log returns no values, and its reset would only erase what the user measures.
        if stateful or _returns_values(found.value, reach):
            parts[found] = _Resettable(found.value, path, reset, stateful)
    return list(parts.values())


def _is_variable(found: Reached) -> bool:
    """Tell whether an object is a global, a closure variable or an attribute of a function."""
    return found.holder is not None and is_a(found.holder.value, types.FunctionType)


def _reset_name(value: Any) -> str | None:
    """Return the name of an object's reset method, or None if it has none that may be called."""
    if is_a(value, DrivenPolicy):
        return "reset"
    if is_a(value, torch.jit.ScriptModule):
        names = list(value._c._method_names())
    elif is_a(value, types.FunctionType):
        names = [name for name, method in vars(value).items() if _is_method(method)]
    elif is_a(value, (type, types.ModuleType)) or is_library_object(value) or is_environment(value):
        return None
    else:
        names = []
        for cls in type(value).__mro__:
            names += [name for name, method in vars(cls).items() if inspect.isroutine(method)]
    if "reset" in names:
        return "reset"
    return next(filter(_OTHER_RESET_NAMES.fullmatch, names), None)


def _is_method(value: Any) -> bool:
    """Tell a method from a flag, or from a layer such as a GRU's reset gate."""
    return callable(value) and not isinstance(value, torch.nn.Module)


def _reset_call(owner: Any, method: Callable[..., object], label: str, *, own: bool = False) -> ResetCall:
    modules = modules_in(owner)
    if not modules:
        return ResetCall(method, label, None, own=own)
    return ResetCall(method, label, device_of(modules[0]), own=own)

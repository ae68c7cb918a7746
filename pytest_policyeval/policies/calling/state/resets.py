"""Finding the `reset` methods that start a policy's episodes afresh.

A policy's own `reset` is the only one called. Where it has none, those of the objects inside it are. But the name alone
proves nothing there: a normaliser's `reset` forgets its statistics, and a replay buffer's its data. So an inner object
is reset only if its `reset` takes seeds, or once acting is seen to change it.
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

_OTHER_NAMES = re.compile(r"reset_(hidden|memory|state|rnn|lstm|gru|carry|history|episode|policy|agent)\w*")


@dataclass(eq=False)
class _Part:
    """An object inside a policy that has a `reset`."""

    value: Any
    # Its name in messages.
    name: str
    reset: ResetCall
    # Whether it is known to hold the state of an episode.
    stateful: bool = False
    # Its fingerprint as the batch began, while that is not known.
    at_start: bytes | None = None


class Resets:
    """The resets of one policy."""

    def __init__(self, policy: Any) -> None:
        self._own: _Part | None = None
        self._parts: list[_Part] = []
        for layer in layers_of(policy):
            method: Any = getattr(layer, "reset", None)
            if _is_method(method) and not is_environment(layer):
                self._own = _Part(layer, "the policy", _reset_call(layer, method, "reset", own=True), stateful=True)
                break

    @property
    def stateful(self) -> list[Any]:
        """The objects that are reset."""
        return [part.value for part in (self._own, *self._parts) if part is not None and part.stateful]

    @property
    def undecided(self) -> bool:
        """Whether an inner object has a `reset` that may yet turn out to be needed."""
        return any(not part.stateful for part in self._parts)

    def begin(self, reach: Reach) -> None:
        """Find the inner objects, as a batch begins."""
        if self._own is None:
            stateful = {id(value) for value in self.stateful}
            self._parts = _parts_in(reach)
            for part in self._parts:
                part.stateful |= id(part.value) in stateful

    def reset(self, seeds: Any) -> None:
        """Reset every object that is known to need it."""
        self._seeds = seeds
        for part in (self._own, *self._parts):
            if part is not None and part.stateful:
                part.reset(seeds)
        for part in self._parts:
            if not part.stateful and part.at_start is None:
                part.at_start = fingerprint(part.value)

    def learn_from_changes(self) -> bool:
        """Mark the objects that the first call changed as stateful. Return whether there were any."""
        return _mark(self._changed())

    def learn_from_error(self, error: Exception) -> bool:
        """Mark the object in whose method the first call failed, as one does that was never reset."""
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            owner = frame.f_locals.get("self")
            if _mark([part for part in self._parts if part.value is owner and not part.stateful]):
                return True
        return self.learn_from_changes()

    def finish(self) -> None:
        """Check, as a batch ends, that no object which changed after the first step had begun with stale state."""
        for part in self._changed():
            _mark([part])
            part.reset(self._seeds)
            if fingerprint(part.value) != part.at_start:
                raise PolicyEvalError(
                    f"the policy has no reset of its own, and {part.reset.label} was found to be needed only after "
                    "episodes had run without it. Give the policy a reset() that calls it. For a function, write "
                    "policy.reset = agent.reset."
                )
        # State that has stopped changing, such as a latch, would be invisible to the next evaluation.
        for part in self._parts:
            if part.stateful and not part.reset.takes_seeds:
                part.reset(self._seeds)

    def _changed(self) -> list[_Part]:
        watched = [part for part in self._parts if not part.stateful and part.at_start is not None]
        return [part for part in watched if fingerprint(part.value) != part.at_start]


def _mark(parts: list[_Part]) -> bool:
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
    return bool(names & {"mean", "running_mean", "obs_mean"} and names & {"count", "n", "num_batches_tracked"})


def _gives_values(value: Any, reach: Reach) -> bool:
    """Tell whether the policy's code may call a method of this object that returns something."""
    methods = {name: member for cls in reversed(type(value).__mro__[:-1]) for name, member in vars(cls).items()}
    called = [member for name, member in methods.items() if name in reach.wanted or name == "__getitem__"]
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


def _parts_in(reach: Reach) -> list[_Part]:
    """Return the outermost objects that have a `reset`, which answers for all that they hold."""
    parts: dict[Reached, _Part] = {}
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
        if not (seeded or is_a(found.value, DrivenPolicy) or _gives_values(found.value, reach)):
            # A meter or a log takes values and gives none, and its reset would only erase what the user measures.
            continue
        parts[found] = _Part(found.value, path, reset, stateful=seeded or is_a(found.value, DrivenPolicy))
    return list(parts.values())


def _is_variable(found: Reached) -> bool:
    return found.holder is not None and is_a(found.holder.value, types.FunctionType)


def _reset_name(value: Any) -> str | None:
    if is_a(value, DrivenPolicy):
        return "reset"
    if is_a(value, torch.jit.ScriptModule):
        names = list(value._c._method_names())
    elif is_a(value, types.FunctionType):
        names = [name for name, method in vars(value).items() if _is_method(method)]
    elif is_a(value, (type, types.ModuleType)) or is_library_object(value) or is_environment(value):
        return None
    else:
        names = [name for cls in type(value).__mro__ for name, method in vars(cls).items() if inspect.isroutine(method)]
    if "reset" in names:
        return "reset"
    return next(filter(_OTHER_NAMES.fullmatch, names), None)


def _is_method(value: Any) -> bool:
    """Tell a method from a flag, or from a layer such as a GRU's reset gate."""
    return callable(value) and not isinstance(value, torch.nn.Module)


def _reset_call(owner: Any, method: Callable[..., object], label: str, *, own: bool = False) -> ResetCall:
    modules = modules_in(owner)
    if not modules:
        return ResetCall(method, label, None, own=own)
    return ResetCall(method, label, device_of(modules[0]), own=own)

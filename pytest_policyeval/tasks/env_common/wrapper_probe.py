"""Finds wrappers that are meant for training, by what they do with the same inputs in two short episodes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from pytest_policyeval.arrays.seeding import seed_globals
from pytest_policyeval.arrays.trees import Tree, leaves, to_host
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.tasks.objects.copies import copy_data
from pytest_policyeval.tasks.objects.graph import children, is_random_generator, reachable

# These replace the environment's rewards, which may be all zero in so few steps. There is one for
# each step.
_REWARDS = (0.375, -1234.5, 2.25, 0.0, 4321.5, -0.125, 17.0, 1.0)
# `gymnasium.make` adds these, and they change nothing.
_PASSIVE = tuple(f"gymnasium.wrappers.common.{name}" for name in ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker"))
_NOTICE_KIND = "training wrapper"


def layers_of(env: Any) -> list[Any]:
    """Return the wrappers of a single or a vector environment, the outermost first, and then the environment."""
    layers = [env]
    while True:
        own = getattr(layers[-1], "__dict__", {})
        inner = own.get("venv", own.get("env"))
        if not (hasattr(inner, "step") and hasattr(inner, "reset")) or any(inner is layer for layer in layers):
            return layers
        layers.append(inner)


def probe_wrappers(layers: list[Any], reset: Callable[[], object], action: Callable[[], Tree]) -> list[Notice]:
    """Return a notice for each wrapper that learns as it runs, or changes rewards.

    The environment is used up.

    Args:
        layers: the wrappers, the outermost first, and then the environment.
        reset: resets the outermost layer, with the same seed every time.
        action: returns an action for the outermost layer.
    """
    if all(f"{type(layer).__module__}.{type(layer).__name__}" in _PASSIVE for layer in layers[:-1]):
        return []
    probes = [_LayerProbe(layers[-1], None)]
    for layer in reversed(layers[:-1]):
        probes.insert(0, _LayerProbe(layer, probes[0]))
    # An environment that cannot be run this way is left to the rollout, which reports real errors
    # with their cause.
    with suppress(Exception), _installed(probes):
        actions = [action() for _ in _REWARDS]
        # A wrapper may draw noise from a generator of its own, and that is not learning.
        generators = [(each, _generator_state(each)) for each in _generators(layers)]
        for _ in range(2):
            seed_globals(0)
            for generator, state in generators:
                _set_generator_state(generator, state)
            _play(layers[0], reset, actions)
            for probe in probes:
                probe.rewind()
    return [notice for probe in probes[:-1] if (notice := probe.notice())]


def _play(env: Any, reset: Callable[[], object], actions: list[Tree]) -> None:
    reset()
    for action in actions:
        flags = to_host(tuple(env.step(copy_data(action))[2:4]))
        if any(np.any(flag) for flag in flags):
            return


class _RemainingSteps(NamedTuple):
    """What remains of the first episode's recording."""

    results: Iterator[Any]
    actions: Iterator[Tree]


class _LayerProbe:
    """Stands in for one layer's `reset` and `step`.

    It records the first episode. In the second it notes what differs, and passes on the recording
    instead. So every wrapper gets the same inputs twice, whatever the layers around it do.
    """

    def __init__(self, layer: Any, inner: "_LayerProbe | None") -> None:
        self.layer = layer
        self._inner = inner
        self._reset = layer.reset
        self._step = layer.step
        self._results: list[Any] = []
        self._actions: list[Tree] = []
        self._rewards: list[Any] = []
        self._replay: _RemainingSteps | None = None
        # Of "observations", "rewards" and "actions": what this layer made of the same inputs
        # differently.
        self._unrepeated: set[str] = set()
        self._given_other_actions = False
        self._changes_rewards = False

    def rewind(self) -> None:
        self._replay = _RemainingSteps(iter(self._results), iter(self._actions))

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        return self._passed_on(self._reset(*args, **kwargs), ("observations",))

    def step(self, action: Tree) -> Any:
        if self._replay is None:
            self._actions.append(copy_data(action))
            return self._passed_on(self._first_step(action), ())
        recorded = next(self._replay.actions)
        self._given_other_actions |= not _equal(action, recorded)
        return self._passed_on(self._step(copy_data(recorded)), ("observations", "rewards"))

    def _first_step(self, action: Tree) -> Any:
        earlier = 0
        if self._inner is not None:
            earlier = len(self._inner._rewards)
        observation, reward, *rest = self._step(action)
        if self._inner is None:
            # Multiplying by zero keeps the reward's shape, type and device.
            reward = reward * 0 + _REWARDS[len(self._rewards) % len(_REWARDS)]
        # A wrapper that repeats an action adds up its rewards.
        elif not np.allclose(to_host(reward), sum(self._inner._rewards[earlier:]), rtol=1e-3):
            self._changes_rewards = True
        self._rewards.append(np.array(to_host(reward)))
        return (observation, reward, *rest)

    def _passed_on(self, result: Any, compared: tuple[str, ...]) -> Any:
        if self._replay is None:
            self._results.append(copy_data(result))
            return result
        recorded = next(self._replay.results)
        for name, new, old in zip(compared, result, recorded, strict=False):
            if not _equal(new, old):
                self._unrepeated.add(name)
        return copy_data(recorded)

    def notice(self) -> Notice | None:
        assert self._inner is not None
        wrapper = f"The wrapper {type(self.layer).__name__}"
        if "observations" in self._unrepeated:
            return Notice(
                _NOTICE_KIND,
                f"{wrapper} turns the same inputs into other observations in a second episode, so it is still "
                "updating statistics or has an unseeded generator, and the policy may not see what it was trained "
                "on. Load the statistics from training and freeze them (in Gymnasium, set obs_rms and "
                "update_running_mean = False), or seed the generator.",
            )
        if self._inner._given_other_actions:
            return Notice(
                _NOTICE_KIND,
                f"{wrapper} turns the same action into another in a second episode, so it follows a schedule or has "
                "an unseeded generator, as exploration noise does. Leave it out of the task, or seed it.",
            )
        if self._changes_rewards or "rewards" in self._unrepeated:
            return Notice(
                _NOTICE_KIND,
                f"{wrapper} changes rewards, so total_reward is not the environment's own. If it scales, clips or "
                "shapes them for training, leave it out of the task.",
            )
        return None


@contextmanager
def _installed(probes: list[_LayerProbe]) -> Iterator[None]:
    own = [{name: value for name, value in vars(probe.layer).items() if name in ("reset", "step")} for probe in probes]
    for probe in probes:
        vars(probe.layer).update(reset=probe.reset, step=probe.step)
    try:
        yield
    finally:
        for probe, methods in zip(probes, own, strict=True):
            del vars(probe.layer)["reset"], vars(probe.layer)["step"]
            vars(probe.layer).update(methods)


def _equal(first: Tree, second: Tree) -> bool:
    for one, other in zip(leaves(to_host(first)), leaves(to_host(second)), strict=True):
        if not np.array_equal(one, other, equal_nan=np.asarray(one).dtype.kind == "f"):
            return False
    return True


def _generators(layers: list[Any]) -> list[Any]:
    def outside_the_environment(value: Any) -> list[Any]:
        if value is layers[-1] or isinstance(value, _LayerProbe):
            return []
        return children(value)

    return list(filter(is_random_generator, reachable(layers, outside_the_environment)))


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "get_state"):
        return generator.get_state()
    return generator.getstate()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.setstate(state)

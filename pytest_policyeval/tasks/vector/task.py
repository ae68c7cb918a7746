"""A vector environment that resets itself, as a task."""

from collections.abc import Callable, Mapping
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import MAX_STEPS, seconds, whole_number
from pytest_policyeval.tasks.protocol import (
    Simulation,
    SimulationOptions,
    Task,
    check_callbacks,
    factory_name,
    refuse_engine,
)

Callback = Callable[[Any, Mapping[str, Any]], Any]


class TensorTask(Task):
    """The first episode of each row of a vector environment. Its tensors stay on their device.

    Args:
        factory: `factory(num_envs, seed, device)` makes the environment, anew for each batch. It has either
            `step_tensor(action) -> (observation, g, dones, timeouts, l)` or Gymnasium's vector `step`.
        margins: for Gymnasium's `step`: `margins(observation, info)` -> `g` or `(g, l)`, a number for each row.
        signals: likewise -> name to a value for each row. Numbers in `info` are signals already.
        disturb: `disturb(env, action)` applies an adversary's actions, before each step.
        disturbance_size, disturbance_bounds: of those actions, where they are not those of the policy's.
        labels: name -> text, for grouping reports.
        max_steps: the time limit. Without it, any truncation is taken for the time limit.
        dt: seconds for each step, where the environment has no `dt` or `step_dt`.

    In a row that has just ended, `margins` and `signals` are given the last step, never the next episode's start.
    """

    def __init__(
        self,
        factory: Callable[[int, int, str], Any],
        *,
        margins: Callback | None = None,
        signals: Callback | None = None,
        disturb: Callable[[Any, Any], object] | None = None,
        disturbance_size: int | None = None,
        disturbance_bounds: tuple[Any, Any] | None = None,
        labels: Mapping[str, object] | None = None,
        max_steps: int | None = None,
        dt: float | None = None,
    ) -> None:
        if not callable(factory):
            raise PolicyEvalError(
                f"TensorTask takes a function that makes a vector environment, not a {type(factory).__name__}. "
                "Write TensorTask(lambda num_envs, seed, device: MyEnv(num_envs, seed, device))."
            )
        check_callbacks("TensorTask", margins=margins, signals=signals, disturb=disturb)
        self.name = factory_name(factory)
        self.labels = labels or {}
        self._factory = factory
        self._margins = margins
        self._signals = signals
        self._disturb = disturb
        self._disturbance = (disturbance_size, disturbance_bounds)
        self._max_steps = None if max_steps is None else whole_number(max_steps, "max_steps", 1, MAX_STEPS)
        self._dt = None if dt is None else seconds(dt, "dt")

    @property
    def _may_have_margins(self) -> bool:
        return True

    def _simulation(self, build: SimulationOptions) -> Simulation:
        from .simulation import TensorSimulation

        refuse_engine(build, "TensorTask")
        return TensorSimulation(self, build)

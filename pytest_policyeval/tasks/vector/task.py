"""Defines `TensorTask`, which describes a vector environment that resets itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import MAX_STEPS, seconds, switch, whole_number
from pytest_policyeval.tasks.protocol import Task, check_callbacks, factory_name

Callback = Callable[[Any, Mapping[str, Any]], Any]
Measure = Callable[[Any], Mapping[str, Any]]


class TensorTask(Task):
    """Runs the first episode of each row of a vector environment. Tensors stay on their device.

    In a row that has just ended, `margins` and `signals` are given the last step, never the start
    of the next episode.

    Args:
        factory: `factory(num_envs, seed, device)` makes a new environment for each batch. It is
            one of mjlab, Isaac Lab, MuJoCo Playground or Brax, or has Gymnasium's vector `step`,
            or has `step_tensor(action) -> (observation, g, dones, timeouts, l)`.
        margins: `margins(observation, info)` returns `g` or `(g, l)`, each with a number for
            every row. It is not for `step_tensor`.
        signals: `signals(observation, info)` returns a dict of arrays with a value for every
            row. It is not for `step_tensor`. Numbers in `info` are signals already.
        measure: `measure(env)` returns a dict of signals with a value for every row. It reads the
            environment's state at each step, before ended rows are reset. `margins` and `signals`
            find its values in `info`. It is not for `step_tensor`. With MuJoCo Playground or Brax,
            it is given the batch's `State`.
        disturb: `disturb(env, action)` applies an adversary's actions, before each step.
        disturbance_size: how many numbers such an action has. The default is the policy's.
        disturbance_bounds: the `(low, high)` of such an action. The default is the policy's.
        labels: a dict of name to text, by which reports can be grouped.
        max_steps: the time limit in steps. Without it, any truncation counts as the time limit,
            except in mjlab and Isaac Lab, which state their own.
        dt: seconds for each step, if the environment has no `dt` or `step_dt`.
        reuse: whether to make one environment, with the seed 0, and reset it for each batch with
            that batch's seed. Its reset must then clear everything that an episode changes.
        configure: `configure(env, conditions)` runs before each batch's reset, with each condition's
            values by name, one for each row. Numbers are tensors if the observations are.
    """

    # An instance has these only if they were given, so that stored stamps of other tasks still hold.
    # The prefix keeps them apart from the methods of a user's subclass.
    _tensor_measure: Measure | None = None
    _tensor_reuse = False
    _tensor_configure: Callback | None = None

    def __init__(
        self,
        factory: Callable[[int, int, str], Any],
        *,
        margins: Callback | None = None,
        signals: Callback | None = None,
        measure: Measure | None = None,
        disturb: Callable[[Any, Any], object] | None = None,
        disturbance_size: int | None = None,
        disturbance_bounds: tuple[Any, Any] | None = None,
        labels: Mapping[str, object] | None = None,
        max_steps: int | None = None,
        dt: float | None = None,
        reuse: bool = False,
        configure: Callback | None = None,
    ) -> None:
        if not callable(factory):
            raise PolicyEvalError(
                f"TensorTask takes a function that makes a vector environment, not a {type(factory).__name__}. "
                "Write TensorTask(lambda num_envs, seed, device: MyEnv(num_envs, seed, device))."
            )
        check_callbacks(
            "TensorTask", margins=margins, signals=signals, measure=measure, disturb=disturb, configure=configure
        )
        self.name = factory_name(factory)
        self.labels = labels or {}
        # A stamp hashes these attributes by name when a subclass's callback refers to `self`.
        # Renaming or regrouping them would make stored stamps report a changed task.
        self._factory = factory
        self._margins = margins
        self._signals = signals
        self._disturb = disturb
        self._disturbance = (disturbance_size, disturbance_bounds)
        self._max_steps = None if max_steps is None else whole_number(max_steps, "max_steps", 1, MAX_STEPS)
        self._dt = None if dt is None else seconds(dt, "dt")
        if measure is not None:
            self._tensor_measure = measure
        if configure is not None:
            self._tensor_configure = configure
        if switch(reuse, "reuse"):
            self._tensor_reuse = True

    @property
    def _may_have_margins(self) -> bool:
        return True


@dataclass(frozen=True)
class TensorOptions:
    """The arguments of a `TensorTask`, as its simulation reads them."""

    factory: Callable[[int, int, str], Any]
    margins: Callback | None
    signals: Callback | None
    measure: Measure | None
    disturb: Callable[[Any, Any], object] | None
    disturbance_size: int | None
    disturbance_bounds: tuple[Any, Any] | None
    max_steps: int | None
    dt: float | None
    reuse: bool
    configure: Callback | None


def tensor_options(task: TensorTask) -> TensorOptions:
    """Return what the task was made with."""
    disturbance_size, disturbance_bounds = task._disturbance
    return TensorOptions(
        factory=task._factory,
        margins=task._margins,
        signals=task._signals,
        measure=task._tensor_measure,
        disturb=task._disturb,
        disturbance_size=disturbance_size,
        disturbance_bounds=disturbance_bounds,
        max_steps=task._max_steps,
        dt=task._dt,
        reuse=task._tensor_reuse,
        configure=task._tensor_configure,
    )

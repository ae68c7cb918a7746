"""An existing Gymnasium environment as a task."""

from collections.abc import Callable, Mapping
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError, import_extra
from pytest_policyeval.base.validation import MAX_STEPS, seconds, whole_number
from pytest_policyeval.tasks.protocol import (
    Simulation,
    SimulationOptions,
    Task,
    check_callbacks,
    factory_name,
    refuse_engine,
)

Callback = Callable[[Any, Mapping[str, Any]], Mapping[str, Any]]


class GymTask(Task):
    """Episodes of a Gymnasium environment, one environment for each row of the batch.

    Args:
        env: an id, or a function that makes a new environment.
        env_kwargs: keywords for `gymnasium.make`, or for that function.
        signals: `signals(env, info)` -> name to value, after each step. Numbers in `info` are signals already.
        margins: `margins(env, info)` -> `g` or `(g, l)`: `g < 0` is a violation, and `l >= 0` is in the target.
        disturb: `disturb(env, action)` applies an adversary's action, before each step.
        disturbance_size, disturbance_bounds: of that action, where they are not those of the policy's.
        endings: `endings(env, info)` -> name to boolean: conditions that end an episode, besides `terminated`.
        reset: `reset(env, seed)`, called before `env.reset(seed=seed)`, for an environment that ignores its seed.
        splits: split name -> the `env_kwargs` that differ in it.
        tracked: for motion metrics, the name of a MuJoCo site or body, or `tracked(env, info)` -> a position in metres.
        stages: `stages(env, info)` -> name to boolean, in the order in which the stages should be reached.
        safety_events: `safety_events(env, info)` -> name to boolean.
        vetoed: `vetoed(env, info)` -> whether a safety layer refused this step's motion.
        labels: name -> text, for grouping reports.
        max_steps: the time limit, in place of the environment's own.
        dt: seconds for each step, where the environment has no `dt`.

    The callbacks get the unwrapped environment. Each episode gets a new environment, made and reset with the global
    random generators seeded by the episode's seed. Only Gymnasium's own MuJoCo and classic tasks are used again.
    """

    def __init__(
        self,
        env: str | Callable[..., Any],
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        signals: Callback | None = None,
        margins: Callable[[Any, Mapping[str, Any]], Any] | None = None,
        disturb: Callable[[Any, Any], object] | None = None,
        disturbance_size: int | None = None,
        disturbance_bounds: tuple[Any, Any] | None = None,
        endings: Callback | None = None,
        reset: Callable[[Any, int], object] | None = None,
        splits: Mapping[str, Mapping[str, Any]] | None = None,
        tracked: str | Callable[[Any, Mapping[str, Any]], Any] | None = None,
        stages: Callback | None = None,
        safety_events: Callback | None = None,
        vetoed: Callable[[Any, Mapping[str, Any]], object] | None = None,
        labels: Mapping[str, object] | None = None,
        max_steps: int | None = None,
        dt: float | None = None,
    ) -> None:
        if not (isinstance(env, str) or callable(env)):
            raise PolicyEvalError(
                f"GymTask takes an id or a function that makes an environment, not a {type(env).__name__}: "
                "each episode needs its own. Write GymTask(lambda: MyEnv())."
            )
        self._flags = {"stages": stages, "safety_events": safety_events, "vetoed": vetoed}
        check_callbacks(
            "GymTask", signals=signals, margins=margins, disturb=disturb, endings=endings, reset=reset, **self._flags
        )
        if splits is not None and not (
            isinstance(splits, Mapping) and all(isinstance(v, Mapping) for v in splits.values())
        ):
            raise PolicyEvalError(f"GymTask's splits must be a dict of split name to env_kwargs, not {splits!r}.")
        self.name = env.rpartition(":")[2] if isinstance(env, str) else factory_name(env)
        self._env = env
        self._env_kwargs = dict(env_kwargs or {})
        self._splits = dict(splits or {})
        self.splits = tuple(self._splits)
        self.labels = labels or {}
        self._tracked = tracked
        self._signals = signals
        self._margins = margins
        self._disturb = disturb
        self._disturbance = (disturbance_size, disturbance_bounds)
        self._endings = endings
        self._reset = reset
        self._max_steps = None if max_steps is None else whole_number(max_steps, "max_steps", 1, MAX_STEPS)
        self._dt = None if dt is None else seconds(dt, "dt")

    @property
    def _may_have_margins(self) -> bool:
        return self._margins is not None

    def _simulation(self, build: SimulationOptions) -> Simulation:
        refuse_engine(build, "GymTask")
        import_extra("gymnasium", "gymnasium")
        from .simulation import GymSimulation

        return GymSimulation(self, build.width, build.split)

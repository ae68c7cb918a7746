"""Defines `GymTask`, which describes an existing single environment."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import MAX_STEPS, seconds, whole_number
from pytest_policyeval.schema.setup import Bank
from pytest_policyeval.tasks.protocol import Task, check_callbacks, factory_name

from .lifecycle import Lifecycle, check_seed_argument, read_lifecycle

Callback = Callable[[Any, Mapping[str, Any]], Mapping[str, Any]]
Configure = Callable[[Any, Mapping[str, Any]], object]


class GymTask(Task):
    """Runs episodes of a Gymnasium, dm_env or robosuite environment, one for each row of the batch.

    The callbacks get the unwrapped environment. Each episode gets a new environment, made and
    reset with the global random generators seeded by the episode's seed. Without `reuse`, only
    Gymnasium's own MuJoCo and classic control environments are kept for another.

    Args:
        env: a Gymnasium id, or a function that makes a new environment.
        env_kwargs: keywords for `gymnasium.make`, or for that function.
        signals: `signals(env, info)` returns a dict of values for rules to read, after each step.
            Numbers in `info` are signals already.
        margins: `margins(env, info)` returns `g` or `(g, l)`. `g < 0` is a safety violation,
            and `l >= 0` is in the target.
        disturb: `disturb(env, action)` applies an adversary's action, before each step.
        disturbance_size: how many numbers that action has. The default is the policy's.
        disturbance_bounds: the `(low, high)` of that action. The default is the policy's.
        endings: `endings(env, info)` returns a dict of booleans. Each one that is true ends
            the episode, as `terminated` does.
        reset: `reset(env, seed)` runs before `env.reset(seed=seed)`. Use it for an environment
            that ignores its seed.
        splits: maps each split's name to the `env_kwargs` that differ in it.
        tracked: the point that motion metrics follow. It is the name of a MuJoCo site or body,
            or a function `tracked(env, info)` that returns a position in metres.
        stages: `stages(env, info)` returns a dict of booleans, in the order in which the stages
            should be reached.
        safety_events: `safety_events(env, info)` returns a dict of booleans, each true while
            that unwanted event is happening.
        vetoed: `vetoed(env, info)` returns whether a safety layer refused this step's motion.
        labels: a dict of name to text, by which reports can be grouped.
        max_steps: the time limit in steps, in place of a Gymnasium id's own. An environment from a
            function keeps its own too, and an episode that reaches that first is `cut short`.
        dt: seconds for each step, if the environment has no `dt`.
        seed_argument: the keyword under which the function gets each episode's seed. Use it for an
            environment that draws in its constructor.
        reuse: whether environments are kept from batch to batch, which saves building them. Their
            reset must clear everything. `batch` then defaults to 4.
        starts: a list or an array of stored starts. Episode `i` has `starts[i % len(starts)]` at
            any seed, and `episodes` defaults to their number.
        set_start: `set_start(env, start)` runs after each reset. It puts the environment in that
            start, and returns the first observation.
        configure: `configure(env, conditions)` runs before each reset, with the episode's value of
            each condition by name.
    """

    # Only a task that differs from these has the attributes itself, so the others' stamps do not hold them.
    _gym_lifecycle = Lifecycle()
    _gym_configure: Configure | None = None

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
        seed_argument: str | None = None,
        reuse: bool = False,
        starts: Any = None,
        set_start: Callable[[Any, Any], Any] | None = None,
        configure: Configure | None = None,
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
        check_callbacks("GymTask", set_start=set_start, configure=configure)
        if splits is not None and not _is_dict_of_dicts(splits):
            raise PolicyEvalError(f"GymTask's splits must be a dict of split name to env_kwargs, not {splits!r}.")
        if isinstance(env, str):
            self.name = env.rpartition(":")[2]
        else:
            self.name = factory_name(env)
        # A stamp hashes these attributes by name when a subclass's callback refers to `self`.
        # Renaming or regrouping them would make stored stamps report a changed task.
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
        if seed_argument is not None:
            fixed = [name for keywords in (self._env_kwargs, *self._splits.values()) for name in keywords]
            check_seed_argument(seed_argument, env, fixed)
        lifecycle = read_lifecycle(seed_argument, reuse, starts, set_start)
        if not lifecycle.is_default:
            self._gym_lifecycle = lifecycle
        if configure is not None:
            self._gym_configure = configure

    @property
    def _may_have_margins(self) -> bool:
        return self._margins is not None


@dataclass(frozen=True)
class GymOptions:
    """The arguments of a `GymTask`, as its simulation reads them."""

    env: str | Callable[..., Any]
    env_kwargs: Mapping[str, Any]
    splits: Mapping[str, Mapping[str, Any]]
    signals: Callback | None
    margins: Callable[[Any, Mapping[str, Any]], Any] | None
    disturb: Callable[[Any, Any], object] | None
    disturbance_size: int | None
    disturbance_bounds: tuple[Any, Any] | None
    endings: Callback | None
    reset: Callable[[Any, int], object] | None
    tracked: str | Callable[[Any, Mapping[str, Any]], Any] | None
    # Those of `stages`, `safety_events` and `vetoed` that were given, by name.
    flag_callbacks: Mapping[str, Callable[[Any, Mapping[str, Any]], Any]]
    max_steps: int | None
    dt: float | None
    lifecycle: Lifecycle
    configure: Configure | None


def gym_options(task: GymTask) -> GymOptions:
    """Return what the task was made with."""
    disturbance_size, disturbance_bounds = task._disturbance
    return GymOptions(
        env=task._env,
        env_kwargs=task._env_kwargs,
        splits=task._splits,
        signals=task._signals,
        margins=task._margins,
        disturb=task._disturb,
        disturbance_size=disturbance_size,
        disturbance_bounds=disturbance_bounds,
        endings=task._endings,
        reset=task._reset,
        tracked=task._tracked,
        flag_callbacks={name: callback for name, callback in task._flags.items() if callback is not None},
        max_steps=task._max_steps,
        dt=task._dt,
        lifecycle=task._gym_lifecycle,
        configure=task._gym_configure,
    )


def bank_of(task: object) -> Bank | None:
    """Return a task's bank of stored starts, if it has one."""
    if not isinstance(task, GymTask):
        return None
    return task._gym_lifecycle.bank


def _is_dict_of_dicts(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(inner, Mapping) for inner in value.values())

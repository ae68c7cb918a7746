"""The `episode` that a success rule reads, and records checks and metrics on."""

import copy
import math
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from types import TracebackType
from typing import Any

import numpy as np

from pytest_policyeval.arrays.partial_trace import PartialTrace
from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import NO_VALUE, PolicyEvalError, choices
from pytest_policyeval.base.lookup import LazyLookup, Lookup
from pytest_policyeval.base.validation import MAX_CHECKS
from pytest_policyeval.metrics.builtin import before_verdict
from pytest_policyeval.schema.bounds import Bounds, read_bounds
from pytest_policyeval.schema.conditions.base import Value
from pytest_policyeval.schema.episode_result import BUILT_IN_ENDINGS, FIRST_FAILED_AT, TIME_LIMIT
from pytest_policyeval.schema.metric_kinds import BUILT_IN_METRICS, HARDWARE_METRICS, HIGHER, LOWER
from pytest_policyeval.tasks.margins import MARGINS
from pytest_policyeval.tasks.objects.copies import deep_copy
from pytest_policyeval.tasks.protocol import Evidence


@dataclass(frozen=True)
class Outcome:
    """What happened in an episode, before any rule has seen it.

    Attributes:
        number: The episode's number in its evaluation.
        seed: The episode's seed.
        steps: The number of steps that it took.
        dt: The seconds of simulated time in one step, if that is known.
        duration: The seconds of simulated time in all, if that is known.
        total_reward: The sum of the rewards.
        held: The endings that held on the last step. The first one names the episode's ending.
        problem: The simulation problem that ended it, if there was one.
        start: The digest of its start.
        digest: The digest of the whole episode.
        clipped_steps: The number of steps on which the action was clipped.
        evidence: The signals and the state that rules can read.
        has_margins: Whether the task has safety margins.
        value: The policy's value of the first observation, if it has a value function.
        model: The hash of the model that it started with, where episodes may have different ones.
        conditions: Each condition's value, by name.
        end: The digest of how it ended, without its start.
        last_seen: With conditions, the digest of its last observation and its totals.
    """

    number: int
    seed: int
    steps: int
    dt: float | None
    duration: float | None
    total_reward: float
    held: tuple[str, ...]
    problem: str | None
    start: str
    digest: str
    clipped_steps: int
    evidence: Evidence
    has_margins: bool
    value: float | None
    model: str = ""
    conditions: Mapping[str, Value] = field(default_factory=dict)
    end: str = ""
    last_seen: str = ""


@dataclass(frozen=True)
class Check:
    """One check that a rule made on an episode."""

    name: str
    held: bool
    required: bool
    note: str | None
    # Where in the rule a required check failed, for a replay's traceback and debugger.
    where: TracebackType | None


class Episode:
    """One finished episode. Rules read the task's state from it and record checks on it.

    Attributes:
        number: The episode's number in its evaluation, from 0.
        seed: The episode's seed.
        task: The task's name.
        split: The split's name, or None without splits.
        conditions: Each condition's value, by name.
        steps: The number of steps that it took.
        total_reward: The sum of the rewards.
        ending: An ending that the task named, `time limit`, `cut short` or `simulation problem`.
        trace: Each signal's values after every step, by name.
        final: Each signal's value after the last step, by name.
    """

    def __init__(self, outcome: Outcome, task: str, split: str | None) -> None:
        self._outcome = outcome
        self._checks: list[Check] = []
        # Only a replay sets this. A kept frame is a reference cycle, which holds the whole batch
        # in memory until a full garbage collection.
        self._keeps_frames = False
        self._own_metrics: dict[str, float] = {}
        self._directions: dict[str, str | None] = {}
        self._bounds: dict[str, Bounds] = {}
        if outcome.evidence.trajectory.hardware is not None:
            self._directions = {name: kind.better for name, kind in HARDWARE_METRICS.items()}
            self._bounds = {name: kind.bounds for name, kind in HARDWARE_METRICS.items()}
        self.number = outcome.number
        self.seed = outcome.seed
        self.task = task
        self.split = split
        self.conditions: Mapping[str, Any] = Lookup("condition", outcome.conditions, "the episode")
        self.steps = outcome.steps
        self.total_reward = outcome.total_reward
        self.ending = outcome.held[0]
        evidence = outcome.evidence
        if outcome.has_margins:
            evidence = _with_margins(evidence)
        self.trace: Mapping[str, Array] = _lookup("signal", evidence.signals, partial(_trace, evidence))
        self.final: Mapping[str, Any] = _lookup("signal", evidence.at_end, partial(_final, evidence))

    def __repr__(self) -> str:
        return f"<episode {self.number}: {self.ending} after {self.steps} steps, reward {self.total_reward:.6g}>"

    @property
    def duration(self) -> float:
        """The episode's length in seconds of simulated time."""
        if self._outcome.duration is None:
            raise PolicyEvalError("the environment has no dt, so episodes have no duration. Give GymTask a dt.")
        return self._outcome.duration

    @property
    def survived(self) -> bool:
        """Whether the episode reached its time limit, with no named ending on the last step."""
        return self.ending == TIME_LIMIT

    def ended_by(self, name: str) -> bool:
        """Return whether an ending held on the last step. Several can hold at once.

        Args:
            name: An ending that the task named, or a built-in one such as "time limit".
        """
        known = [*self._outcome.evidence.ending_names, *BUILT_IN_ENDINGS]
        if name not in known:
            raise PolicyEvalError(f"the task has no ending {name!r}. It has: {choices(known)}.")
        return name in self._outcome.held

    @property
    def safe(self) -> bool:
        """Whether the safety margin `g` was never below 0."""
        if not self._outcome.has_margins:
            raise PolicyEvalError(
                "the task has no margins, so nothing says what is safe. Give it margins that return g."
            )
        return not self._outcome.problem and bool(self._measured["safe"])

    @property
    def reached(self) -> bool:
        """Whether the target margin `l` was 0 or more after some step, safely or not."""
        margins = self._outcome.evidence.trajectory.target_margins
        if margins is None:
            raise PolicyEvalError("the task has no target to reach. Give it margins that return (g, l).")
        return bool((margins >= 0).any())

    @property
    def value(self) -> float:
        """The policy's `value()` of the first observation."""
        if self._outcome.value is None:
            raise PolicyEvalError(NO_VALUE)
        return self._outcome.value

    @cached_property
    def mj_data(self) -> Any:
        """MuJoCo's `MjData` after the last step."""
        if self._outcome.evidence.mj_data is None:
            raise PolicyEvalError("this environment has no MjData. Read episode.info, or give GymTask signals.")
        return self._outcome.evidence.mj_data()

    @cached_property
    def info(self) -> Mapping[str, Any]:
        """The Gymnasium environment's `info` after the last step."""
        info = self._outcome.evidence.info
        if info is None:
            raise PolicyEvalError("only a Gymnasium environment has info. Read episode.final or episode.mj_data.")
        return _lookup("info key", info.keys, cache(lambda key: deep_copy(info[key])))

    def _for_one_rule(self) -> "Episode":
        """Return an episode that a rule may change freely. Only the metrics that it records reach this one."""
        own = copy.copy(self)
        own._checks = []
        vars(own).pop("info", None)
        vars(own).pop("mj_data", None)
        return own

    @cached_property
    def _measured(self) -> dict[str, float]:
        return before_verdict(self._outcome.evidence.trajectory, self._outcome.dt)

    @property
    def metrics(self) -> Mapping[str, float]:
        """The metrics that apply to this episode and do not depend on its verdict."""
        known = {"total_reward": self.total_reward, "steps": self.steps, **self._measured}
        return _lookup("metric", known.keys, known.__getitem__)

    def metric(
        self,
        name: str,
        number: Any,
        *,
        better: str | None = None,
        bounds: tuple[float | None, float | None] | None = None,
    ) -> None:
        """Record a number for this episode. It never changes the episode's verdict.

        Args:
            name: What gates and reports call the metric.
            number: Its value, in any units. A NaN or an infinity counts as absent.
            better: "higher" or "lower". Comparisons need it.
            bounds: The least and the greatest value that it can take. Either may be None. A gate
                can prove a mean only with a bound on its bad side. A value outside is an error.
        """
        if not isinstance(name, str) or not name or name in BUILT_IN_METRICS:
            raise PolicyEvalError(f"a metric needs a name that is not a built-in one's, not {name!r}.")
        if name in HARDWARE_METRICS and self._outcome.evidence.trajectory.hardware is not None:
            raise PolicyEvalError(f"with hardware=True, {name!r} is a built-in metric. Give yours another name.")
        if better not in (HIGHER, LOWER, None):
            raise PolicyEvalError(f'better must be "higher" or "lower", not {better!r}.')
        if name in self._directions or len(self._directions) >= MAX_CHECKS:
            raise PolicyEvalError(
                f"{name!r} is recorded twice, or is one of over {MAX_CHECKS:,}. Record one number for each name."
            )
        value = _as_number(name, number)
        limits = read_bounds(bounds, name)
        if not limits.contains(value):
            raise PolicyEvalError(
                f"metric {name!r} is {value!r}, outside its bounds {limits}. "
                "Give bounds that hold every value that it can take."
            )
        self._directions[name] = better
        if limits != Bounds():
            self._bounds[name] = limits
        if math.isfinite(value):
            self._own_metrics[name] = value

    def check(self, name: str, value: Any, *, required: bool = True) -> bool:
        """Record whether something held. The rule goes on either way.

        Args:
            name: What reports call the check.
            value: True or False, or 1 or 0.
            required: Whether the episode fails if the check does not hold.

        Returns:
            Whether it held.
        """
        flag = _as_booleans(value)
        if flag is None or flag.ndim:
            if _as_array(value).ndim:
                advice = (
                    "For a value at each step, use episode.always or episode.eventually; otherwise, .all() or .any()."
                )
            else:
                advice = "Write a comparison, such as distance < 0.05."
            raise PolicyEvalError(f"check {name!r} needs True or False, not {_describe(value)}. {advice}")
        return self._record(name, bool(flag), required, note=None)

    def always(self, name: str, series: Any) -> bool:
        """Check that something held at every step, and note the first step at which it did not.

        Args:
            name: What reports call the check.
            series: A boolean for each step, such as `episode.trace["height"] > 0.5`.

        Returns:
            Whether it held.
        """
        flags = _as_series("always", name, series)
        if flags.all():
            return self._record(name, True, required=True, note=None)
        first_failure = int(flags.argmin()) + 1
        if len(flags) == self.steps:
            note = f"{FIRST_FAILED_AT} {first_failure} of {len(flags)}"
        else:
            # A series of another length is a slice, whose first step is not known here.
            note = f"first failed at value {first_failure} of the {len(flags)} given"
        return self._record(name, False, required=True, note=note)

    def eventually(self, name: str, series: Any) -> bool:
        """Check that something held at one step or more.

        Args:
            name: What reports call the check.
            series: A boolean for each step, such as `episode.trace["distance"] < 0.05`.

        Returns:
            Whether it held.
        """
        flags = _as_series("eventually", name, series)
        return self._record(name, bool(flags.any()), required=True, note=None)

    def _record(self, name: str, held: bool, required: bool, note: str | None) -> bool:
        if not isinstance(name, str) or not name:
            raise PolicyEvalError(f'a check needs a name first, as in episode.check("upright", ...), not {name!r}.')
        if len(self._checks) >= MAX_CHECKS:
            raise PolicyEvalError(
                f"an episode takes {MAX_CHECKS:,} checks at most. For one at each step, use always()."
            )
        where = None
        if required and not held and self._keeps_frames:
            # The rule called check(), always() or eventually(), which called this method.
            rule = sys._getframe(2)
            where = TracebackType(None, rule, rule.f_lasti, rule.f_lineno)
        self._checks.append(Check(name, held, required, note, where))
        return held


def _lookup(kind: str, names: Callable[[], Collection[str]], read: Callable[[str], Any]) -> Mapping[str, Any]:
    return LazyLookup(kind, names, read, owner="the episode")


def _with_margins(evidence: Evidence) -> Evidence:
    """Add the margins to the signals, unless the task has signals of those names."""
    margins: dict[str, Array] = {}
    for attribute, name in MARGINS.items():
        values = getattr(evidence.trajectory, attribute)
        if values is not None and name not in evidence.signals():
            margins[name] = values

    def trace(name: str) -> Array:
        if name in margins:
            return margins[name]
        return evidence.trace(name)

    return replace(
        evidence,
        signals=lambda: [*evidence.signals(), *margins],
        at_end=lambda: [*evidence.at_end(), *margins],
        trace=trace,
    )


def _trace(evidence: Evidence, name: str) -> Array:
    """Return a copy of a signal's values, which a rule may change freely."""
    values = evidence.trace(name)
    if values.dtype == object:
        return copy.deepcopy(values)
    return values.copy()


def _final(evidence: Evidence, name: str) -> Any:
    """Return a copy of a signal's last value."""
    # A signal that the last step lacks is NaN in its trace, which an assert would take for true.
    if name not in evidence.at_end():
        raise KeyError(name)
    return copy.deepcopy(np.asarray(evidence.trace(name))[-1])


def _as_array(value: Any) -> Array:
    try:
        return np.asarray(value)
    except (TypeError, ValueError):
        return np.asarray(None)


def _as_number(name: str, number: Any) -> float:
    array = _as_array(number)
    if array.ndim or array.dtype.kind not in "fiub":
        raise PolicyEvalError(f"metric {name!r} needs one number, not {_describe(number)}. Reduce it, as with .max().")
    return float(array)


def _as_booleans(value: Any) -> Array | None:
    """Convert booleans, or the 0 and 1 that environments report. Return None for anything else."""
    array = _as_array(value)
    if array.dtype == bool:
        return array
    if array.dtype.kind in "fiu" and ((array == 0) | (array == 1)).all():
        return array.astype(bool)
    return None


def _as_series(method: str, name: str, series: Any) -> Array:
    """Return one boolean for each step, or raise an error that names the calling method."""
    if isinstance(series, PartialTrace):
        series.refuse_if_gaps_matter(np.all if method == "always" else np.any)
    flags = _as_booleans(series)
    if flags is None or flags.ndim != 1 or not len(flags):
        raise PolicyEvalError(
            f"{method}({name!r}) needs a boolean for each of one or more steps, not {_describe(series)}. "
            'Write a comparison, such as episode.trace["height"] > 0.5, and reduce other axes with .all(axis=1).'
        )
    return flags


def _describe(value: Any) -> str:
    array = _as_array(value)
    if array.ndim:
        return f"an array of {array.dtype} with shape {array.shape}"
    return repr(value)

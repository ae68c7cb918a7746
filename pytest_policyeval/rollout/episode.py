"""`episode`: what a success rule judges."""

import copy
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from types import TracebackType
from typing import Any

import numpy as np

from pytest_policyeval.arrays.partial_trace import PartialTrace
from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import NO_VALUE, PolicyEvalError, choices
from pytest_policyeval.base.validation import MAX_CHECKS
from pytest_policyeval.metrics.builtin import before_verdict
from pytest_policyeval.schema.bounds import Bounds, read_bounds
from pytest_policyeval.schema.episode_result import BUILT_IN_ENDINGS, TIME_LIMIT
from pytest_policyeval.schema.metric_kinds import BUILT_IN_METRICS, HIGHER, LOWER
from pytest_policyeval.tasks.margins import MARGINS
from pytest_policyeval.tasks.objects.copies import deep_copy
from pytest_policyeval.tasks.protocol import Evidence


@dataclass(frozen=True)
class Outcome:
    """How an episode went, before any rule has seen it."""

    number: int
    seed: int
    steps: int
    dt: float | None
    duration: float | None
    total_reward: float
    # The conditions that held on the ending step. The first one names the ending.
    held: tuple[str, ...]
    problem: str | None
    start: str
    digest: str
    clipped_steps: int
    evidence: Evidence
    has_margins: bool
    value: float | None


@dataclass(frozen=True)
class Check:
    name: str
    held: bool
    required: bool
    note: str | None
    # Where in the rule a required check failed, for a replay's traceback and debugger.
    where: TracebackType | None


class _Lookup(Mapping[str, Any]):
    """A mapping whose missing keys say which keys there are."""

    def __init__(self, what: str, names: Callable[[], Collection[str]], read: Callable[[str], Any]) -> None:
        self._what, self._names, self._read = what, names, read

    def __getitem__(self, name: str) -> Any:
        try:
            return self._read(name)
        except KeyError:
            raise _UnknownName(f"the episode has no {self._what} {name!r}. It has: {choices(self._names())}.") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __repr__(self) -> str:
        return f"<{self._what}s: {choices(self._names())}>"


class _UnknownName(PolicyEvalError, KeyError):
    __str__ = Exception.__str__


class Episode:
    """One finished episode. Rules read the task's state from it and record checks on it."""

    def __init__(self, outcome: Outcome, task: str, split: str | None) -> None:
        self._outcome = outcome
        self._checks: list[Check] = []
        # Only for a replay. A kept frame is a reference cycle, which holds the whole batch until a full collection.
        self._keeps_frames = False
        self._own_metrics: dict[str, float] = {}
        self._directions: dict[str, str | None] = {}
        self._bounds: dict[str, Bounds] = {}
        self.number = outcome.number
        self.seed = outcome.seed
        self.task = task
        self.split = split
        self.steps = outcome.steps
        self.total_reward = outcome.total_reward
        #: A condition that the task named, `time limit`, `cut short` or `simulation problem`.
        self.ending = outcome.held[0]
        evidence = _with_margins(outcome.evidence) if outcome.has_margins else outcome.evidence
        #: Signal name -> its value after each step.
        self.trace: Mapping[str, Array] = _Lookup("signal", evidence.signals, partial(_trace, evidence))
        #: Signal name -> its value after the last step.
        self.final: Mapping[str, Any] = _Lookup("signal", evidence.at_end, partial(_last, evidence))

    def __repr__(self) -> str:
        return f"<episode {self.number}: {self.ending} after {self.steps} steps, reward {self.total_reward:.6g}>"

    @property
    def duration(self) -> float:
        """Seconds of simulated time."""
        if self._outcome.duration is None:
            raise PolicyEvalError("the environment has no dt, so episodes have no duration. Give GymTask a dt.")
        return self._outcome.duration

    @property
    def survived(self) -> bool:
        """The episode reached its time limit, and no named condition held on the last step."""
        return self.ending == TIME_LIMIT

    def ended_by(self, name: str) -> bool:
        """That condition held on the ending step."""
        known = [*self._outcome.evidence.ending_names, *BUILT_IN_ENDINGS]
        if name not in known:
            raise PolicyEvalError(f"the task has no ending {name!r}. It has: {choices(known)}.")
        return name in self._outcome.held

    @property
    def safe(self) -> bool:
        """The safety margin `g` was never below 0."""
        if not self._outcome.has_margins:
            raise PolicyEvalError(
                "the task has no margins, so nothing says what is safe. Give it margins that return g."
            )
        return not self._outcome.problem and bool(self._measured["safe"])

    @property
    def reached(self) -> bool:
        """The target margin `l` was 0 or more after some step. That says nothing of safety."""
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
        """An `MjData` at the ending step."""
        if self._outcome.evidence.mj_data is None:
            raise PolicyEvalError("this environment has no MjData. Read episode.info, or give GymTask signals.")
        return self._outcome.evidence.mj_data()

    @cached_property
    def info(self) -> Mapping[str, Any]:
        """The Gymnasium environment's `info` at the ending step."""
        info = self._outcome.evidence.info
        if info is None:
            raise PolicyEvalError("only a Gymnasium environment has info. Read episode.final or episode.mj_data.")
        return _Lookup("info key", info.keys, cache(lambda key: deep_copy(info[key])))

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
        return _Lookup("metric", known.keys, known.__getitem__)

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
            name: what gates and reports call the metric.
            number: its value. A NaN or an infinity counts as absent.
            better: "higher" or "lower". Comparisons need it.
            bounds: the least and the greatest value that it can take; either may be None. A gate can prove a mean
                only with a bound on its bad side. A value outside them is an error.
        """
        if not isinstance(name, str) or not name or name in BUILT_IN_METRICS:
            raise PolicyEvalError(f"a metric needs a name that is not a built-in one's, not {name!r}.")
        if better not in (HIGHER, LOWER, None):
            raise PolicyEvalError(f'better must be "higher" or "lower", not {better!r}.')
        if name in self._directions or len(self._directions) >= MAX_CHECKS:
            raise PolicyEvalError(
                f"{name!r} is recorded twice, or is one of over {MAX_CHECKS:,}. Record one number for each name."
            )
        array = _array(number)
        if array.ndim or array.dtype.kind not in "fiub":
            raise PolicyEvalError(
                f"metric {name!r} needs one number, not {_described(number)}. Reduce it, as with .max()."
            )
        limits = read_bounds(bounds, name)
        if not limits.contains(float(array)):
            raise PolicyEvalError(
                f"metric {name!r} is {float(array)!r}, outside its bounds {limits}. "
                "Give bounds that hold every value that it can take."
            )
        self._directions[name] = better
        if limits != Bounds():
            self._bounds[name] = limits
        if np.isfinite(array):
            self._own_metrics[name] = float(array)

    def check(self, name: str, value: Any, *, required: bool = True) -> bool:
        """Record whether something held, and return it. A required no misses the episode, and the rule goes on."""
        flags = _booleans(value)
        if flags is None or flags.ndim:
            advice = (
                "For a value at each step, use episode.always or episode.eventually; otherwise, .all() or .any()."
                if np.ndim(flags if flags is not None else _array(value))
                else "Write a comparison, such as distance < 0.05."
            )
            raise PolicyEvalError(f"check {name!r} needs True or False, not {_described(value)}. {advice}")
        return self._record(name, bool(flags), required, None)

    def always(self, name: str, series: Any) -> bool:
        """Check that every value of a boolean series is true, and note the first step at which one was not."""
        flags = _series("always", name, series)
        held = bool(flags.all())
        # A series of another length is a slice, whose first step is not known here.
        place = "at step {} of {}" if len(flags) == self.steps else "at value {} of the {} given"
        note = None if held else "first failed " + place.format(int(flags.argmin()) + 1, len(flags))
        return self._record(name, held, True, note)

    def eventually(self, name: str, series: Any) -> bool:
        """Check that some value of a boolean series is true."""
        return self._record(name, bool(_series("eventually", name, series).any()), True, None)

    def _record(self, name: str, held: bool, required: bool, note: str | None) -> bool:
        if not isinstance(name, str) or not name:
            raise PolicyEvalError(f'a check needs a name first, as in episode.check("upright", ...), not {name!r}.')
        if len(self._checks) >= MAX_CHECKS:
            raise PolicyEvalError(
                f"an episode takes {MAX_CHECKS:,} checks at most. For one at each step, use always()."
            )
        where = None
        if required and not held and self._keeps_frames:
            rule = sys._getframe(2)
            where = TracebackType(None, rule, rule.f_lasti, rule.f_lineno)
        self._checks.append(Check(name, held, required, note, where))
        return held


def _with_margins(evidence: Evidence) -> Evidence:
    """The margins are signals too, unless the task has signals of those names."""
    found = {name: getattr(evidence.trajectory, field) for field, name in MARGINS.items()}
    margins = {name: values for name, values in found.items() if values is not None and name not in evidence.signals()}
    return replace(
        evidence,
        signals=lambda: [*evidence.signals(), *margins],
        at_end=lambda: [*evidence.at_end(), *margins],
        trace=lambda name: margins[name] if name in margins else evidence.trace(name),
    )


def _trace(evidence: Evidence, name: str) -> Array:
    values = evidence.trace(name)
    if values.dtype == object:
        return copy.deepcopy(values)
    return values.copy()


def _last(evidence: Evidence, name: str) -> Any:
    """A signal that the last step lacks is NaN in its trace, which an assert would take for true."""
    if name not in evidence.at_end():
        raise KeyError(name)
    return copy.deepcopy(np.asarray(evidence.trace(name))[-1])


def _array(value: Any) -> Array:
    try:
        return np.asarray(value)
    except (TypeError, ValueError):
        return np.asarray(None)


def _booleans(value: Any) -> Array | None:
    """Booleans, or the 0 and 1 that environments report success with. None for anything else."""
    array = _array(value)
    if array.dtype == bool:
        return array
    if array.dtype.kind in "fiu" and ((array == 0) | (array == 1)).all():
        return array.astype(bool)
    return None


def _series(method: str, name: str, series: Any) -> Array:
    if isinstance(series, PartialTrace):
        series.refuse_if_gaps_matter(np.all if method == "always" else np.any)
    flags = _booleans(series)
    if flags is None or flags.ndim != 1 or not len(flags):
        raise PolicyEvalError(
            f"{method}({name!r}) needs a boolean for each of one or more steps, not {_described(series)}. "
            'Write a comparison, such as episode.trace["height"] > 0.5, and reduce other axes with .all(axis=1).'
        )
    return flags


def _described(value: Any) -> str:
    array = _array(value)
    return f"an array of {array.dtype} with shape {array.shape}" if array.ndim else repr(value)

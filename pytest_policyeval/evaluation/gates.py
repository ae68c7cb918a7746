"""`evaluation` and `suite`: results, and the gates on them."""

import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Self, TypeVar

from ..records.errors import GateFailed, PolicyEvalError, choices
from ..records.limits import fraction
from ..records.metric_kinds import BUILT_IN_METRICS, SOLVED, SOUND, Kind
from ..records.plan import BASELINE, POLICY, EvaluationPlan
from ..records.rows import Row
from ..records.text import counted, episode_list, number, percent
from ..stats.paired import BETTER, FEWEST_PAIRS, WORSE
from .results import Comparison, Mean, Rate, Result, compare_metric, compare_success, pooled

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"

_Value = TypeVar("_Value")


class Verdict(NamedTuple):
    status: str
    message: str
    # The success rate that the gate required, if it was of that kind.
    rate: float | None = None


class _Gated:
    """The episodes of some evaluations, for one checkpoint. They are simulated when something first reads them."""

    def __init__(
        self,
        name: str,
        plans: Sequence[EvaluationPlan],
        results: Callable[[EvaluationPlan, str], Result],
        verdicts: list[Verdict],
        siblings: Sequence[EvaluationPlan] = (),
        role: str = POLICY,
    ) -> None:
        self.name = name
        self._plans = plans
        self._results = results
        self._verdicts = verdicts
        # The evaluations under the same marker.
        self._siblings = siblings
        self._role = role
        labels = {plan.checkpoints[role].label for plan in plans}
        self._label = labels.pop() if len(labels) == 1 else f"the {role}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.name} of {self._label}>"

    @cached_property
    def _result(self) -> Result:
        return pooled([self._results(plan, self._role) for plan in self._plans], self._plans[0].rules)

    @property
    def success(self) -> Rate:
        """How many episodes met every rule."""
        self._require_rules()
        assert self._result.success is not None
        return self._result.success

    @property
    def checks(self) -> Mapping[str, Rate]:
        """Check name -> how often it held, among the episodes in which a rule made it."""
        return _Named("check", self._result.checks, self._label)

    @property
    def metrics(self) -> Mapping[str, Mean]:
        return _Named("metric", self._result.metrics, self._label)

    @property
    def episodes(self) -> Sequence[Row]:
        """A row for each episode, in order."""
        return self._result.rows

    @cached_property
    def baseline(self) -> Self | None:
        if self._role == BASELINE or not all(BASELINE in plan.checkpoints for plan in self._plans):
            return None
        return type(self)(self.name, self._plans, self._results, self._verdicts, role=BASELINE)

    def compare(self, *, metric: str | None = None) -> Comparison:
        """Success, or a metric, against the baseline's on the same episodes."""
        if self.baseline is None:
            raise PolicyEvalError(
                f"{self.name} has no baseline to compare with. Give one with --compare=old.pt, "
                "or let the gate skip without one with optional=True."
            )
        if metric is not None:
            return compare_metric(metric, self.metrics[metric], self.baseline.metrics[metric])
        self._require_rules()
        return compare_success(self._result, self.baseline._result)

    def require_success(self, rate: float) -> None:
        """Gate: the observed success rate is at least `rate`."""
        __tracebackhide__ = True
        rate = fraction(rate, "require_success's argument")
        success = self.success
        message = f"{self._label} succeeded in {success}; the gate is {percent(rate)}."
        if success.rate >= rate:
            return self._pass(message, rate)
        worst = {id(group.rows[0]) for group in self._result.failure_groups}
        failures = [place for place, row in enumerate(self.episodes) if not row.success]
        failures.sort(key=lambda place: id(self.episodes[place]) not in worst)
        self._fail(f"{message} Look at {self._listed(failures)}.", rate)

    def require_metric(
        self, name: str, *, at_least: float | None = None, at_most: float | None = None, allow_missing: bool = False
    ) -> None:
        """Gate: the metric's mean is within the limits, and unless allowed, no episode that should have it lacks it."""
        __tracebackhide__ = True
        limits = {words: limit for words, limit in (("at least", at_least), ("at most", at_most)) if limit is not None}
        if not limits or not all(isinstance(limit, numbers.Real) and math.isfinite(limit) for limit in limits.values()):
            raise PolicyEvalError(f"require_metric({name!r}) needs a finite at_least or at_most.")
        if name == "safe_failure" and "safety_events" in self.metrics and all(row.success for row in self.episodes):
            return self._pass(f"{self._label} never failed, so there is no safe_failure to gate.")
        if name not in self.metrics and self._could_have(name):
            return self._fail(f"No episode of {self._label} has {name}.")
        mean = self.metrics[name]
        gate = " and ".join(f"{words} {limit:g}" for words, limit in limits.items())
        message = f"The mean {name} of {self._label} is {mean}; the gate is {gate}."
        if mean.missing and not allow_missing:
            return self._fail(
                f"{message} It is missing in {self._listed(mean.missing)}; allow_missing=True lets that pass."
            )
        too_low = at_least is not None and mean.mean < at_least
        if not too_low and (at_most is None or mean.mean <= at_most):
            return self._pass(message)
        furthest = (mean.values if too_low else -mean.values).argsort(kind="stable")[: min(mean.n, 3)]
        self._fail(f"{message} Look at {self._listed(furthest.tolist())}.")

    def require_not_worse(self, *, metric: str | None = None, optional: bool = False) -> None:
        """Gate: the policy is not clearly worse than the baseline. That is not the same as being as good."""
        __tracebackhide__ = True
        self._require_comparison(WORSE, metric, optional)

    def require_better(self, *, metric: str | None = None, optional: bool = False) -> None:
        """Gate: the policy is clearly better than the baseline."""
        __tracebackhide__ = True
        self._require_comparison(BETTER, metric, optional)

    def _require_comparison(self, asked: str, metric: str | None, optional: bool) -> None:
        __tracebackhide__ = True
        if optional and self.baseline is None:
            # Raising a skip here would drop the gates that follow in the same test.
            return self._verdicts.append(Verdict(SKIPPED, "There is no baseline to compare with."))
        if self.baseline is not None:
            self._refuse_too_few(sum(plan.episodes for plan in self._plans), "")
            if metric is not None and metric not in self.metrics and metric in self.baseline.metrics:
                if metric == "safe_failure" and asked == WORSE and all(row.success for row in self.episodes):
                    return self._pass(f"{self._label} never failed, so its safe_failure cannot be worse.")
                return self._fail(f"No episode of {self._label} has {metric}, and some of {self.baseline._label} do.")
            if len(self._plans) > 1:
                pairs = {
                    (new.digest, old.digest) for new, old in zip(self.episodes, self.baseline.episodes, strict=True)
                }
                self._refuse_too_few(len(pairs), " that are not copies of each other")
        comparison = self.compare(metric=metric)
        assert self.baseline is not None
        if metric is None:
            self._refuse_hopeless()
            sides = f"{self.success.count:,} against {self.baseline.success.count:,} of {self.success.n:,}"
        else:
            self._refuse_too_few(comparison.pairs, f" in which both sides have {metric}")
            sides = (
                f"{metric} {' against '.join(map(number, comparison.means))} in {counted(comparison.pairs, 'episode')}"
            )
        relation = comparison.verdict if comparison.verdict in (BETTER, WORSE) else f"not clearly {asked}"
        message = f"{self._label} is {relation} than {self.baseline._label}: {sides}, {comparison}."
        if metric is not None and (missing := self.metrics[metric].missing):
            return self._fail(
                f"{message} But {metric} is missing in {self._listed(missing)}, which could hide a regression."
            )
        if comparison.regressed and comparison.verdict != BETTER:
            message += f" Regressed: {self._listed(comparison.regressed)}."
        passed = comparison.verdict == BETTER if asked == BETTER else comparison.verdict != WORSE
        (self._pass if passed else self._fail)(message)

    def _refuse_too_few(self, pairs: int, which: str) -> None:
        if pairs < FEWEST_PAIRS:
            raise PolicyEvalError(
                f"{counted(pairs, 'episode')}{which} can never show a difference, whatever happens in them. "
                f"A comparison needs at least {FEWEST_PAIRS}, and a useful one about 100."
            )

    def _refuse_hopeless(self) -> None:
        sides = ((plan, role) for plan in (*self._plans, *self._siblings) for role in plan.checkpoints)
        if not any(row.success for plan, role in sides for row in self._results(plan, role).rows):
            raise PolicyEvalError(
                f"neither checkpoint succeeded in any episode of {self.name}, so the comparison could not have failed. "
                "Check the rules, and that the policies are meant for this task."
            )

    def _could_have(self, name: str) -> bool:
        """Whether it is the policy's doing, and not the task's, that no episode has a metric."""
        of = BUILT_IN_METRICS.get(name, Kind(None)).of
        never_solved = of == SOLVED and self._result.success is not None and not self._result.success.count
        return never_solved or (of == SOUND and "path_length_m" in self.metrics)

    def _listed(self, places: Iterable[int]) -> str:
        """Episodes, by their places in `episodes`."""
        return episode_list(list(places))

    def _require_rules(self) -> None:
        if not self._plans[0].rules:
            raise PolicyEvalError(
                f"{self.name} has no success rule, so it has no success rate. "
                "Add a test that takes episode, and mark it @pytest.mark.success_rule."
            )

    def _pass(self, message: str, rate: float | None = None) -> None:
        self._verdicts.append(Verdict(PASSED, message, rate))

    def _fail(self, message: str, rate: float | None = None) -> None:
        __tracebackhide__ = True
        self._verdicts.append(Verdict(FAILED, message, rate))
        raise GateFailed(message)


class Evaluation(_Gated):
    """One task in one split."""

    @property
    def task(self) -> str:
        return self._plans[0].task

    @property
    def split(self) -> str | None:
        return self._plans[0].split


class Suite(_Gated):
    """A marker's evaluations, pooled. `episodes` holds one evaluation after another, and a comparison's `improved` and
    `regressed` are places in that list."""

    @cached_property
    def evaluations(self) -> Mapping[str, Evaluation]:
        parts = (Evaluation(p.name, [p], self._results, self._verdicts, self._plans, self._role) for p in self._plans)
        return _Named("evaluation", {each.name: each for each in parts}, self.name)

    def _fail(self, message: str, rate: float | None = None) -> None:
        __tracebackhide__ = True
        super()._fail(f"In {self.name}: {message}", rate)

    def _listed(self, places: Iterable[int]) -> str:
        owners = [plan.name for plan in self._plans for _ in range(plan.episodes)]
        counts = Counter(owners[place] for place in places)
        shown = [f"{counted(count, 'episode')} of {name}" for name, count in counts.most_common(4)]
        return ", ".join(shown) + (f" and {counted(len(counts) - 4, 'more evaluation')}" if len(counts) > 4 else "")


class _Named(dict[str, _Value]):
    def __init__(self, what: str, values: Mapping[str, _Value], owner: str) -> None:
        super().__init__(values)
        self._what, self._owner = what, owner

    def __missing__(self, name: str) -> _Value:
        raise PolicyEvalError(f"{self._owner} has no {self._what} {name!r}. It has: {choices(self)}.")

"""What the `evaluation` and `suite` fixtures return: results, and the gates on them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Self

from pytest_policyeval.base.errors import GateFailed, PolicyEvalError
from pytest_policyeval.base.lookup import Lookup
from pytest_policyeval.base.validation import fraction
from pytest_policyeval.gates.comparison.metric import compare_on_metric, gate_metric_comparison
from pytest_policyeval.gates.comparison.success import check_tolerance, compare_on_success, gate_success
from pytest_policyeval.gates.metric.gate import gate_metric, metrics_of
from pytest_policyeval.gates.sweeps.sweep import Sweep
from pytest_policyeval.results.certificate import Certificate
from pytest_policyeval.results.comparison import Comparison
from pytest_policyeval.results.result import Mean, Rate
from pytest_policyeval.schema.bounds import Bounds, read_bounds
from pytest_policyeval.schema.cases.case import PinnedCase
from pytest_policyeval.schema.conditions.sweep import plan_sweep
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import POLICY
from pytest_policyeval.schema.searches import plan_search
from pytest_policyeval.stats.paired.mcnemar import BETTER, WORSE

from .cases import gate_case
from .check import gate_check
from .flat_numbers import flat_numbers
from .pool import FAILED, NO_BASELINE, EpisodePool, Gating, Verdict
from .rate import SAFETY, SUCCESS, certificate_of, gate_precision, gate_rate
from .search import Search


class _Gated:
    """One checkpoint's episodes in one evaluation or several, and the gates on them.

    The episodes are simulated when something first reads them.
    """

    def __init__(self, pool: EpisodePool, verdicts: list[Verdict]) -> None:
        self.name = pool.name
        self._pool = pool
        self._verdicts = verdicts

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.name} of {self._pool.label}>"

    @property
    def _checked_pool(self) -> EpisodePool:
        """The pool, after checking that no task has changed since its episodes ran."""
        for plan in self._pool.plans:
            self._pool.source.confirm(plan)
        return self._pool

    @property
    def success(self) -> Rate:
        """The rate of episodes that met every rule."""
        return self._checked_pool.success

    @property
    def safe(self) -> Rate:
        """The rate of episodes that never violated the task's safety margin."""
        safe = self._checked_pool.result.safe
        if safe is None:
            raise self._pool.no_margins()
        return safe

    @property
    def certificate(self) -> Certificate:
        """How well the policy's value at the start of an episode predicted success."""
        return certificate_of(self._checked_pool)

    @property
    def checks(self) -> Mapping[str, Rate]:
        """How often each named check held, among the episodes in which a rule made it."""
        return Lookup("check", self._checked_pool.result.checks, self._pool.label)

    @property
    def metrics(self) -> Mapping[str, Mean]:
        """The mean of each metric that some episode has, by name."""
        return metrics_of(self._checked_pool)

    @cached_property
    def episodes(self) -> Sequence[EpisodeResult]:
        """The result of each episode, in order."""
        return self._checked_pool.result.rows

    @cached_property
    def baseline(self) -> Self | None:
        """The baseline's results on the same episodes, or None without a baseline."""
        if self._pool.baseline is None:
            return None
        return type(self)(self._pool.baseline, self._verdicts)

    def to_dict(self) -> dict[str, float]:
        """Return the results as flat numbers by name, for an experiment tracker.

        The names are `episodes` and `problems`; `success/` and `safe/` with `rate`, `low` and `high`;
        `checks/NAME/rate`; and `metrics/NAME/` with `mean`, `low` and `high`. A baseline has the same after
        `baseline/`, and adds `comparison/` with `difference`, `low`, `high`, `p_value`, `improved` and `regressed`.
        A number that is not known is left out.
        """
        return flat_numbers(self._checked_pool)

    def compare(self, *, metric: str | None = None) -> Comparison:
        """Compare the policy with the baseline on the same episodes. This is not a gate.

        Args:
            metric: The name of a metric to compare instead of success.
        """
        if metric is None:
            return compare_on_success(self._checked_pool)
        return compare_on_metric(self._checked_pool, metric)

    def require_success(self, rate: float, *, proven: bool = False) -> None:
        """Require a success rate of at least `rate`.

        Args:
            rate: The lowest rate that passes, from 0 to 1.
            proven: Whether the exact lower confidence bound must reach `rate`, and not only
                the observed rate.

        Raises:
            GateFailed: If the policy does not meet the gate.
        """
        __tracebackhide__ = True
        with self._gating() as pool:
            rate = fraction(rate, "require_success's argument")
            verdict = gate_rate(pool, SUCCESS, rate, proven)
            self._record(verdict._replace(rate=rate))

    def require_safe(self, rate: float, *, proven: bool = False) -> None:
        """Require that at least `rate` of the episodes stayed safe.

        Args:
            rate: The lowest rate that passes, from 0 to 1.
            proven: Whether the exact lower confidence bound must reach `rate`, and not only
                the observed rate.

        Raises:
            GateFailed: If the policy does not meet the gate.
        """
        __tracebackhide__ = True
        with self._gating() as pool:
            rate = fraction(rate, "require_safe's argument")
            verdict = gate_rate(pool, SAFETY, rate, proven)
            self._record(verdict._replace(safe_rate=rate))

    def require_precision(self, rate: float, *, proven: bool = False) -> None:
        """Require a success rate of at least `rate` among the certified episodes.

        An episode is certified if the policy's value at its start is 0 or more.

        Args:
            rate: The lowest rate that passes, from 0 to 1.
            proven: Whether the exact lower confidence bound must reach `rate`, and not only
                the observed rate.

        Raises:
            GateFailed: If the policy does not meet the gate.
        """
        __tracebackhide__ = True
        with self._gating() as pool:
            rate = fraction(rate, "require_precision's argument")
            verdict = gate_precision(pool, rate, proven)
            self._record(verdict._replace(precision=rate))

    def require_check(self, name: str, rate: float, *, proven: bool = False, allow_missing: bool = False) -> None:
        """Require that one check, required or not, held in at least `rate` of the episodes.

        Args:
            name: The name that a rule gave the check.
            rate: The lowest rate that passes, from 0 to 1.
            proven: Whether the exact lower confidence bound must reach `rate`, and not only
                the observed rate.
            allow_missing: Whether to leave out the episodes in which no rule made the check.
                Otherwise they are misses. A simulation problem is a miss either way.

        Raises:
            GateFailed: If the policy does not meet the gate.
        """
        __tracebackhide__ = True
        with self._gating() as pool:
            rate = fraction(rate, "require_check's rate")
            self._record(gate_check(pool, name, rate, proven, allow_missing))

    def require_metric(
        self,
        name: str,
        *,
        at_least: float | None = None,
        at_most: float | None = None,
        quantile: float | None = None,
        proven: bool = False,
        allow_missing: bool = False,
        bounds: tuple[float | None, float | None] | None = None,
    ) -> None:
        """Require that a metric's mean, or one of its quantiles, is within limits.

        Args:
            name: A built-in metric, or one that a rule recorded.
            at_least: The lowest mean or quantile that passes, in the metric's units.
            at_most: The highest mean or quantile that passes, in the metric's units.
            quantile: The quantile to gate in place of the mean, from 0 to 1. For 95% of the
                episodes to be within a limit, give 0.95 with `at_most`, or 0.05 with `at_least`.
            proven: Whether the true mean or quantile must be shown to be within the limits. For
                a mean, that is a proof only if the metric has a bound on the side of each limit,
                and is otherwise called approximate.
            allow_missing: Whether episodes that should have the metric may lack it. Otherwise
                they fail a gate on the mean, and count as beyond the limits of a quantile. For
                a quantile, a simulation problem counts so either way.
            bounds: The least and the greatest value that the metric can take. Either may be None.

        Raises:
            GateFailed: If the policy does not meet the gate.
        """
        __tracebackhide__ = True
        with self._gating() as pool:
            given = read_bounds(bounds, name)
            self._record(gate_metric(pool, name, at_least, at_most, proven, allow_missing, given, quantile))

    def require_not_worse(
        self,
        *,
        tolerance: float | None = None,
        metric: str | None = None,
        optional: bool = False,
        bounds: tuple[float | None, float | None] | None = None,
    ) -> None:
        """Require that the policy is not significantly worse than the baseline.

        Without a tolerance, a pass does not show that the policy is as good.

        Args:
            tolerance: If given, the gate passes only when any loss is shown to be less than
                this. It is a rate from 0 to 1, or is in the metric's units.
            metric: The name of a metric to compare instead of success.
            optional: Whether the gate is skipped if there is no baseline.
            bounds: The least and the greatest value that the metric can take. Without both, a
                tolerance on a metric is called approximate.

        Raises:
            GateFailed: If the policy does not meet the gate.
        """
        __tracebackhide__ = True
        with self._gating():
            if tolerance is not None:
                check_tolerance(tolerance, metric)
            if metric is None and bounds is not None:
                raise PolicyEvalError("bounds are the values that a metric can take. Name it with metric=.")
            given = read_bounds(bounds, metric or "")
            self._require_comparison(WORSE, metric, tolerance, optional, given)

    def require_better(self, *, metric: str | None = None, optional: bool = False) -> None:
        """Require that the policy is significantly better than the baseline.

        Args:
            metric: The name of a metric to compare instead of success.
            optional: Whether the gate is skipped if there is no baseline.

        Raises:
            GateFailed: If the policy does not meet the gate.
        """
        __tracebackhide__ = True
        with self._gating():
            self._require_comparison(BETTER, metric, None, optional, Bounds())

    def _require_comparison(
        self, asked: str, metric: str | None, tolerance: float | None, optional: bool, bounds: Bounds
    ) -> None:
        __tracebackhide__ = True
        if optional and self.baseline is None:
            # Raising a skip here would drop the gates that follow in the same test.
            self._verdicts.append(NO_BASELINE)
        elif metric is None:
            self._record(gate_success(self._pool, asked, tolerance))
        else:
            self._record(gate_metric_comparison(self._pool, asked, metric, tolerance, bounds))

    @contextmanager
    def _gating(self) -> Iterator[EpisodePool]:
        """Record a gate that cannot be judged as failed, in case the test catches the error."""
        __tracebackhide__ = True
        try:
            yield self._checked_pool
        except PolicyEvalError as error:
            self._verdicts.append(Verdict(FAILED, f"The gate could not be judged: {error}"))
            raise

    def _record(self, verdict: Verdict) -> None:
        """Record a verdict, and raise `GateFailed` if it is a failure."""
        __tracebackhide__ = True
        if verdict.status == FAILED and self._pool.is_suite:
            verdict = verdict._replace(message=f"In {self.name}: {verdict.message}")
        self._verdicts.append(verdict)
        if verdict.status == FAILED:
            raise GateFailed(verdict.message)


class Evaluation(_Gated):
    """The results of one task in one split, and the gates on them.

    Attributes:
        name: The evaluation's name in reports.
    """

    @property
    def task(self) -> str:
        """The task's name."""
        return self._pool.plans[0].task

    @property
    def split(self) -> str | None:
        """The split's name, or None without splits."""
        return self._pool.plans[0].split

    @property
    def adversary(self) -> str | None:
        """The adversary's reference, or None without an adversary."""
        adversary = self._pool.plans[0].adversary
        if adversary is None:
            return None
        return adversary.label

    def sweep(
        self,
        name: str,
        values: Iterable[float | str] | None = None,
        *,
        episodes: int | None = None,
        others: str = "nominal",
    ) -> Sweep:
        """Run the same seeds at each of several values of one condition.

        These episodes never enter the evaluation's own results.

        Args:
            name: The condition.
            values: Its values, which may lie beyond its range. The default is 11 over the range, or all of a choice.
            episodes: The episodes at each value. The default is the evaluation's number.
            others: "nominal" holds the other conditions at their nominal values, and "sampled" draws them. Those
                that the run fixes keep their values either way.
        """
        __tracebackhide__ = True
        with self._gating() as pool:
            plan = pool.plans[0]
            if episodes is None:
                episodes = plan.episodes
            result = pool.source.sweep(plan, plan_sweep(plan.conditions, name, values, episodes, others))
        return Sweep(pool, result, Gating(self._gating, self._record))

    def search(self, *, budget: int = 4096, guide: str | None = None, regression: bool = False) -> Search:
        """Look for failures within the conditions' ranges, and shrink each to its cause.

        These episodes never enter the evaluation's own results. Conditions that the run fixes keep their values.

        Args:
            budget: The most episodes in which to look. Shrinking takes some thousands more for each failure.
            guide: A metric that has a direction, and is at its worst near a failure. The default is the least safety
                margin, if the task has margins.
            regression: Whether to look only for conditions under which the baseline succeeds and the policy fails.

        Raises:
            PolicyEvalError: If a simulation diverges.
        """
        __tracebackhide__ = True
        with self._gating() as pool:
            plan = pool.plans[0]
            if pool.role != POLICY:
                raise PolicyEvalError("only the policy can be searched. To search the baseline, run it as the policy.")
            result = pool.source.search(plan, plan_search(plan, budget, guide, regression))
        return Search(plan, result, Gating(self._gating, self._record))

    def _require_case(self, case: PinnedCase) -> None:
        __tracebackhide__ = True
        with self._gating() as pool:
            plan = pool.plans[0]
            self._record(gate_case(plan, pool.source.case(plan, case)))


class Suite(_Gated):
    """The pooled results of a marker's evaluations, and the gates on them.

    `episodes` holds one evaluation after another. A comparison's `improved` and `regressed` are
    indices into that list.

    Attributes:
        name: The suite's name in reports.
    """

    @cached_property
    def evaluations(self) -> Mapping[str, Evaluation]:
        """The suite's evaluations, by name."""
        evaluations = {}
        for plan in self._pool.plans:
            pool = replace(self._pool, name=plan.name, plans=[plan], is_suite=False)
            evaluations[plan.name] = Evaluation(pool, self._verdicts)
        return Lookup("evaluation", evaluations, self.name)

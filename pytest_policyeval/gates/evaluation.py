"""`evaluation` and `suite`: results, and the gates on them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Self

from pytest_policyeval.base.errors import GateFailed, PolicyEvalError
from pytest_policyeval.base.lookup import Named
from pytest_policyeval.base.validation import fraction
from pytest_policyeval.gates.comparison.metric import compare_on_metric, gate_metric_comparison
from pytest_policyeval.gates.comparison.success import check_tolerance, compare_on_success, gate_success
from pytest_policyeval.gates.metric.gate import gate_metric, metrics_of
from pytest_policyeval.results.certificate import Certificate
from pytest_policyeval.results.result import Comparison, Mean, Rate
from pytest_policyeval.schema.bounds import Bounds, read_bounds
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.stats.paired.mcnemar import BETTER, WORSE

from .pool import FAILED, SKIPPED, EpisodePool, Verdict
from .rate import SAFETY, SUCCESS, certificate_of, gate_precision, gate_rate


class _Gated:
    """The episodes of some evaluations, for one checkpoint. They are simulated when something first reads them."""

    def __init__(self, pool: EpisodePool, verdicts: list[Verdict]) -> None:
        self.name = pool.name
        self._pool = pool
        self._verdicts = verdicts

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.name} of {self._pool.label}>"

    @property
    def _confirmed(self) -> EpisodePool:
        for plan in self._pool.plans:
            self._pool.supply.confirm(plan)
        return self._pool

    @property
    def success(self) -> Rate:
        """How many episodes met every rule."""
        return self._confirmed.success

    @property
    def safe(self) -> Rate:
        """How many episodes never violated the task's safety margin."""
        if (safe := self._confirmed.result.safe) is None:
            raise self._pool.no_margins()
        return safe

    @property
    def certificate(self) -> Certificate:
        """How well the policy's value at the start foretold success."""
        return certificate_of(self._confirmed)

    @property
    def checks(self) -> Mapping[str, Rate]:
        """Check name -> how often it held, among the episodes in which a rule made it."""
        return Named("check", self._confirmed.result.checks, self._pool.label)

    @property
    def metrics(self) -> Mapping[str, Mean]:
        return metrics_of(self._confirmed)

    @cached_property
    def episodes(self) -> Sequence[EpisodeResult]:
        """A row for each episode, in order."""
        return self._confirmed.result.rows

    @cached_property
    def baseline(self) -> Self | None:
        return None if self._pool.baseline is None else type(self)(self._pool.baseline, self._verdicts)

    def compare(self, *, metric: str | None = None) -> Comparison:
        """Success, or a metric, against the baseline's on the same episodes."""
        if metric is None:
            return compare_on_success(self._confirmed)
        return compare_on_metric(self._confirmed, metric)

    def require_success(self, rate: float, *, proven: bool = False) -> None:
        """Gate: the observed success rate is at least `rate`, or with `proven`, its exact lower bound is."""
        __tracebackhide__ = True
        with self._gating() as pool:
            rate = fraction(rate, "require_success's argument")
            self._settle(gate_rate(pool, SUCCESS, rate, proven)._replace(rate=rate))

    def require_safe(self, rate: float, *, proven: bool = False) -> None:
        """Gate: the same for the safe rate."""
        __tracebackhide__ = True
        with self._gating() as pool:
            self._settle(gate_rate(pool, SAFETY, fraction(rate, "require_safe's argument"), proven))

    def require_precision(self, rate: float, *, proven: bool = False) -> None:
        """Gate: the same for the success rate of the episodes that the policy's value function certified."""
        __tracebackhide__ = True
        with self._gating() as pool:
            self._settle(gate_precision(pool, fraction(rate, "require_precision's argument"), proven))

    def require_metric(
        self,
        name: str,
        *,
        at_least: float | None = None,
        at_most: float | None = None,
        proven: bool = False,
        allow_missing: bool = False,
        bounds: tuple[float | None, float | None] | None = None,
    ) -> None:
        """Gate: the metric's mean is within the limits.

        Args:
            name: A built-in metric, or one that a rule recorded.
            at_least: The lowest mean that passes, in the metric's units.
            at_most: The highest mean that passes.
            proven: Whether the true mean must be shown to be within the limits. That is a proof only where the metric
                has a bound on the side of each limit, and is otherwise called approximate.
            allow_missing: Whether episodes that should have the metric may lack it.
            bounds: The least and the greatest value that the metric can take. Either may be None.
        """
        __tracebackhide__ = True
        with self._gating() as pool:
            given = read_bounds(bounds, name)
            self._settle(gate_metric(pool, name, at_least, at_most, proven, allow_missing, given))

    def require_not_worse(
        self,
        *,
        tolerance: float | None = None,
        metric: str | None = None,
        optional: bool = False,
        bounds: tuple[float | None, float | None] | None = None,
    ) -> None:
        """Gate: the policy is not clearly worse than the baseline, which is not the same as being as good.

        Args:
            tolerance: With it, the gate passes only when any loss is shown to be less than this. It is a rate, or in
                the metric's units.
            metric: What to compare instead of success.
            optional: Whether the gate is skipped where there is no baseline.
            bounds: The least and the greatest value that the metric can take. Without both, a tolerance on a metric
                is called approximate.
        """
        __tracebackhide__ = True
        with self._gating():
            if tolerance is not None:
                check_tolerance(tolerance, metric)
            if metric is None and bounds is not None:
                raise PolicyEvalError("bounds are the values that a metric can take. Name it with metric=.")
            self._require_comparison(WORSE, metric, tolerance, optional, read_bounds(bounds, metric or ""))

    def require_better(self, *, metric: str | None = None, optional: bool = False) -> None:
        """Gate: the policy is clearly better than the baseline."""
        __tracebackhide__ = True
        with self._gating():
            self._require_comparison(BETTER, metric, None, optional, Bounds())

    def _require_comparison(
        self, asked: str, metric: str | None, tolerance: float | None, optional: bool, bounds: Bounds
    ) -> None:
        __tracebackhide__ = True
        if optional and self.baseline is None:
            # Raising a skip here would drop the gates that follow in the same test.
            self._verdicts.append(Verdict(SKIPPED, "There is no baseline to compare with."))
        elif metric is None:
            self._settle(gate_success(self._pool, asked, tolerance))
        else:
            self._settle(gate_metric_comparison(self._pool, asked, metric, tolerance, bounds))

    @contextmanager
    def _gating(self) -> Iterator[EpisodePool]:
        """Note a gate that cannot be judged, in case the test catches the error."""
        __tracebackhide__ = True
        try:
            yield self._confirmed
        except PolicyEvalError as error:
            self._verdicts.append(Verdict(FAILED, f"The gate could not be judged: {error}"))
            raise

    def _settle(self, verdict: Verdict) -> None:
        __tracebackhide__ = True
        if verdict.status == FAILED and self._pool.is_suite:
            verdict = verdict._replace(message=f"In {self.name}: {verdict.message}")
        self._verdicts.append(verdict)
        if verdict.status == FAILED:
            raise GateFailed(verdict.message)


class Evaluation(_Gated):
    """One task in one split."""

    @property
    def task(self) -> str:
        return self._pool.plans[0].task

    @property
    def split(self) -> str | None:
        return self._pool.plans[0].split

    @property
    def adversary(self) -> str | None:
        """The adversary's reference."""
        adversary = self._pool.plans[0].adversary
        return None if adversary is None else adversary.label


class Suite(_Gated):
    """A marker's evaluations, pooled. `episodes` holds one evaluation after another, and a comparison's `improved` and
    `regressed` are places in that list."""

    @cached_property
    def evaluations(self) -> Mapping[str, Evaluation]:
        pools = (replace(self._pool, name=plan.name, plans=[plan], is_suite=False) for plan in self._pool.plans)
        return Named("evaluation", {pool.name: Evaluation(pool, self._verdicts) for pool in pools}, self.name)

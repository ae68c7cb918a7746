"""What `Evaluation.sweep` returns."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

from pytest_policyeval.base.errors import PolicyEvalError, some_choices
from pytest_policyeval.base.lookup import Lookup, UnknownName
from pytest_policyeval.base.validation import fraction, switch
from pytest_policyeval.gates.pool import NO_BASELINE, EpisodePool, Gating
from pytest_policyeval.results.result import Mean, Rate
from pytest_policyeval.results.sweeps.result import SweepResult
from pytest_policyeval.schema.conditions.base import Value
from pytest_policyeval.schema.conditions.sweep import EnvelopeRate, SweepPlan
from pytest_policyeval.schema.plan import POLICY

from .verdicts import gate_not_worse, gate_rate

_Found = TypeVar("_Found")


class Sweep:
    """One checkpoint's results at each swept value of a condition, and the gates on them.

    Attributes:
        name: The condition's name.
        values: The swept values. Numbers are in ascending order.
    """

    def __init__(self, pool: EpisodePool, result: SweepResult, gating: Gating) -> None:
        self.name = result.plan.name
        self.values = result.plan.values
        self._pool = pool
        self._result = result
        self._curve = result.curves[pool.role]
        self._gating = gating

    def __repr__(self) -> str:
        return f"<sweep of {self.name} in {self._pool.name} of {self._pool.label}>"

    @property
    def success(self) -> Mapping[Value, Rate]:
        """The rate of episodes that met every rule, by value."""
        self._refuse_without_rule()
        return _ByValue(self._result.plan, self._curve.success, "success rate")

    @cached_property
    def metrics(self) -> Mapping[str, Mapping[Value, Mean]]:
        """Each metric's mean, by name and then by value. A value at which no episode has the metric is left out."""
        means: dict[str, dict[Value, Mean]] = {}
        for value, result in self._curve.results.items():
            for name, mean in result.metrics.items():
                means.setdefault(name, {})[value] = mean
        by_name = {name: _ByValue(self._result.plan, each, name) for name, each in means.items()}
        return Lookup("metric", by_name, f"the sweep of {self.name}")

    @cached_property
    def baseline(self) -> "Sweep | None":
        """The baseline's results on the same episodes, or None without a baseline."""
        if self._pool.baseline is None:
            return None
        return Sweep(self._pool.baseline, self._result, self._gating)

    def envelope(self, rate: float, *, proven: bool = False) -> tuple[float, float] | None:
        """Return the ends of the unbroken run of values around nominal that reach a rate. This is not a gate.

        The run starts at the swept value nearest to nominal. Nothing is known between two swept values.

        Args:
            rate: The lowest success rate within the envelope, from 0 to 1.
            proven: Whether all values in it must be proven to reach `rate`, together.

        Returns:
            The least and the greatest value, in the condition's units, or None if the run is empty.
        """
        self._refuse_without_order("an envelope")
        return self._curve.envelope(self._asked(rate, proven, "envelope's argument"))

    def require_success(self, rate: float, *, within: tuple[float, float] | None = None, proven: bool = False) -> None:
        """Require a success rate of at least `rate` at every swept value.

        Args:
            rate: The lowest rate that passes, from 0 to 1.
            within: The least and the greatest value that are gated. Both must be swept values.
            proven: Whether each exact lower confidence bound must reach `rate`, and not only the observed rates.

        Raises:
            GateFailed: If the policy does not meet the gate.
        """
        __tracebackhide__ = True
        with self._gating.judging():
            values = self._values_within(within)
            asked = self._asked(rate, proven, "require_success's argument")
            self._gating.record(gate_rate(self._pool, self._result, asked, values))

    def require_not_worse(self, *, optional: bool = False) -> None:
        """Require that the policy is not significantly worse than the baseline, at any value or over them all.

        A pass does not show that the policy is as good.

        Args:
            optional: Whether the gate is skipped if there is no baseline.

        Raises:
            GateFailed: If the policy does not meet the gate.
        """
        __tracebackhide__ = True
        with self._gating.judging():
            if optional and self.baseline is None:
                self._gating.record(NO_BASELINE)
            else:
                self._gating.record(gate_not_worse(self._pool, self._result))

    def _asked(self, rate: object, proven: object, name: str) -> EnvelopeRate:
        """Check a rate, and have the reports give the envelope at it."""
        asked = EnvelopeRate(fraction(rate, name), switch(proven, "proven"))
        self._refuse_without_rule()
        if self._pool.role == POLICY:
            self._pool.source.report_envelope(self._result.evaluation, self._result.plan, asked)
        return asked

    def _values_within(self, within: object) -> Sequence[Value]:
        if within is None:
            return self.values
        self._refuse_without_order("within=")
        if not isinstance(within, tuple | list) or len(within) != 2:
            raise PolicyEvalError(f"within must be two swept values, as (low, high), not {within!r}.")
        indices = []
        for end in within:
            value = self._result.plan.find(end)
            if value is None:
                raise PolicyEvalError(
                    f"within ends at {end!r}, where {self.name} was not swept, so nothing is known there. "
                    f"Add it to the sweep's values, which are: {some_choices(self.values)}."
                )
            indices.append(self.values.index(value))
        first, last = indices
        if first > last:
            raise PolicyEvalError(f"within={within!r} holds no value. Give the lower end first.")
        return self.values[first : last + 1]

    def _refuse_without_rule(self) -> None:
        if not self._curve.success:
            raise self._pool.no_success_rule()

    def _refuse_without_order(self, what: str) -> None:
        if not self._result.plan.is_ordered:
            raise PolicyEvalError(
                f"the values of {self.name} are strings, which have no order, and {what} needs one. "
                "Sweep only the values that matter, and call require_success(rate)."
            )


class _ByValue(Mapping[Value, _Found]):
    """Results by swept value. A number finds its value also if it differs by rounding."""

    def __init__(self, plan: SweepPlan, found: Mapping[Value, _Found], what: str) -> None:
        self._plan = plan
        self._found = found
        self._what = what

    def __getitem__(self, value: Value) -> _Found:
        swept = self._plan.find(value)
        if swept is None or swept not in self._found:
            known = some_choices(list(self._found))
            raise UnknownName(f"the sweep of {self._plan.name} has no {self._what} at {value!r}. It has: {known}.")
        return self._found[swept]

    def __iter__(self) -> Iterator[Value]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    def __repr__(self) -> str:
        return repr(self._found)

"""`evaluation`: one task's results, and the gates on them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from ..records.errors import GateFailed, PolicyEvalError, choices
from ..records.limits import fraction
from ..records.plan import BASELINE, POLICY, EvaluationPlan
from ..records.rows import Row
from ..records.text import counted, episode_list, percent
from ..stats.paired import BETTER, FEWEST_PAIRS, WORSE
from .results import Comparison, Mean, Rate, Result, compare_success

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"

_Value = TypeVar("_Value")


class Verdict(NamedTuple):
    status: str
    message: str
    # The success rate that the gate required, if it was of that kind.
    rate: float | None = None


class Evaluation:
    """One task's episodes for one checkpoint. They are simulated when something first reads them."""

    def __init__(
        self,
        plan: EvaluationPlan,
        results: Callable[[EvaluationPlan, str], Result],
        verdicts: list[Verdict],
        siblings: Iterable[EvaluationPlan] = (),
        role: str = POLICY,
    ) -> None:
        self.name = plan.name
        self.task = plan.task
        self.split = plan.split
        self._plan = plan
        self._results = results
        self._verdicts = verdicts
        # The other evaluations under the same marker.
        self._siblings = siblings
        self._role = role
        self._label = plan.checkpoints[role].label

    def __repr__(self) -> str:
        return f"<evaluation {self.name} of {self._label}>"

    @property
    def _result(self) -> Result:
        return self._results(self._plan, self._role)

    @property
    def success(self) -> Rate:
        """How many episodes met every rule."""
        self._require_rules()
        assert self._result.success is not None
        return self._result.success

    @property
    def checks(self) -> Mapping[str, Rate]:
        """Check name -> how often it held, among the episodes in which a rule made it."""
        return _Named("check", self._result.checks)

    @property
    def metrics(self) -> Mapping[str, Mean]:
        return _Named("metric", self._result.metrics)

    @property
    def episodes(self) -> Sequence[Row]:
        """A row for each episode, in order."""
        return self._result.rows

    @cached_property
    def baseline(self) -> "Evaluation | None":
        if self._role == BASELINE or BASELINE not in self._plan.checkpoints:
            return None
        return Evaluation(self._plan, self._results, self._verdicts, role=BASELINE)

    def compare(self) -> Comparison:
        """Success against the baseline's, on the same episodes."""
        if self.baseline is None:
            raise PolicyEvalError(
                f"{self.name} has no baseline to compare with. Give one with --compare=old.pt, "
                "or let the gate skip without one with optional=True."
            )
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
        worst = [row.number for group in self._result.failure_groups for row in group.rows[:1]]
        others = sorted({row.number for row in self.episodes if not row.success}.difference(worst))
        self._fail(f"{message} Look at {episode_list(worst + others)}.", rate)

    def require_not_worse(self, *, optional: bool = False) -> None:
        """Gate: the policy is not clearly worse than the baseline. That is not the same as being as good."""
        __tracebackhide__ = True
        if (comparison := self._gated_comparison(optional)) is not None:
            (self._fail if comparison.verdict == WORSE else self._pass)(self._compared(comparison, WORSE))

    def require_better(self, *, optional: bool = False) -> None:
        """Gate: the policy is clearly better than the baseline."""
        __tracebackhide__ = True
        if (comparison := self._gated_comparison(optional)) is not None:
            (self._pass if comparison.verdict == BETTER else self._fail)(self._compared(comparison, BETTER))

    def _gated_comparison(self, optional: bool) -> Comparison | None:
        if optional and self.baseline is None:
            # Raising a skip here would drop the gates that follow in the same test.
            self._verdicts.append(Verdict(SKIPPED, "There is no baseline to compare with."))
            return None
        if self.baseline is not None and self._plan.episodes < FEWEST_PAIRS:
            raise PolicyEvalError(
                f"{counted(self._plan.episodes, 'episode')} can never show a difference, whatever happens in them. "
                f"A comparison needs at least {FEWEST_PAIRS}, and a useful one about 100."
            )
        comparison = self.compare()
        sides = ((plan, role) for plan in (self._plan, *self._siblings) for role in plan.checkpoints)
        if not any(row.success for plan, role in sides for row in self._results(plan, role).rows):
            raise PolicyEvalError(
                f"neither checkpoint succeeded in any episode of {self.name}, so the comparison could not have failed. "
                "Check the rules, and that the checkpoints were trained on this task."
            )
        return comparison

    def _compared(self, comparison: Comparison, asked: str) -> str:
        assert self.baseline is not None
        relation = comparison.verdict if comparison.verdict in (BETTER, WORSE) else f"not clearly {asked}"
        message = (
            f"{self._label} is {relation} than {self.baseline._label}: {self.success.count:,} against "
            f"{self.baseline.success.count:,} of {self.success.n:,}, {comparison}."
        )
        if comparison.regressed and comparison.verdict != BETTER:
            message += f" Regressed: {episode_list(comparison.regressed)}."
        return message

    def _require_rules(self) -> None:
        if not self._plan.rules:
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


class _Named(dict[str, _Value]):
    def __init__(self, what: str, values: Mapping[str, _Value]) -> None:
        super().__init__(values)
        self._what = what

    def __missing__(self, name: str) -> _Value:
        raise PolicyEvalError(f"the evaluation has no {self._what} {name!r}. It has: {choices(self)}.")

"""The gate of a bisection."""

from pytest_policyeval.results.choices import bisection_verdict
from pytest_policyeval.schema.choices import Bisection

from .evaluation import Evaluation
from .pool import FAILED, PASSED, Verdict


def require_no_fall(bisection: Bisection, evaluation: Evaluation) -> None:
    """Fail, as a gate on one of the run's evaluations, if a bisection found a bad checkpoint."""
    __tracebackhide__ = True
    evaluation._record(Verdict(FAILED if bisection.first_bad else PASSED, bisection_verdict(bisection)))

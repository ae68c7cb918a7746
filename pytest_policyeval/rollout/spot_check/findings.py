"""This module collects what the spot check found."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.schema.spot_checks import SpotCheck


class Leak(PolicyEvalError):
    """This error reports a proven leak. `what` says what was seen, and `cure` what to do."""

    def __init__(self, what: str, cure: str) -> None:
        super().__init__(f"the spot check found that {what} So the results cannot be trusted. {cure}")


@dataclass
class Findings:
    """Findings hold the outcome of each check by its name, and the notices for the report."""

    checks: dict[str, SpotCheck] = field(default_factory=dict)
    notices: list[Notice] = field(default_factory=list)
    # False if the task gave another episode for the same seed and actions, with no leak to explain it.
    task_repeats: bool = True

    def passed(self, name: str) -> None:
        """Note that a check found no leak."""
        self.checks[name] = SpotCheck(name)

    def skipped(self, why: str, *names: str) -> None:
        """Note the checks that have no outcome yet as skipped."""
        for name in names:
            self.checks.setdefault(name, SpotCheck(name, why))

    def inconclusive(self, text: str, *names: str) -> None:
        """Note that replays differ, for a reason that may or may not be a leak."""
        self.notices.append(Notice("not repeatable", f"{text} The spot check cannot tell that from a leak."))
        self.skipped("its replays differ", *names)

    @contextmanager
    def skipping_on_error(self, *names: str) -> Iterator[None]:
        """Skip these checks if the user's code raises.

        A replay does things that the evaluation does not, so such an error must not end the run.
        """
        try:
            yield
        except PolicyEvalError as error:
            if isinstance(error, Leak):
                # Errors cross processes as our own class.
                raise PolicyEvalError(str(error)) from None
            cause = _first_cause(error)
            if cause is not error and not isinstance(cause, Exception):
                raise
            self.skipped(f"a replay raised {type(cause).__name__} ({_first_line(cause)})", *names)


def _first_cause(error: BaseException) -> BaseException:
    while isinstance(error, PolicyEvalError) and error.__cause__ is not None:
        error = error.__cause__
    return error


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".")[:200]

"""What the spot check found, and its words for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.schema.spot_checks import SpotCheck


class Leak(PolicyEvalError):
    """State was shown to leak. `what` says what was seen, and `cure` what to do."""

    def __init__(self, what: str, cure: str) -> None:
        super().__init__(f"the spot check found that {what} So the results cannot be trusted. {cure}")


@dataclass
class Findings:
    checks: dict[str, SpotCheck] = field(default_factory=dict)
    notices: list[Notice] = field(default_factory=list)

    def held(self, name: str) -> None:
        self.checks[name] = SpotCheck(name)

    def not_made(self, why: str, *names: str) -> None:
        """Note the checks that have no outcome yet as not made."""
        for name in names:
            self.checks.setdefault(name, SpotCheck(name, why))

    def unproven(self, text: str, *names: str) -> None:
        self.notices.append(Notice("not repeatable", f"{text} The spot check cannot tell that from a leak."))
        self.not_made("its replays differ", *names)

    @contextmanager
    def trying(self, *names: str) -> Iterator[None]:
        """A replay does things that the evaluation does not, so an error of the user's code in it ends no run."""
        try:
            yield
        except PolicyEvalError as error:
            if isinstance(error, Leak):
                # Errors cross processes as our own class.
                raise PolicyEvalError(str(error)) from None
            cause = _first_cause(error)
            if cause is not error and not isinstance(cause, Exception):
                raise
            self.not_made(f"a replay raised {type(cause).__name__} ({_first_line(cause)})", *names)


def _first_cause(error: BaseException) -> BaseException:
    while isinstance(error, PolicyEvalError) and error.__cause__ is not None:
        error = error.__cause__
    return error


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".")[:200]

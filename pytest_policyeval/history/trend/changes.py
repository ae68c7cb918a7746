"""This module finds what changed in an evaluation from one run to the next, besides the policy."""

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.history.read_report import Side
from pytest_policyeval.history.stored.differences import Differences, Tested, differences_between
from pytest_policyeval.reports.write import REPORT

# These choose another sample of the same task. A pair of runs needs them equal, and a trend does not.
_SAMPLING = ("seed", "seed_offset", "batch")


def changes_between(before: Side, after: Side) -> Differences:
    """Return what differs in the task, its rules or its simulator, and what could not be checked."""
    try:
        return differences_between(_tested(before), _tested(after))
    except (KeyError, TypeError, AttributeError) as error:
        raise PolicyEvalError(
            f"the {REPORT} in {before.folder} or in {after.folder} is damaged in what {after.evaluation} tested "
            f"({error!r}). Restore it, or leave the folder out."
        ) from None


def _tested(side: Side) -> Tested:
    settings = {name: value for name, value in side.tested.items() if name not in _SAMPLING}
    return Tested(settings, side.conditions, side.run.versions)

"""The input checks and the wording that comparisons on success and on a metric share."""

from collections.abc import Sequence

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import counted, one_sided
from pytest_policyeval.gates.pool import FAILED, PASSED, EpisodePool, Pair, Verdict
from pytest_policyeval.results.comparison import NOT_PAIRED, Comparison
from pytest_policyeval.schema.significance import LEVEL, fewest_pairs
from pytest_policyeval.stats.paired.mcnemar import BETTER, WORSE


def baseline_of(pool: EpisodePool) -> EpisodePool:
    """Return the baseline's episodes, or raise an error if there is no baseline."""
    if pool.baseline is None:
        raise PolicyEvalError(
            f"{pool.name} has no baseline to compare with. Give one with --compare=old.pt, "
            "or let the gate skip without one with optional=True."
        )
    return pool.baseline


def gate_level(pool: EpisodePool, asked: str, tolerance: float | None) -> float:
    """Return the significance level that decides a gate.

    A gate that passes only on a significant result can always fail, so its level needs no
    correction for multiple comparisons.
    """
    if asked == BETTER or tolerance is not None:
        return LEVEL
    return pool.level


def refuse_too_few(pairs: int, qualifier: str, level: float) -> None:
    """Raise an error if no outcome of so few pairs could be significant.

    Args:
        pairs: The number of pairs.
        qualifier: Words that say which episodes were counted, with a space before them.
        level: The one-sided significance level.
    """
    if pairs < fewest_pairs(level):
        raise PolicyEvalError(
            f"{counted(pairs, 'episode')}{qualifier} can never show a difference{_at_level(level)}, "
            f"whatever happens in them. A comparison needs at least {fewest_pairs(level)}, "
            "and a useful one about 100."
        )


def refuse_copied_pairs(pool: EpisodePool, seen: Sequence[Pair], tolerance: float | None, level: float) -> None:
    """Raise an error if too many pairs are copies of each other for the gate to mean anything."""
    digests = [pair.digests for pair in seen]
    if tolerance is not None:
        pool.refuse_copies(digests)
    if pool.is_pooled:
        refuse_too_few(len(set(digests)), " that are not copies of each other", level)


def describe_comparison(pool: EpisodePool, asked: str, comparison: Comparison, totals: str) -> str:
    """Return the sentences that state a comparison. `totals` gives the two sides' own numbers."""
    how = relation(comparison.verdict, asked)
    claim = f"{pool.label} is {how} than {baseline_of(pool).label}"
    if WORSE in how:
        claim += _at_level(comparison.level)
    regressions = list_regressions(pool, comparison.verdict, comparison._regressions)
    description = f"{claim}: {totals}, {comparison}.{regressions}"
    if not comparison.paired:
        description += f" {NOT_PAIRED}"
    return description


def _at_level(level: float) -> str:
    """Name a level, with a space before it, unless it is the usual one."""
    if level == LEVEL:
        return ""
    return f" at this run's level of {one_sided(level)}"


def relation(verdict: str, asked: str) -> str:
    """Return the words that go between "is" and "than"."""
    if verdict in (BETTER, WORSE):
        return verdict
    return f"not clearly {asked}"


def list_regressions(pool: EpisodePool, verdict: str, regressed: Sequence[int]) -> str:
    """Name the episodes that regressed, with a space before them, unless the policy is better."""
    if not regressed or verdict == BETTER:
        return ""
    return f" Regressed: {pool.listed(regressed)}."


def tolerance_met(message: str, tolerance: str, *, paired: bool) -> Verdict:
    finding = f"Any loss was shown to be less than {tolerance}."
    if not paired:
        finding = f"Any loss seems to be less than {tolerance}. That is approximate, as the episodes were not paired."
    return Verdict(PASSED, f"{finding} {message}", note=finding)


def tolerance_not_met(verdict: str, message: str, tolerance: str, advice: str) -> Verdict:
    text = f"loss of {tolerance} or more has not been ruled out. {message} {advice}"
    if verdict == WORSE:
        return Verdict(FAILED, f"A {text}")
    return Verdict(FAILED, f"Undecided: a {text}")

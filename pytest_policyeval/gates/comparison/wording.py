"""The refusals and the wording that gates on success and gates on a metric share when they compare."""

from collections.abc import Sequence

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import counted, one_sided
from pytest_policyeval.gates.pool import FAILED, PASSED, EpisodePool, Pair, Verdict
from pytest_policyeval.results.result import Comparison
from pytest_policyeval.schema.significance import LEVEL, fewest_pairs
from pytest_policyeval.stats.paired.mcnemar import BETTER, WORSE


def baseline_of(pool: EpisodePool) -> EpisodePool:
    if pool.baseline is None:
        raise PolicyEvalError(
            f"{pool.name} has no baseline to compare with. Give one with --compare=old.pt, "
            "or let the gate skip without one with optional=True."
        )
    return pool.baseline


def gate_level(pool: EpisodePool, asked: str, tolerance: float | None) -> float:
    """Return the level that decides a gate. One that must show something can always fail, and shares nothing."""
    if asked == BETTER or tolerance is not None:
        return LEVEL
    return pool.level


def refuse_too_few(pairs: int, which: str, level: float) -> None:
    if pairs < fewest_pairs(level):
        shared = "" if level == LEVEL else f" at this run's level of {one_sided(level)}"
        raise PolicyEvalError(
            f"{counted(pairs, 'episode')}{which} can never show a difference{shared}, whatever happens in them. "
            f"A comparison needs at least {fewest_pairs(level)}, and a useful one about 100."
        )


def refuse_repeats(pool: EpisodePool, seen: Sequence[Pair], tolerance: float | None, level: float) -> None:
    pairs = [(each.row.digest, each.twin and each.twin.digest) for each in seen]
    if tolerance is not None:
        pool.refuse_copies(pairs)
    if pool.is_pooled:
        refuse_too_few(len(set(pairs)), " that are not copies of each other", level)


def stated(pool: EpisodePool, asked: str, comparison: Comparison, sides: str) -> str:
    how = relation(comparison.verdict, asked)
    level = ""
    if comparison.level != LEVEL and WORSE in how:
        level = f" at this run's level of {one_sided(comparison.level)}"
    message = f"{pool.label} is {how} than {baseline_of(pool).label}{level}: {sides}, {comparison}."
    return message + regressions(pool, comparison.verdict, comparison.regressed)


def relation(verdict: str, asked: str) -> str:
    return verdict if verdict in (BETTER, WORSE) else f"not clearly {asked}"


def regressions(pool: EpisodePool, verdict: str, regressed: Sequence[int]) -> str:
    return f" Regressed: {pool.listed(regressed)}." if regressed and verdict != BETTER else ""


def within(message: str, tolerance: str) -> Verdict:
    shown = f"Any loss was shown to be less than {tolerance}."
    return Verdict(PASSED, f"{shown} {message}", note=shown)


def beyond(verdict: str, message: str, tolerance: str, advice: str) -> Verdict:
    opening = "A" if verdict == WORSE else "Undecided: a"
    return Verdict(FAILED, f"{opening} loss of {tolerance} or more has not been ruled out. {message} {advice}")

"""The gate on how often one named check held."""

import math

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.formatting import counted
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.significance import LEVEL

from .pool import FAILED, EpisodePool, Verdict
from .rate import fixed_size_verdict


def gate_check(pool: EpisodePool, name: str, rate: float, proven: bool, allow_missing: bool) -> Verdict:
    """Judge a check's rate. The arguments are those of `Evaluation.require_check`."""
    result = pool.result
    if len(result.problems) == len(result.rows):
        return Verdict(FAILED, f"Every episode of {pool.label} had a simulation problem, so none has {name!r}.")
    if not isinstance(name, str) or name not in result.checks:
        raise PolicyEvalError(f"{pool.label} has no check {name!r}. It has: {choices(result.checks)}.")

    flags = [_flag(row, name, allow_missing) for row in result.rows]
    verdict = fixed_size_verdict(pool, f"The check {name!r} of {pool.label} held in", flags, rate, proven, LEVEL)
    lacking = sum(name not in row.checks and not row.problem for row in result.rows)
    remarks = ""
    if result.problems:
        remarks += f" The misses include {counted(len(result.problems), 'simulation problem')}."
    if lacking and allow_missing:
        remarks += f" That leaves out {counted(lacking, 'episode')} in which no rule made the check."
    elif lacking:
        remarks += (
            f" The misses include {counted(lacking, 'episode')} in which no rule made the check; "
            "allow_missing=True leaves those out."
        )
    return verdict._replace(message=verdict.message + remarks, note=(verdict.note + remarks).strip())


def _flag(row: EpisodeResult, name: str, allow_missing: bool) -> float:
    """Return 1 if the check held, 0 for a miss, or NaN if the episode does not count."""
    if name in row.checks:
        return float(row.checks[name])
    # No rule runs after a simulation problem. Leaving those episodes out would let a blow-up raise the rate.
    if allow_missing and not row.problem:
        return math.nan
    return 0.0

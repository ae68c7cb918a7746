"""What a reader must know before believing a report's numbers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_policyeval.base.formatting import counted, episode_list, one_sided
from pytest_policyeval.schema.diagnostics import NOT_CACHED
from pytest_policyeval.schema.episode_result import BROKEN_OBSERVATION
from pytest_policyeval.schema.plan import BASELINE, POLICY
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats.paired.mcnemar import NO_CLEAR_DIFFERENCE

from .comparison import why_approximate
from .cost import dollars_for, usage_by_model

if TYPE_CHECKING:
    from .summary import EvaluationSummary, Gated, SuiteSummary

_IF_A_READING = " If infinity is a valid reading, as from a range sensor that sees nothing, set allow_infinite=True."


def of_evaluation(evaluation: EvaluationSummary) -> list[Notice]:
    loaded = [notice for setup in evaluation.setup.policies.values() for notice in setup.notices]
    topics = (
        _from_batches,
        _about_device,
        _about_episodes,
        _about_pairs,
        _about_level,
        _about_cache,
        _about_prices,
        _about_recordings,
    )
    return list(dict.fromkeys([*loaded, *(notice for about in topics for notice in about(evaluation))]))


def of_suite(suite: SuiteSummary) -> list[Notice]:
    return [*_about_repeats(suite), *_about_approximation(suite), *_about_level(suite)]


def _about_repeats(suite: SuiteSummary) -> Iterator[Notice]:
    """Copies within one evaluation have that evaluation's notice."""
    distinct = suite.policy.distinct_episodes
    shared = len(suite.policy.rows) // len(suite.members)
    if distinct < sum(len({row.digest for row in each.policy.rows[:shared]}) for each in suite.members):
        yield Notice(
            "repeated episodes",
            f"The {len(suite.policy.rows):,} episodes of {suite.name} were {counted(distinct, 'distinct episode')}. "
            "Its tasks or splits repeat each other: check that reset reads sim.split.",
        )


def _about_approximation(suite: SuiteSummary) -> Iterator[Notice]:
    if suite.comparison and suite.comparison.approximate:
        yield Notice("approximate", why_approximate(suite.policy))


def _about_level(gated: Gated) -> Iterator[Notice]:
    comparison = gated.comparison
    if comparison is None or comparison.verdict != NO_CLEAR_DIFFERENCE:
        return
    if comparison.difference < 0 and comparison.p_value <= 2 * LEVEL:
        yield Notice(
            "worse alone",
            f"Tested alone, this would be worse than the baseline (p = {comparison.p_value:.2g}). The run's "
            f"comparisons share their false alarms, and at its level of {one_sided(gated.level)} it is not. "
            "To find out, run it alone with another --policy-seed.",
        )


def _from_batches(evaluation: EvaluationSummary) -> Iterator[Notice]:
    for surveys in evaluation.surveys.values():
        for survey in surveys:
            yield from survey.notices


def _about_device(evaluation: EvaluationSummary) -> Iterator[Notice]:
    if evaluation.setup.task.on_gpu:
        yield Notice(
            "not repeatable",
            "The task was simulated on a GPU, where a last bit can change between runs, workers and cards. The "
            "ranges hold, but another run or a replay may give other episodes.",
        )


def _about_episodes(evaluation: EvaluationSummary) -> Iterator[Notice]:
    for role, result in evaluation.results.items():
        if result.problems:
            cause = Counter(row.problem for row in result.problems).most_common(1)[0][0]
            cure = _IF_A_READING if cause == BROKEN_OBSERVATION and not evaluation.plan.allow_infinite else ""
            yield Notice(
                "simulation problems",
                f"{evaluation.label(role)} had a simulation problem in {len(result.problems):,} of "
                f"{counted(evaluation.episodes, 'episode')}, counted as failures. In most, {cause}. "
                f"See {episode_list([row.number for row in result.problems])}.{cure}",
            )
        if result.distinct_episodes < evaluation.episodes:
            yield Notice(
                "repeated episodes",
                f"The {evaluation.episodes:,} episodes of {evaluation.label(role)} were "
                f"{counted(result.distinct_episodes, 'distinct episode')}. If the task ignores its seed, the "
                "ranges below are too narrow: draw each start from sim.rng, or give GymTask a reset function.",
            )


def _about_cache(evaluation: EvaluationSummary) -> Iterator[Notice]:
    for surveys in evaluation.surveys.values():
        yield from (Notice(NOT_CACHED, survey.not_cached) for survey in surveys if survey.not_cached)


def _about_prices(evaluation: EvaluationSummary) -> Iterator[Notice]:
    for role, surveys in evaluation.surveys.items() if evaluation.prices else ():
        for model, used in usage_by_model(surveys).items():
            if dollars_for(used, evaluation.prices.get(model)) is None:
                yield Notice(
                    "no price",
                    f"The price table has no model {model!r}, so the cost of {evaluation.label(role)} is not known.",
                )


def _about_recordings(evaluation: EvaluationSummary) -> Iterator[Notice]:
    missing: dict[tuple[str, str], list[int]] = {}
    for each in evaluation.unrecorded:
        missing.setdefault((each.role, each.why), []).append(each.episode)
    for (role, why), numbers in missing.items():
        yield Notice(
            "not recorded", f"{evaluation.label(role)} was not recorded in {episode_list(sorted(numbers))}: {why}"
        )


def _about_pairs(evaluation: EvaluationSummary) -> Iterator[Notice]:
    if evaluation.baseline is None:
        return
    pairs = list(zip(evaluation.policy.rows, evaluation.baseline.rows, strict=True))
    if different := [new.number for new, old in pairs if new.start != old.start]:
        yield Notice(
            "different starts",
            f"The two checkpoints started {len(different):,} of {counted(len(pairs), 'episode')} from different "
            "states, so those are not true pairs. The task draws from an unseeded generator, or keeps state "
            f"between episodes. See {episode_list(different)}.",
        )
    new, old = (evaluation.plan.checkpoints[role] for role in (POLICY, BASELINE))
    files = [evaluation.setup.policies[role].files.values() for role in (POLICY, BASELINE)]
    same_files = new.sha256 and (replace(new, reference=old.reference), [*files[0]]) == (old, [*files[1]])
    same_episodes = all((new.digest, new.checks) == (old.digest, old.checks) for new, old in pairs)
    if same_files or same_episodes:
        how = "are the same checkpoint" if same_files else "acted alike in every episode, like the same checkpoint"
        yield Notice("same checkpoint", f"{new.label} and {old.label} {how}, so comparing them shows nothing.")

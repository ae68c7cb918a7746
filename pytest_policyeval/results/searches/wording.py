"""What gates and reports say of a search and its cases."""

from collections.abc import Mapping, Sequence

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.results.result import Rate, rate_of
from pytest_policyeval.schema.conditions.base import Condition, Value, exact_text, value_text
from pytest_policyeval.schema.episode_result import SIMULATION_PROBLEM, EpisodeResult
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.schema.searches import FoundCase, SearchResult, Tally

# A shrunk value is shown exactly. One that was drawn has more characters than this, and is rounded.
_LONGEST_EXACT = 10


def rate_of_failure(tally: Tally) -> Rate:
    """Return how often the policy failed. Copies would make a confidence interval too narrow, so they have none."""
    return rate_of(tally.failed, tally.episodes, stopped=tally.distinct < tally.episodes)


def missed_checks(row: EpisodeResult) -> tuple[str, ...]:
    return row.missed or (SIMULATION_PROBLEM,)


def how_it_failed(row: EpisodeResult) -> str:
    """Return a phrase such as "fell after 85 steps, and missed stayed up"."""
    steps = counted(row.steps, "step")
    if row.problem:
        return f"{row.problem} after {steps}"
    return f"{row.ending} after {steps}, and missed {_listed([repr(name) for name in row.missed])}"


def conditions_text(plan: EvaluationPlan, conditions: Mapping[str, Value]) -> str:
    """Return a phrase such as "push = 95 N and friction = 0.55 (all else nominal)"."""
    settings = []
    for name, condition in plan.conditions.items():
        if conditions[name] != condition.nominal:
            settings.append(f"{name} = {_exactly(condition, conditions[name])}")
    if not settings:
        return "all conditions nominal"
    if len(settings) == len(plan.conditions):
        return _listed(settings)
    return f"{_listed(settings)} (all else nominal)"


def _exactly(condition: Condition, value: Value) -> str:
    """Return a value with its unit, and with all its digits unless they are many."""
    exact = exact_text(value)
    if exact == value_text(value) or len(exact) > _LONGEST_EXACT:
        return condition.text(value)
    return f"{exact} {condition.unit}".rstrip()


def case_headline(plan: EvaluationPlan, case: FoundCase) -> str:
    """Return what follows the policy's name in a sentence about a case."""
    tally = case.tally
    conditions = conditions_text(plan, case.conditions)
    fresh = f"{tally.failed:,} of {tally.episodes:,} fresh seeds{_baseline(tally)}"
    if not case.is_rare:
        return f"fails with {conditions}: {fresh}"
    return f"fails on seed {case.example.row.seed} with {conditions}, where it fails on {fresh}"


def case_details(plan: EvaluationPlan, case: FoundCase) -> list[str]:
    """Return the lines that follow a case's headline."""
    row = case.example.row
    lines = [_causes(plan, case), f"seed {row.seed}: {how_it_failed(row)}"]
    if not case.repeats:
        line = "that seed went otherwise when it ran again, so it depends on other episodes or on unseeded draws"
        if not case.seeds:
            line += ", and cannot be pinned"
        lines.append(line)
    return lines


def _causes(plan: EvaluationPlan, case: FoundCase) -> str:
    """Return what is known of why a case fails."""
    if case.causes:
        parts = [f"without the {name}: {_count(tally)}" for name, tally in case.without.items()]
        return "; ".join(parts)
    if case.is_rare and not case.repeats:
        return "no condition was shown to be a cause"
    is_nominal = all(case.conditions[name] == condition.nominal for name, condition in plan.varied.items())
    if not is_nominal:
        return "it depends on its seed: that seed succeeds at nominal values, but no condition was shown to be a cause"
    if case.tally.failed == case.tally.episodes:
        return "it depends on no searched condition"
    return "it depends on its seed, and on no searched condition"


def what_was_found(plan: EvaluationPlan, result: SearchResult) -> str:
    """Return a search's outcome, in words that follow "found"."""
    if result.found_after is None:
        return nothing_found(plan, result)
    what = "a regression" if result.plan.regression else "a failure"
    first = f"{what} after {counted(result.found_after, 'episode')}"
    scope = f"{counted(len(result.cases), 'case')} in the {result.looked:,} that it tried{_guided(result)}"
    return f"{first}, and {scope}. It simulated {result.episodes:,} in all, and none is in a rate."


def nothing_found(plan: EvaluationPlan, result: SearchResult) -> str:
    """Return how far a search looked in vain, in words that follow "found"."""
    ranges = [f"{name} {condition.range_text()}" for name, condition in plan.varied.items()]
    ranges += [f"{name} fixed at {plan.conditions[name].text(value)}" for name, value in plan.fixed.items()]
    scope = f"in {counted(result.looked, 'episode')} within {_listed(ranges)}{_guided(result)}"
    caveat = "That proves no rate: a rarer one may remain."
    if not result.plan.regression:
        return f"no failure {scope}. {caveat}"
    text = f"no regression that it could confirm {scope}."
    if result.unconfirmed:
        text += (
            f" Only the baseline solved {result.unconfirmed:,} of them, but fresh seeds did not bear out those that "
            "it ran again."
        )
    return f"{text} {caveat} Where both fail, it does not count."


def _guided(result: SearchResult) -> str:
    if result.guide is None:
        return ", with no guide"
    return f", guided by {result.guide}"


def _count(tally: Tally) -> str:
    return f"{tally.failed:,} of {tally.episodes:,}{_baseline(tally)}"


def _baseline(tally: Tally) -> str:
    if tally.baseline_failed is None:
        return ""
    return f" (the baseline: {tally.baseline_failed:,})"


def _listed(phrases: Sequence[str]) -> str:
    *first, last = phrases
    if not first:
        return last
    return f"{', '.join(first)} and {last}"

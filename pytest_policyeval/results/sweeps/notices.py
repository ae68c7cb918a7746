"""What a reader must know before believing a sweep."""

from collections import Counter
from collections.abc import Iterator

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.results.notices import about_bank
from pytest_policyeval.schema.setup import Bank, Notice

from .result import SweepResult
from .wording import listed, title


def about_sweep(sweep: SweepResult, bank: Bank | None) -> Iterator[Notice]:
    """Warn of what an evaluation's notices would: simulation problems, copies, stored starts and unpaired sides."""
    opening = f"In the sweep of {title(sweep)}"
    for role in sweep.curves:
        yield from _about_problems(sweep, role, opening)
        yield from _about_copies(sweep, role, opening)
    # With the evaluation's own number of episodes, its own notice says the same.
    if sweep.plan.episodes != sweep.evaluation.episodes:
        for notice in about_bank(bank, sweep.plan.episodes):
            yield Notice(notice.kind, f"{opening}, at each value: {notice.text}")
    if sweep.comparison and not sweep.comparison.paired:
        yield Notice(
            "different starts",
            f"{opening}, the two checkpoints did not meet the same world in every episode, so the comparison is not "
            "paired. The task draws from an unseeded generator, or keeps state between episodes.",
        )


def _about_problems(sweep: SweepResult, role: str, opening: str) -> Iterator[Notice]:
    problems = {value: result.problems for value, result in sweep.curves[role].results.items() if result.problems}
    if not problems:
        return
    causes = Counter(row.problem for rows in problems.values() for row in rows)
    main_cause, _ = causes.most_common(1)[0]
    yield Notice(
        "simulation problems",
        f"{opening}, {sweep.label(role)} had a simulation problem in {counted(causes.total(), 'episode')}, at "
        f"{listed(sweep, problems)}, counted as failures. In most, {main_cause}.",
    )


def _about_copies(sweep: SweepResult, role: str, opening: str) -> Iterator[Notice]:
    episodes = sweep.plan.episodes
    results = sweep.curves[role].results
    distinct = {value: each.distinct_episodes for value, each in results.items() if each.distinct_episodes < episodes}
    if distinct:
        yield Notice(
            "repeated episodes",
            f"{opening}, the {episodes:,} episodes of {sweep.label(role)} at {listed(sweep, distinct)} were as few as "
            f"{counted(min(distinct.values()), 'distinct episode')}. The confidence intervals there are too narrow, "
            "and copies prove nothing: give each episode a start of its own.",
        )

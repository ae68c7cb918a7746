"""The messages of `--policy-verify`. Each says what was seen, and how to fix it."""

from collections.abc import Hashable, Sequence

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.rollout.job import Job
from pytest_policyeval.tasks.leak_cures import POLICY_FORGETS, POLICY_SEPARATES, cures_for

from .observers import RULE, START, TASK, VALUE, Divergence


def not_repeatable(job: Job, divergence: Divergence) -> str:
    """Describe an episode that differed when it was run again."""
    episode = f"episode {divergence.episode}"
    if divergence.culprit == RULE:
        return (
            f"{episode} went the same way twice, and got other checks or metrics. "
            "Have rules and signals read only their own episode, and keep nothing between calls."
        )
    if divergence.culprit in (START, TASK):
        cures = cures_for(job.task)
        given = "seed" if divergence.culprit == START else "start and actions"
        return (
            f"{episode} {_how_episode_differed(divergence)} when it was run again with the same {given}, "
            "so the task keeps state across resets or has a generator that is not seeded. "
            f"{cures.forget} {cures.seed}"
        )
    return (
        f"{_how_output_differed(job, divergence)} when it was run again with the same observations, "
        f"so it keeps state across episodes or has a generator that is not seeded. {POLICY_FORGETS}"
    )


def episodes_interact(job: Job, divergence: Divergence) -> str:
    """Describe an episode that depends on the others in its batch."""
    return (
        f"episode {divergence.episode} {_how_episode_differed(divergence)} when half of its batch "
        f"was not running, so the task lets episodes affect each other. {cures_for(job.task).separate}"
    )


def rows_mixed(job: Job, divergence: Divergence) -> str:
    """Describe a player whose output for one row depends on other rows."""
    return (
        f"{_how_output_differed(job, divergence)} when only other episodes' observations were changed, "
        f"so it mixes the rows of a batch. {POLICY_SEPARATES}"
    )


def repeated_starts(job: Job, starts: Sequence[Hashable]) -> str:
    """Describe a task whose episodes are mostly copies."""
    distinct = counted(len(set(starts)), "distinct start")
    return (
        f"the first {len(starts):,} episodes have {distinct}, and copies make every "
        f"confidence interval too narrow. {cures_for(job.task).seed}"
    )


def too_easy(job: Job, solved: int, episodes: int) -> str:
    """Describe a task that doing nothing solves."""
    if job.rules:
        cure = "Add a check that only a working policy passes"
    else:
        cure = "Give the margins a target to reach"
    return (
        f"doing nothing succeeded in {solved:,} of the first {counted(episodes, 'episode')}, "
        f"so success says little of a policy. {cure}, or start episodes further from success."
    )


def _how_episode_differed(divergence: Divergence) -> str:
    if divergence.culprit == START:
        return "started differently"
    if divergence.culprit == RULE:
        return "got other checks or metrics"
    return f"took another course at step {divergence.step}"


def _how_output_differed(job: Job, divergence: Divergence) -> str:
    if divergence.step == VALUE:
        output = "value"
    else:
        output = f"action at step {divergence.step}"
    label = job.plan.players[divergence.culprit].label
    return f"the {divergence.culprit} {label} gave another {output} of episode {divergence.episode}"

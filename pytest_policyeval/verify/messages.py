"""What `--policy-verify` says of a fault: what it saw, and the cure."""

from collections.abc import Hashable, Sequence

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.rollout.job import Job
from pytest_policyeval.tasks.leak_cures import POLICY_FORGETS, POLICY_SEPARATES, cures_for

from .trials import RULE, START, TASK, VALUE, Divergence


def _answer(job: Job, departure: Divergence) -> str:
    what = "value" if departure.step == VALUE else f"action at step {departure.step}"
    player = f"{departure.culprit} {job.plan.players[departure.culprit].label}"
    return f"the {player} gave another {what} of episode {departure.episode}"


def unrepeated(job: Job, departure: Divergence) -> str:
    cures, episode = cures_for(job.task), f"episode {departure.episode}"
    if departure.culprit == RULE:
        return (
            f"{episode} went the same way twice, and got other checks or metrics. "
            "Have rules and signals read only their own episode, and keep nothing between calls."
        )
    if departure.culprit in (START, TASK):
        how = "started differently" if departure.culprit == START else f"took another course at step {departure.step}"
        given = "seed" if departure.culprit == START else "start and actions"
        return (
            f"{episode} {how} when it was run again with the same {given}, so the task keeps state across resets or "
            f"has a generator that is not seeded. {cures.forget} {cures.seed}"
        )
    return (
        f"{_answer(job, departure)} when it was run again with the same observations, so it keeps state across "
        f"episodes or has a generator that is not seeded. {POLICY_FORGETS}"
    )


def entangled(job: Job, departure: Divergence) -> str:
    how = {START: "started differently", RULE: "got other checks or metrics"}.get(
        departure.culprit, f"took another course at step {departure.step}"
    )
    return (
        f"episode {departure.episode} {how} when half of its batch was not running, so the task lets episodes affect "
        f"each other. {cures_for(job.task).separate}"
    )


def mixed(job: Job, departure: Divergence) -> str:
    return (
        f"{_answer(job, departure)} when only other episodes' observations were changed, so it mixes the rows of a "
        f"batch. {POLICY_SEPARATES}"
    )


def copies(job: Job, starts: Sequence[Hashable]) -> str:
    return (
        f"the first {len(starts):,} episodes have {counted(len(set(starts)), 'distinct start')}, and copies make every "
        f"range too narrow. {cures_for(job.task).seed}"
    )


def too_easy(job: Job, solved: int, episodes: int) -> str:
    cure = "Add a check that only a working policy passes" if job.rules else "Give the margins a target to reach"
    return (
        f"doing nothing succeeded in {solved:,} of the first {counted(episodes, 'episode')}, so success says little "
        f"of a policy. {cure}, or start episodes further from success."
    )

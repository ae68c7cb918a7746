"""What `--policy-verify` says of a fault: what it saw, and the cure."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ..records.text import counted
from ..tasks.gym_task import GymTask
from ..tasks.tensor_task import TensorTask
from .runner import Job
from .verify_trials import RULE, START, TASK, VALUE, Departure


class _Cures(NamedTuple):
    seed: str
    forget: str
    separate: str = ""


_MUJOCO = _Cures(
    "Draw every random number from sim.rng, which has a row for each episode.",
    "Keep state on self and set it in reset(), never in a module or a class.",
    "Look for a mean, a max or an any() over the batch's axis, or an index such as [0] on it.",
)
_GYMNASIUM = _Cures(
    "Have reset() call super().reset(seed=seed) and draw from self.np_random, or give GymTask a reset function.",
    "Keep state on the environment, never in a module or a class.",
    "Give each environment its own state, simulator and generator, not those of a module or a class.",
)
_TENSOR = _Cures(
    "Have the factory seed the environment with the seed that it is given.",
    "Have the factory make a new environment, or clear all of the old one's state.",
)


def _cures(job: Job) -> _Cures:
    return _GYMNASIUM if isinstance(job.task, GymTask) else _TENSOR if isinstance(job.task, TensorTask) else _MUJOCO


def _answer(job: Job, departure: Departure) -> str:
    what = "value" if departure.step == VALUE else f"action at step {departure.step}"
    player = f"{departure.culprit} {job.plan.players[departure.culprit].label}"
    return f"the {player} gave another {what} of episode {departure.episode}"


def unrepeated(job: Job, departure: Departure) -> str:
    cures, episode = _cures(job), f"episode {departure.episode}"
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
        "episodes or has a generator that is not seeded. Give it a reset(seeds) that clears its state and seeds its "
        "generators, or wrap it in PerEpisode."
    )


def entangled(job: Job, departure: Departure) -> str:
    how = {START: "started differently", RULE: "got other checks or metrics"}.get(
        departure.culprit, f"took another course at step {departure.step}"
    )
    return (
        f"episode {departure.episode} {how} when half of its batch was not running, so the task lets episodes affect "
        f"each other. {_cures(job).separate}"
    )


def mixed(job: Job, departure: Departure) -> str:
    return (
        f"{_answer(job, departure)} when only other episodes' observations were changed, so it mixes the rows of a "
        "batch. Look for statistics over axis 0, an index such as [0] on it, or a recurrent layer that takes the batch "
        "for time. Wrap a policy that is written for one episode in PerEpisode."
    )


def copies(job: Job, starts: Sequence[Hashable]) -> str:
    return (
        f"the first {len(starts):,} episodes have {counted(len(set(starts)), 'distinct start')}, and copies make every "
        f"range too narrow. {_cures(job).seed}"
    )


def too_easy(job: Job, solved: int, episodes: int) -> str:
    cure = "Add a check that only a working policy passes" if job.rules else "Give the margins a target to reach"
    return (
        f"doing nothing succeeded in {solved:,} of the first {counted(episodes, 'episode')}, so success says little "
        f"of a policy. {cure}, or start episodes further from success."
    )

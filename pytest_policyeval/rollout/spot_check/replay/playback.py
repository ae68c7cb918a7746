"""This module runs the task again with logged actions.

No policy takes part, so any difference comes from the task.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pytest_policyeval.arrays.action_spaces import ActionSpace
from pytest_policyeval.arrays.trees import Mask, Tree, zeroed
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.policies.calling.protocol import RowPolicy
from pytest_policyeval.rollout.batch.base import Observer
from pytest_policyeval.rollout.loop import batch_seed, repeatable, roll_out
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.tasks.protocol import Simulation, Task

from .generator_states import fingerprint, global_generators
from .logs import EpisodeLog, PlayerLog
from .snapshot import Snapshot


class _LoggedPolicy(RowPolicy):
    """This policy repeats logged actions, with zeros in the `idle` rows."""

    def __init__(self, actions: Sequence[Tree], idle: Mask) -> None:
        self._actions = actions
        self._idle = idle

    def reset(self, seeds: Sequence[int]) -> None:
        self._left = iter(self._actions)

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        return zeroed(next(self._left), self._idle)


class _GeneratorObserver(Observer):
    """This observer notes the global generators as the first step begins."""

    at_first_step: list[str] | None = None

    def asked(self, action: Tree, disturbance: Tree | None) -> None:
        self.at_first_step = self.at_first_step or fingerprint(global_generators())


class PlaybackResult(NamedTuple):
    episode_log: EpisodeLog
    # Whether the task drew from a generator that its episodes share.
    shares_generator: bool


@dataclass(frozen=True)
class Playback:
    """A playback replays the task of one logged batch."""

    plan: EvaluationPlan
    # Its `clip` says what the logged batch did.
    spec: BatchSpec
    task: Task
    simulation: Simulation
    player_log: PlayerLog
    # The task before the logged batch.
    before: Snapshot

    def play(self, rows: Sequence[int], steps: int, *, alone: bool, clip: bool | None = None) -> PlaybackResult:
        """Follow `rows` for at most `steps` steps. With `alone`, the batch's other episodes do not run."""
        plan, spec = self.plan, self.spec
        if clip is not None:
            spec = replace(spec, clip=clip)
        steps = min(steps, len(self.player_log.actions))
        simulation = self.simulation
        episode_log = EpisodeLog(rows, steps)
        draws = _GeneratorObserver()
        only = None
        idle = np.zeros(plan.batch, bool)
        if alone:
            only = [spec.numbers[row] for row in rows]
            # The other rows get zeros for actions too, so that a sum over the batch shows.
            idle = ~np.isin(np.arange(plan.batch), rows)
        policy = self._driver([each.action for each in self.player_log.actions], simulation.actions, idle)
        adversary = None
        if plan.adversary is not None and simulation.disturbances is not None:
            adversary = self._driver(
                [each.disturbance for each in self.player_log.actions], simulation.disturbances, idle
            )
        self.before.restore_generators()
        own = fingerprint(self.before.generators)
        with repeatable(batch_seed(self.spec)):
            episodes = roll_out(plan, spec, simulation, policy, _ignore, [episode_log, draws], only, adversary, steps)
            episode_log.read_signals(episodes, plan.batch)
            drew_globally = draws.at_first_step not in (None, fingerprint(global_generators()))
        return PlaybackResult(episode_log, drew_globally or fingerprint(self.before.generators) != own)

    def _driver(self, actions: Sequence[Tree], space: ActionSpace, idle: Mask) -> Driver:
        return Driver(_LoggedPolicy(actions, idle), self.task, space, chunk=None, sampled=False)


def _ignore(fraction: float) -> None:
    pass

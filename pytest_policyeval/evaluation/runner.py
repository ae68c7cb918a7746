"""Turns the shards of one evaluation into rows, in this process."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from ..policies.checkpoint_file import LoadSettings
from ..policies.driver import Driver
from ..policies.loading import Load, open_policy
from ..policies.sources import Source
from ..records.errors import blaming
from ..records.plan import POLICY, EvaluationPlan, Shard
from ..records.rows import Row
from ..records.setup import Setup
from ..rollout.episode import Episode
from ..rollout.judge import Rule, judge, refuse_optimized_python
from ..rollout.loop import Heartbeat, batch_seed, repeatable, roll_out
from ..tasks.generators import seed_globals
from ..tasks.opening import open_simulation
from ..tasks.simulation import Task
from ..tasks.trees import Mask, Tree, shapes


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Job:
    """A plan, with the live objects that it names."""

    plan: EvaluationPlan
    task: Task
    sources: Mapping[str, Source]
    rules: Sequence[Rule]
    settings: LoadSettings
    threads: int
    load: Load | None = None


class Runner:
    """Builds the task and loads both sides at once, so that a bad checkpoint stops the run before any rollout."""

    def __init__(self, job: Job) -> None:
        refuse_optimized_python()
        self._job = job
        self._simulation = open_simulation(job.task, job.plan.batch, job.threads, job.plan.split)
        self._drivers: dict[str, Driver] = {}
        setups = {}
        with ExitStack() as undo:
            undo.callback(self.close)
            for role, source in job.sources.items():
                self._drivers[role], setups[role] = open_policy(
                    source, job.task, self._simulation, job.settings, job.load
                )
            undo.pop_all()
        self._untried = [role for role, source in job.sources.items() if source.path is not None]
        self.setup = Setup(self._simulation.setup, setups)

    def run(self, shard: Shard, heartbeat: Heartbeat) -> list[Row]:
        plan = self._job.plan
        seed = batch_seed(plan, shard)
        with repeatable(seed):
            try_others = partial(self._try_other_checkpoints, shard)
            episodes = roll_out(plan, shard, self._simulation, self._drivers[shard.role], heartbeat, try_others)
            seed_globals(seed)
            return [judge(episode, self._job.rules) for episode in episodes]

    def _try_other_checkpoints(self, shard: Shard, observation: Tree, live: Mask) -> None:
        """One step's worth, on the first observation that there is, so that a misfit shows before any rollout."""
        plan = self._job.plan
        others, self._untried = [role for role in self._untried if role != shard.role], []
        for role in others if live.any() else ():
            doing = (
                f"the {role} {plan.checkpoints[role].label} broke, given observations of shape {shapes(observation)}"
            )
            with blaming(doing), self._drivers[role].running():
                self._drivers[role].reset(plan.seeds(shard))
                self._drivers[role].act(observation, live)

    def replay(self, number: int, heartbeat: Heartbeat) -> Episode:
        """One of the policy's episodes, from a new run of its whole batch. It can be read until the next run."""
        plan = self._job.plan
        shard = Shard(plan.name, POLICY, number // plan.batch)
        with repeatable(batch_seed(plan, shard)):
            return roll_out(plan, shard, self._simulation, self._drivers[POLICY], heartbeat)[number % plan.batch]

    def close(self) -> None:
        for driver in self._drivers.values():
            driver.close()
        with blaming(f"the task {self._job.plan.task} could not be closed"):
            self._simulation.close()

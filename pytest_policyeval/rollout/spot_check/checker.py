"""Tapes a side's first batch, and then runs each check that can be made on it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING

from pytest_policyeval.base.validation import MAX_STEPS_WITHOUT_LIMIT
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.policies.calling.state.reach import Reach, is_environment
from pytest_policyeval.rollout.batch.base import Observer
from pytest_policyeval.rollout.episode import Episode
from pytest_policyeval.rollout.loop import clips_actions
from pytest_policyeval.rollout.spot_check.replay.playback import Playback
from pytest_policyeval.rollout.spot_check.replay.snapshot import Snapshot
from pytest_policyeval.rollout.spot_check.replay.tape import Course, Tape
from pytest_policyeval.schema.diagnostics import BatchDiagnostics
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import ADVERSARY, Shard
from pytest_policyeval.schema.spot_checks import POLICY_BATCHES, POLICY_ROWS, TASK_BATCHES, TASK_ROWS
from pytest_policyeval.tasks.gymnasium.task import GymTask
from pytest_policyeval.tasks.protocol import Simulation

from .budget import Budget
from .clip_check import notice_of_clipping
from .findings import Findings
from .policy_check import PolicyCheck
from .task_check import TaskCheck

if TYPE_CHECKING:
    from pytest_policyeval.rollout.runner import Runner

ON_GPU = "the task runs on a GPU, which need not repeat itself"


class SpotChecker:
    """Make it right before the batch, and give the rollout its `observers`."""

    def __init__(self, runner: "Runner", shard: Shard) -> None:
        self._runner, self._shard = runner, shard
        job, simulation = runner.job, runner.simulation
        self._budget = Budget(job.plan, pays_by_row=isinstance(job.task, GymTask))
        self._drivers = {role: runner.drivers[role] for role in (shard.role, ADVERSARY) if role in runner.drivers}
        longest = simulation.setup.max_steps or MAX_STEPS_WITHOUT_LIMIT
        task_steps = 0 if simulation.setup.on_gpu else self._budget.task_steps(longest) or longest
        self._tape = Tape(self._budget.policy_steps(longest), task_steps)
        self._course = Course(self._budget.rows(len(job.plan.numbers(shard))), task_steps)
        self._players_before, self._task_before = self._snapshots()

    @property
    def observers(self) -> list[Observer]:
        return [self._tape] if self._runner.simulation.setup.on_gpu else [self._tape, self._course]

    def read(self, episodes: Sequence[Episode]) -> None:
        """Call while the episodes can still be read."""
        if not self._runner.simulation.setup.on_gpu:
            self._course.read_signals(episodes, self._runner.job.plan.batch)

    def check(self, rows: Sequence[EpisodeResult], survey: BatchDiagnostics) -> BatchDiagnostics:
        """Return the survey with the checks and their notices. A leak that is proven is an error."""
        lengths, findings = [row.steps for row in rows], Findings()
        self._tape.finish(self._budget.policy_steps(fmean(lengths)))
        if not self._tape.views:
            findings.not_made("no episode took a step", POLICY_BATCHES, POLICY_ROWS, TASK_BATCHES, TASK_ROWS)
            return survey._replace(spot_checks=tuple(findings.checks.values()))
        players_after, task_after = self._snapshots()
        try:
            self._check_task(lengths, task_after, findings)
            self._check_players(players_after, survey, findings)
        finally:
            # Later batches draw what they would have drawn without the check.
            players_after.restore_generators()
            task_after.restore_generators()
        notices = (*survey.notices, *findings.notices)
        return survey._replace(spot_checks=tuple(findings.checks.values()), notices=notices)

    def _check_task(self, lengths: list[int], after: Snapshot, findings: Findings) -> None:
        job, simulation = self._runner.job, self._runner.simulation
        if simulation.setup.on_gpu:
            return findings.not_made(ON_GPU, TASK_BATCHES, TASK_ROWS)
        steps = self._budget.task_steps(fmean(lengths)) or max(lengths)
        clips = clips_actions(job.plan, simulation, self._drivers[self._shard.role])
        plan = replace(job.plan, clip=clips)
        playback = Playback(plan, self._shard, job.task, simulation, self._tape, self._task_before)
        TaskCheck(playback, self._course, steps, after, self._rebuilt, findings).run()
        is_our_guess = clips and job.plan.clip is None and simulation.setup.bounds_from_env
        if is_our_guess and (notice := notice_of_clipping(playback, lengths, steps)):
            findings.notices.append(notice)

    def _check_players(self, after: Snapshot, survey: BatchDiagnostics, findings: Findings) -> None:
        if why := self._runner.why_not_replayed(self._shard.role, survey):
            return findings.not_made(why, POLICY_BATCHES, POLICY_ROWS)
        PolicyCheck(
            plan=self._runner.job.plan,
            shard=self._shard,
            tape=self._tape,
            drivers=self._drivers,
            before=self._players_before,
            after=after,
            reload=self._reloaded,
            is_privileged=self._is_privileged,
            findings=findings,
        ).run()

    def _snapshots(self) -> tuple[Snapshot, Snapshot]:
        job = self._runner.job
        players = [driver.given for driver in self._drivers.values()]
        return Snapshot(players), Snapshot([job.task, *self._runner.simulation.parts.code])

    def _is_privileged(self) -> bool:
        reached = (found.value for driver in self._drivers.values() for found in Reach(driver.given).objects)
        return any(map(is_environment, reached)) or any(driver.is_given_task for driver in self._drivers.values())

    @contextmanager
    def _reloaded(self) -> Iterator[Mapping[str, Driver]]:
        with closing(self._runner.fresh(list(self._drivers))) as runner:
            yield runner.drivers

    @contextmanager
    def _rebuilt(self) -> Iterator[Simulation]:
        with closing(self._runner.fresh([])) as runner:
            yield runner.simulation

"""This module logs a side's first batch, and then runs each check that can be made on it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from statistics import fmean
from typing import Protocol

from pytest_policyeval.base.validation import MAX_STEPS_WITHOUT_LIMIT
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.policies.calling.state.reach import Reach, is_environment
from pytest_policyeval.rollout.batch.base import Observer
from pytest_policyeval.rollout.episode import Episode
from pytest_policyeval.rollout.job import Job
from pytest_policyeval.rollout.loop import clips_actions
from pytest_policyeval.rollout.spot_check.replay.logs import EpisodeLog, PlayerLog
from pytest_policyeval.rollout.spot_check.replay.playback import Playback
from pytest_policyeval.rollout.spot_check.replay.snapshot import Snapshot
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.diagnostics import BatchDiagnostics
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import ADVERSARY
from pytest_policyeval.schema.spot_checks import POLICY_BATCHES, POLICY_ROWS, TASK_BATCHES, TASK_ROWS
from pytest_policyeval.tasks.open import kind_of
from pytest_policyeval.tasks.protocol import Simulation

from .budget import Budget
from .clip_check import notice_of_clipping
from .findings import Findings
from .policy_check import PolicyCheck
from .task_check import TaskCheck

ON_GPU = "the task runs on a GPU, which need not repeat itself"


class OpenJob(Protocol):
    """This is a job whose task is built and whose players are loaded, as a `Runner` has it."""

    @property
    def job(self) -> Job: ...

    @property
    def simulation(self) -> Simulation: ...

    @property
    def drivers(self) -> Mapping[str, Driver]: ...

    def fresh(self, roles: Sequence[str]) -> "OpenJob": ...

    def close(self) -> None: ...


def why_not_replayed(job: Job, role: str, diagnostics: BatchDiagnostics) -> str | None:
    """Return why a side's players must get no calls beyond those of the episodes that count, if so."""
    if any(source.is_server for each, source in job.sources.items() if each in (role, ADVERSARY)):
        return "nothing extra is sent to a server"
    if diagnostics.metered:
        return "nothing extra is sent to a policy that reports usage"
    return None


class SpotChecker:
    """This checks one batch. Make it right before the batch, and give the rollout its `observers`."""

    def __init__(self, runner: OpenJob, spec: BatchSpec) -> None:
        self._runner = runner
        self._spec = spec
        job, simulation = runner.job, runner.simulation
        self._budget = Budget(job.plan, pays_by_row=kind_of(job.task).env_per_row)
        self._drivers = {role: runner.drivers[role] for role in (spec.role, ADVERSARY) if role in runner.drivers}
        longest = simulation.setup.max_steps or MAX_STEPS_WITHOUT_LIMIT
        task_steps = 0
        if not simulation.setup.on_gpu:
            task_steps = self._budget.task_steps(longest) or longest
        self._player_log = PlayerLog(self._budget.policy_steps(longest), task_steps)
        self._episode_log = EpisodeLog(self._budget.rows(len(spec.numbers)), task_steps)
        #: False once `check` has seen the task give another episode for the same seed and actions.
        self.task_repeats = True
        self._players_before, self._task_before = self._snapshots()

    @property
    def observers(self) -> list[Observer]:
        """The observers that log the batch for the checks."""
        # On a GPU the episodes' log has no steps, and so waits for the device only at the start.
        return [self._player_log, self._episode_log]

    def read(self, episodes: Sequence[Episode]) -> None:
        """Copy the episodes' signals. Call this before the simulation is reset."""
        if not self._runner.simulation.setup.on_gpu:
            self._episode_log.read_signals(episodes, self._runner.job.plan.batch)

    def check(self, rows: Sequence[EpisodeResult], diagnostics: BatchDiagnostics) -> BatchDiagnostics:
        """Return the diagnostics with the checks and their notices. A leak that is proven is an error."""
        lengths = [row.steps for row in rows]
        findings = Findings()
        self._player_log.finish(self._budget.policy_steps(fmean(lengths)))
        if not self._player_log.inputs:
            findings.skipped("no episode took a step", POLICY_BATCHES, POLICY_ROWS, TASK_BATCHES, TASK_ROWS)
            return diagnostics._replace(spot_checks=tuple(findings.checks.values()))
        players_after, task_after = self._snapshots()
        try:
            self._check_task(lengths, task_after, findings)
            self._check_players(players_after, diagnostics, findings)
        finally:
            # Later batches draw what they would have drawn without the check.
            players_after.restore_generators()
            task_after.restore_generators()
        self.task_repeats = findings.task_repeats
        notices = (*diagnostics.notices, *findings.notices)
        return diagnostics._replace(spot_checks=tuple(findings.checks.values()), notices=notices)

    def _check_task(self, lengths: list[int], after: Snapshot, findings: Findings) -> None:
        job, simulation = self._runner.job, self._runner.simulation
        clips = clips_actions(self._spec, simulation, self._drivers[self._spec.role])
        spec = replace(self._spec, clip=clips)
        playback = Playback(job.plan, spec, job.task, simulation, self._player_log, self._task_before)
        if simulation.setup.on_gpu:
            if simulation.setup.reuses_envs:
                TaskCheck(playback, self._episode_log, 1, after, self._rebuilt, findings).run_on_reused_starts()
            findings.skipped(ON_GPU, TASK_BATCHES, TASK_ROWS)
            return
        steps = self._budget.task_steps(fmean(lengths)) or max(lengths)
        TaskCheck(playback, self._episode_log, steps, after, self._rebuilt, findings).run()
        # Neither the user nor the task asked for clipping, so it may be the wrong choice.
        is_our_guess = clips and self._spec.clip is None and simulation.setup.bounds_from_env
        if is_our_guess and (notice := notice_of_clipping(playback, lengths, steps)):
            findings.notices.append(notice)

    def _check_players(self, after: Snapshot, diagnostics: BatchDiagnostics, findings: Findings) -> None:
        if why := why_not_replayed(self._runner.job, self._spec.role, diagnostics):
            findings.skipped(why, POLICY_BATCHES, POLICY_ROWS)
            return
        PolicyCheck(
            plan=self._runner.job.plan,
            spec=self._spec,
            player_log=self._player_log,
            drivers=self._drivers,
            before=self._players_before,
            after=after,
            reload=self._reloaded,
            reads_task=self._reads_task,
            findings=findings,
        ).run()

    def _snapshots(self) -> tuple[Snapshot, Snapshot]:
        """Return a snapshot of the players, and one of the task."""
        job = self._runner.job
        players = [driver.given for driver in self._drivers.values()]
        return Snapshot(players), Snapshot([job.task, *self._runner.simulation.parts.code])

    def _reads_task(self) -> bool:
        """Say whether any player holds an environment or the task."""
        for driver in self._drivers.values():
            if any(is_environment(found.value) for found in Reach(driver.given).objects):
                return True
        return any(driver.is_given_task for driver in self._drivers.values())

    @contextmanager
    def _reloaded(self) -> Iterator[Mapping[str, Driver]]:
        with closing(self._runner.fresh(list(self._drivers))) as runner:
            yield runner.drivers

    @contextmanager
    def _rebuilt(self) -> Iterator[Simulation]:
        with closing(self._runner.fresh([])) as runner:
            yield runner.simulation

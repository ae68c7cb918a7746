"""Turns the shards of one evaluation into rows, in this process."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial

from pytest_policyeval.arrays.seeding import seed_globals
from pytest_policyeval.arrays.trees import shapes
from pytest_policyeval.base.errors import PolicyEvalError, error_context
from pytest_policyeval.base.validation import MAX_NAMES
from pytest_policyeval.policies.calling.builtin import Noop
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.policies.loading.open import open_adversary, open_policy
from pytest_policyeval.rollout.batch.base import Batch, Observer
from pytest_policyeval.rollout.spot_check.budget import Budget
from pytest_policyeval.rollout.spot_check.checker import ON_GPU, SpotChecker
from pytest_policyeval.schema.diagnostics import BatchDiagnostics
from pytest_policyeval.schema.episode_result import EpisodeResult, are_same_rows
from pytest_policyeval.schema.plan import ADVERSARY, EvaluationPlan, Shard
from pytest_policyeval.schema.setup import Setup
from pytest_policyeval.schema.spot_checks import CACHED_EPISODES, SpotCheck
from pytest_policyeval.tasks.open import open_simulation
from pytest_policyeval.tasks.protocol import Simulation, SimulationOptions

from .adversary_check import refuse_idle_disturbance
from .diagnostics import DiagnosticsObserver
from .episode import Episode
from .job import Job
from .loop import Heartbeat, batch_seed, repeatable, roll_out
from .rules import judge, refuse_optimized_python


class Runner:
    """Builds the task and loads both sides at once, so that a bad checkpoint stops the run before any rollout."""

    def __init__(self, job: Job) -> None:
        refuse_optimized_python()
        self.job = job
        self._cache = cache = None if job.cache is None else job.cache(job)
        with cache.building() if cache else nullcontext():
            plan = job.plan
            build = SimulationOptions(
                plan.batch, job.threads, plan.split, plan.engine, job.settings.device, job.original_task
            )
            self._simulation = open_simulation(job.task, build)
        self._drivers: dict[str, Driver] = {}
        self._names: set[str] = set()
        setups = {}
        with ExitStack() as undo:
            undo.callback(self.close)
            for role, source in job.sources.items():
                load = open_adversary if role == ADVERSARY else open_policy
                with cache.loading(role) if cache else nullcontext():
                    self._drivers[role], setups[role] = load(source, job.task, self._simulation, job.settings, job.load)
            self.setup = Setup(self._simulation.setup, setups)
            if cache:
                self.setup = cache.open(self._simulation, self._drivers, self.setup)
            undo.pop_all()
        self._untried = [role for role, source in job.sources.items() if source.path and role != ADVERSARY]
        self._disturbance_untried = ADVERSARY in job.sources

    @property
    def simulation(self) -> Simulation:
        return self._simulation

    @property
    def drivers(self) -> Mapping[str, Driver]:
        return self._drivers

    def run(
        self,
        shard: Shard,
        heartbeat: Heartbeat,
        judged: Callable[[list[Episode], list[EpisodeResult]], None] | None = None,
    ) -> tuple[list[EpisodeResult], BatchDiagnostics]:
        """`judged` is called while the episodes can still be read, so with it they never come from the cache."""
        simulate = partial(self._simulate, shard, heartbeat, judged)
        if self._cache is None:
            rows, survey = simulate()
        else:
            replay = partial(self._replay_cached, shard, heartbeat) if self.job.plan.spot_check else None
            rows, survey = self._cache.run(shard, simulate, replay, reuse=judged is None)
        self._names.update(*(row.checks for row in rows), *(row.metrics for row in rows))
        if len(self._names) > MAX_NAMES:
            raise PolicyEvalError(
                f"the checks and metrics of {self.job.plan.name} have over {MAX_NAMES:,} different names. Give each "
                "the same name in every episode."
            )
        return rows, survey

    def _simulate(
        self, shard: Shard, heartbeat: Heartbeat, judged: Callable[[list[Episode], list[EpisodeResult]], None] | None
    ) -> tuple[list[EpisodeResult], BatchDiagnostics]:
        plan, driver, surveyor = self.job.plan, self._drivers[shard.role], DiagnosticsObserver()
        if self._disturbance_untried:
            # All workers agree, whichever shard they were handed. The other side seldom needs to play.
            sides = [(role, self._drivers[role]) for role in dict.fromkeys((shard.role, *plan.checkpoints))]
            refuse_idle_disturbance(plan, sides, self.job.task, self._simulation, heartbeat)
            self._disturbance_untried = False
        others, self._untried = {role: self._drivers[role] for role in self._untried if role != shard.role}, []
        checker = SpotChecker(self, shard) if plan.spot_check and shard.number == 0 else None
        seed, started = batch_seed(plan, shard), time.perf_counter()
        with repeatable(seed):
            observers = (surveyor, _Fitting(plan, shard, others), *(checker.observers if checker else ()))
            episodes = roll_out(
                plan, shard, self._simulation, driver, heartbeat, observers, None, self._drivers.get(ADVERSARY)
            )
            with error_context(f"the {shard.role} {plan.checkpoints[shard.role].label} could not report its usage"):
                survey = surveyor.survey(time.perf_counter() - started, driver)
            seed_globals(seed)
            rows = [judge(episode, self.job.rules) for episode in episodes]
            if judged is not None:
                judged(episodes, rows)
            if checker is not None:
                checker.read(episodes)
        # They hold the whole batch, which must be freed before a replay builds another.
        del episodes
        metered = bool(survey.usage) or (ADVERSARY in self._drivers and bool(self._drivers[ADVERSARY].usage()))
        survey = survey._replace(episodes=len(rows), metered=metered)
        return rows, survey if checker is None else checker.check(rows, survey)

    def _replay_cached(
        self, shard: Shard, heartbeat: Heartbeat, rows: Sequence[EpisodeResult], survey: BatchDiagnostics
    ) -> SpotCheck | None:
        """Run a few cached episodes again, and judge them. Returns None if they differ."""
        plan = self.job.plan
        if why := ON_GPU if self.setup.task.on_gpu else self.why_not_replayed(shard.role, survey):
            return SpotCheck(CACHED_EPISODES, why)
        chosen = [rows[row] for row in Budget(plan, pays_by_row=True).rows(len(rows))]
        episodes = self.rerun(shard, heartbeat, only=[row.number for row in chosen])
        with repeatable(batch_seed(plan, shard)), self._simulation.running():
            again = [judge(episode, self.job.rules) for episode in episodes]
        return SpotCheck(CACHED_EPISODES) if are_same_rows(again, chosen) else None

    def why_not_replayed(self, role: str, survey: BatchDiagnostics) -> str | None:
        """Return why a side's players must get no calls beyond those of the episodes that count, if so."""
        if any(source.is_server for each, source in self.job.sources.items() if each in (role, ADVERSARY)):
            return "nothing extra is sent to a server"
        return "nothing extra is sent to a policy that reports usage" if survey.metered else None

    def fresh(self, roles: Sequence[str]) -> "Runner":
        """Build the task anew, and load these players anew."""
        return Runner(replace(self.job, sources={role: self.job.sources[role] for role in roles}, cache=None))

    def rerun(
        self,
        shard: Shard,
        heartbeat: Heartbeat,
        observers: Sequence[Observer] = (),
        only: Sequence[int] | None = None,
        *,
        noop: bool = False,
    ) -> list[Episode]:
        """A shard's episodes, unjudged. They can be read until the next run."""
        plan, space = self.job.plan, self._simulation.actions
        driver = (
            Driver(Noop(space), self.job.task, space, chunk=None, sampled=False) if noop else self._drivers[shard.role]
        )
        with repeatable(batch_seed(plan, shard)):
            return roll_out(
                plan, shard, self._simulation, driver, heartbeat, observers, only, self._drivers.get(ADVERSARY)
            )

    def close(self) -> None:
        for driver in self._drivers.values():
            driver.close()
        with error_context(f"the task {self.job.plan.task} could not be closed"):
            self._simulation.close()


class _Fitting(Observer):
    """Tries the other side's checkpoint on the first observation, so that a misfit shows before any rollout."""

    def __init__(self, plan: EvaluationPlan, shard: Shard, drivers: Mapping[str, Driver]) -> None:
        self._plan, self._shard, self._drivers = plan, shard, drivers

    def started(self, batch: Batch) -> None:
        for role, driver in self._drivers.items() if batch.running else ():
            label, given = self._plan.checkpoints[role].label, shapes(batch.observation)
            with (
                error_context(f"the {role} {label} broke, given a batch of observations of shape {given}"),
                driver.running(),
            ):
                driver.reset(self._plan.seeds(self._shard))
                driver.act(batch.observation, batch.live)

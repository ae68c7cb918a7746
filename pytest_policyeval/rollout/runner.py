"""Turns the batches of one evaluation into rows, in this process."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial

from pytest_policyeval.arrays.gpu_arithmetic import asked_arithmetic
from pytest_policyeval.arrays.seeding import seed_globals
from pytest_policyeval.arrays.trees import shapes
from pytest_policyeval.base.errors import PolicyEvalError, error_context
from pytest_policyeval.base.validation import MAX_NAMES
from pytest_policyeval.policies.calling.builtin import Noop
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.policies.loading.open import open_adversary, open_policy
from pytest_policyeval.rollout.batch.base import Batch, Observer
from pytest_policyeval.rollout.spot_check.budget import Budget
from pytest_policyeval.rollout.spot_check.checker import ON_GPU, SpotChecker, why_not_replayed
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.diagnostics import BatchDiagnostics
from pytest_policyeval.schema.episode_result import EpisodeResult, are_same_rows
from pytest_policyeval.schema.plan import ADVERSARY, EvaluationPlan
from pytest_policyeval.schema.setup import Notice, PolicySetup, Setup
from pytest_policyeval.schema.spot_checks import CACHED_EPISODES, SpotCheck
from pytest_policyeval.tasks.conditions.physical.pushes import refuse_success_before_push
from pytest_policyeval.tasks.open import open_simulation
from pytest_policyeval.tasks.protocol import SimulationOptions

from .adversary_check import refuse_ignored_adversary
from .condition_check import ConditionCheck
from .diagnostics import DiagnosticsObserver
from .episode import Episode
from .fingerprints import fingerprints_of
from .job import Finished, Job, NoStore, ResultStore
from .loop import Heartbeat, batch_seed, repeatable, roll_out
from .rules import judge, refuse_optimized_python

# Is called while a batch's episodes can still be read.
OnJudged = Callable[[list[Episode], list[EpisodeResult]], None]


class Runner:
    """Builds the task and loads both sides at once, so that a bad checkpoint stops the run before any rollout."""

    def __init__(self, job: Job, *, may_reuse_envs: bool = True, checks: bool = True) -> None:
        """Without `checks`, another runner is trusted to try whether the adversary and the conditions do anything."""
        refuse_optimized_python()
        self.job = job
        self._store: ResultStore = NoStore()
        if job.cache is not None:
            self._store = job.cache(job)
        plan = job.plan
        options = SimulationOptions(
            width=plan.batch,
            hardware=plan.hardware,
            threads=job.threads,
            split=plan.split,
            engine=plan.engine,
            warp_deterministic=plan.warp_deterministic,
            device=job.settings.device,
            original_task=job.original_task,
            may_reuse_envs=may_reuse_envs,
            conditions=plan.conditions,
        )
        with self._store.building():
            self.simulation = open_simulation(job.task, options)
        self.drivers: dict[str, Driver] = {}
        with ExitStack() as undo:
            undo.callback(self.close)
            _refuse_early_stop(plan, has_stored_starts=self.simulation.setup.bank is not None)
            loaded = {role: self._load(role) for role in job.sources}
            # This follows all the loading, since one player's may change torch's settings for the others.
            setups = {role: _with_arithmetic(setup) for role, setup in loaded.items()}
            self.setup = self._store.open(self.simulation, self.drivers, Setup(self.simulation.setup, setups))
            undo.pop_all()
        # The names of all checks and metrics so far.
        self._names: set[str] = set()
        self._untried_files = [role for role, source in job.sources.items() if source.path and role != ADVERSARY]
        self._adversary_untried = checks and ADVERSARY in job.sources
        # None until the conditions have been tried.
        self._condition_notices: list[Notice] | None = None if checks else []

    @cached_property
    def described_setup(self) -> Setup:
        """The setup with its fingerprints. Read this before any batch runs, since that may change what they cover."""
        if not self.job.fingerprinted:
            return self.setup
        return replace(self.setup, fingerprints=fingerprints_of(self.job, self.simulation))

    def _load(self, role: str) -> PolicySetup:
        job = self.job
        load = open_policy
        if role == ADVERSARY:
            load = open_adversary
        with self._store.loading(role):
            self.drivers[role], setup = load(job.sources[role], job.task, self.simulation, job.settings, job.load)
        return setup

    def run(self, spec: BatchSpec, heartbeat: Heartbeat, on_judged: OnJudged | None = None) -> Finished:
        """Return a batch's judged episodes. With `on_judged` they are simulated, and never come from the cache."""
        simulate = partial(self._simulate, spec, heartbeat, on_judged)
        replay = None
        if self.job.plan.spot_check:
            replay = partial(self._replay_stored, spec, heartbeat)
        rows, diagnostics = self._store.run(spec, simulate, replay, reuse=on_judged is None)
        _refuse_early_stop(self.job.plan, has_stored_starts=diagnostics.reads_numbers)
        if spec.candidate is not None and (diagnostics.reads_numbers or self.setup.task.bank):
            raise PolicyEvalError(
                f"the task {self.job.plan.task} takes its starts from a stored bank, so no seeds are fresh: a "
                "checkpoint would be judged on the starts that chose it. Choose on a task with other starts, and "
                "then give that checkpoint as the policy."
            )
        for row in rows:
            self._names.update(row.checks, row.metrics)
        if len(self._names) > MAX_NAMES:
            raise PolicyEvalError(
                f"the checks and metrics of {self.job.plan.name} have over {MAX_NAMES:,} different names. Give each "
                "the same name in every episode."
            )
        return rows, diagnostics

    def _simulate(self, spec: BatchSpec, heartbeat: Heartbeat, on_judged: OnJudged | None) -> Finished:
        plan = self.job.plan
        if self._adversary_untried:
            # All workers agree, whichever batch they were handed. The other side seldom needs to play.
            sides = {role: self.drivers[role] for role in (spec.role, *plan.checkpoints)}
            refuse_ignored_adversary(plan, sides, self.job.task, self.simulation, heartbeat)
            self._adversary_untried = False
        if self._condition_notices is None:
            check = ConditionCheck(plan, self.drivers, self.job.task, self.simulation, heartbeat)
            self._condition_notices = check.run()
        checker = None
        if plan.spot_check and self._is_spot_checked(spec):
            checker = SpotChecker(self, spec)
        # The episodes hold the whole batch. They are freed as this returns, before a replay builds another.
        rows, diagnostics = self._roll_out_and_judge(spec, heartbeat, on_judged, checker)
        adversary = self.drivers.get(ADVERSARY)
        metered = bool(diagnostics.usage) or (adversary is not None and bool(adversary.usage()))
        notices = (*diagnostics.notices, *self._condition_notices)
        diagnostics = diagnostics._replace(episodes=len(rows), metered=metered, notices=notices)
        if checker is not None:
            diagnostics = checker.check(rows, diagnostics)
            if not checker.task_repeats:
                rows = [replace(row, repeatable=False) for row in rows]
        return rows, diagnostics

    def _is_spot_checked(self, spec: BatchSpec) -> bool:
        plan = self.job.plan
        numbers = {0}
        if self.simulation.setup.reuses_envs:
            # What a rare episode leaves in an environment may not be there yet in the first batch.
            numbers.add((plan.episodes - 1) // plan.batch)
        return spec.number in numbers and plan.contains(spec)

    def _roll_out_and_judge(
        self, spec: BatchSpec, heartbeat: Heartbeat, on_judged: OnJudged | None, checker: SpotChecker | None
    ) -> Finished:
        plan = self.job.plan
        driver = self.drivers[spec.role]
        other_sides = {role: self.drivers[role] for role in self._untried_files if role != spec.role}
        self._untried_files = []
        watcher = DiagnosticsObserver()
        observers = [watcher, _FirstCall(plan, spec, other_sides)]
        if checker is not None:
            observers += checker.observers
        started = time.perf_counter()
        with repeatable(batch_seed(spec)):
            adversary = self.drivers.get(ADVERSARY)
            episodes = roll_out(plan, spec, self.simulation, driver, heartbeat, observers, adversary=adversary)
            with error_context(f"the {spec.role} {plan.checkpoints[spec.role].label} could not report its usage"):
                diagnostics = watcher.diagnostics(time.perf_counter() - started, driver)
            seed_globals(batch_seed(spec))
            rows = [judge(episode, self.job.rules) for episode in episodes]
            refuse_success_before_push(spec, self.simulation.setup, rows)
            if on_judged is not None:
                on_judged(episodes, rows)
            if checker is not None:
                checker.read(episodes)
        return rows, diagnostics

    def _replay_stored(
        self, spec: BatchSpec, heartbeat: Heartbeat, rows: Sequence[EpisodeResult], diagnostics: BatchDiagnostics
    ) -> SpotCheck | None:
        """Run a few cached episodes again, and judge them. Returns None if they differ."""
        if self.setup.task.on_gpu:
            return SpotCheck(CACHED_EPISODES, ON_GPU)
        if why := why_not_replayed(self.job, spec.role, diagnostics):
            return SpotCheck(CACHED_EPISODES, why)
        chosen = [rows[row] for row in Budget(self.job.plan, pays_by_row=True).rows(len(rows))]
        episodes = self.rerun(spec, heartbeat, only=[row.number for row in chosen])
        with repeatable(batch_seed(spec)), self.simulation.running():
            again = [judge(episode, self.job.rules) for episode in episodes]
        if are_same_rows(again, [replace(row, repeatable=True) for row in chosen]):
            return SpotCheck(CACHED_EPISODES)
        return None

    def fresh(self, roles: Sequence[str]) -> "Runner":
        """Build the task anew, as it is without `reuse`, and load these players anew."""
        job = replace(self.job, sources={role: self.job.sources[role] for role in roles}, cache=None)
        return Runner(job, may_reuse_envs=False)

    def rerun(
        self,
        spec: BatchSpec,
        heartbeat: Heartbeat,
        observers: Sequence[Observer] = (),
        only: Sequence[int] | None = None,
        *,
        noop: bool = False,
    ) -> list[Episode]:
        """Return a batch's episodes, unjudged. They can be read until the next run."""
        if noop:
            space = self.simulation.actions
            driver = Driver(Noop(space), self.job.task, space, chunk=None, sampled=False)
        else:
            driver = self.drivers[spec.role]
        adversary = self.drivers.get(ADVERSARY)
        with repeatable(batch_seed(spec)):
            return roll_out(self.job.plan, spec, self.simulation, driver, heartbeat, observers, only, adversary)

    def close(self) -> None:
        for driver in self.drivers.values():
            driver.close()
        with error_context(f"the task {self.job.plan.task} could not be closed"):
            self.simulation.close()


def _with_arithmetic(setup: PolicySetup) -> PolicySetup:
    if setup.gpu is None and setup.device.startswith("cuda"):
        return replace(setup, gpu=asked_arithmetic())
    return setup


def _refuse_early_stop(plan: EvaluationPlan, *, has_stored_starts: bool) -> None:
    if plan.early_stop and has_stored_starts:
        raise PolicyEvalError(
            f"{plan.name} cannot stop early. Its starts go by the episode's number, so the first ones are "
            "no random sample of them. Leave out --policy-early-stop (early_stop in evaluate())."
        )


class _FirstCall(Observer):
    """Tries the other side's checkpoint on the first observation, so that a misfit shows before any rollout."""

    def __init__(self, plan: EvaluationPlan, spec: BatchSpec, drivers: Mapping[str, Driver]) -> None:
        self._plan = plan
        self._spec = spec
        self._drivers = drivers

    def started(self, batch: Batch) -> None:
        if not batch.running:
            return
        for role, driver in self._drivers.items():
            player = f"the {role} {self._plan.checkpoints[role].label}"
            doing = f"{player} broke, given a batch of observations of shape {shapes(batch.observation)}"
            with error_context(doing), driver.running():
                driver.reset(list(self._spec.seeds))
                driver.act(batch.observation, batch.live)

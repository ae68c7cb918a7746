"""Trial runs of a batch, in which an observer sees every call of the policy and the adversary."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack

from pytest_policyeval.arrays.action_spaces import ActionSpace
from pytest_policyeval.arrays.seeding import seed_globals
from pytest_policyeval.arrays.trees import Mask, Tree
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.policies.calling.protocol import RowPolicy
from pytest_policyeval.rollout.job import Job
from pytest_policyeval.rollout.loop import Heartbeat, StopRollout, batch_seed, repeatable, roll_out
from pytest_policyeval.rollout.rules import judge
from pytest_policyeval.rollout.runner import Runner
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.plan import ADVERSARY

from .observers import VALUE, OtherRowsReplaced, OtherRowsStopped, ReplayObserver, StartsOnly, Trial, TrialObserver

# Returns a context with a time-out, which wraps each piece of the user's code.
Timed = Callable[[], AbstractContextManager[object]]
# Factories of the policies that take the place of players, by role.
Substitutes = Mapping[str, Callable[[ActionSpace], RowPolicy]]


class _ObservedPlayer(RowPolicy):
    """A policy that routes each call of a player through an observer."""

    def __init__(self, role: str, driver: Driver, observer: TrialObserver) -> None:
        self._role = role
        self._driver = driver
        self._observer = observer

    def reset(self, seeds: Sequence[int]) -> None:
        self._step = VALUE
        self._driver.reset(seeds)

    def value(self, observation: Tree, live: Mask) -> Tree:
        def ask(shown: Tree) -> Tree:
            return self._driver.value(shown, live)

        return self._observer.call(VALUE, self._role, ask, observation, live)

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        def ask(shown: Tree) -> Tree:
            return self._driver.act(shown, live)

        self._step += 1
        return self._observer.call(self._step, self._role, ask, observation, live)


class TrialRunner:
    """A runner of trials, with its own task and players, apart from those whose episodes count."""

    def __init__(self, job: Job, heartbeat: Heartbeat, timed: Timed) -> None:
        self._job = job
        self._heartbeat = heartbeat
        self._timed = timed
        with timed():
            self._runner = Runner(job)
        self.setup = self._runner.setup
        self.simulation = self._runner.simulation

    def close(self) -> None:
        self._runner.close()

    def run(
        self, spec: BatchSpec, numbers: Sequence[int], substitutes: Substitutes | None = None, *, judged: bool = True
    ) -> Trial:
        """Run and record some episodes of a batch.

        Args:
            spec: The batch.
            numbers: The episodes to run.
            substitutes: Policies that take the place of players.
            judged: Whether the job's rules run.
        """
        observer = TrialObserver(Trial(spec, numbers), self._job.plan.batch)
        return self._run(observer, substitutes, judged)

    def starts(self, spec: BatchSpec) -> Mapping[int, str]:
        """Reset a batch, and return the digest of each episode's start."""
        trial = Trial(spec, spec.numbers)
        return self._run(StartsOnly(trial, self._job.plan.batch)).starts

    def replay(self, earlier: Trial) -> Trial:
        """Run the same episodes again, and compare them."""
        trial = Trial(earlier.spec, earlier.numbers)
        return self._run(ReplayObserver(trial, self._job.plan.batch, earlier, earlier.numbers))

    def replay_alone(self, earlier: Trial, watched: Sequence[int]) -> Trial:
        """Repeat the actions of the watched episodes, with the others not running."""
        trial = Trial(earlier.spec, watched)
        return self._run(OtherRowsStopped(trial, self._job.plan.batch, earlier, watched))

    def replay_with_other_rows_replaced(self, earlier: Trial, watched: Sequence[int]) -> Trial:
        """Run the same episodes, and show the players something else in the rows that are not watched."""
        trial = Trial(earlier.spec, earlier.numbers)
        return self._run(OtherRowsReplaced(trial, self._job.plan.batch, earlier, watched))

    def _run(self, observer: TrialObserver, substitutes: Substitutes | None = None, judged: bool = True) -> Trial:
        job = self._job
        trial = observer.trial
        rules = job.rules if judged else ()
        seed = batch_seed(trial.spec)
        try:
            with self._timed(), repeatable(seed), ExitStack() as stack:
                players = self._start_players(observer, substitutes or {}, stack)
                policy = players[trial.spec.role]
                adversary = players.get(ADVERSARY)
                episodes = roll_out(
                    job.plan,
                    trial.spec,
                    self.simulation,
                    policy,
                    self._heartbeat,
                    [observer],
                    trial.numbers,
                    adversary,
                )
                observer.before_rules()
                seed_globals(seed)
                trial.rows = {episode.number: judge(episode, rules) for episode in episodes}
                observer.after_rules()
        except StopRollout:
            pass
        except PolicyEvalError as error:
            # The rollout loop wraps whatever is raised inside a call of a player.
            if not isinstance(error.__cause__, StopRollout):
                raise
        return trial

    def _start_players(self, observer: TrialObserver, substitutes: Substitutes, stack: ExitStack) -> dict[str, Driver]:
        """Return a driver for each role, whose calls go through the observer until `stack` closes."""
        job = self._job
        spaces = {observer.trial.spec.role: self.simulation.actions}
        if ADVERSARY in job.sources and self.simulation.disturbances is not None:
            spaces[ADVERSARY] = self.simulation.disturbances
        players = {}
        for role, space in spaces.items():
            driver = self._runner.drivers[role]
            if role in substitutes:
                driver = Driver(substitutes[role](space), job.task, space, chunk=None, sampled=False)
            stack.enter_context(driver.running())
            observed = _ObservedPlayer(role, driver, observer)
            players[role] = Driver(observed, job.task, space, chunk=None, sampled=False)
        return players

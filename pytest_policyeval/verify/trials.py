"""Runs a batch with every call of the policy noted, and finds the first thing in which it departs from another run."""

import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from pytest_policyeval.arrays.action_spaces import ActionSpace
from pytest_policyeval.arrays.seeding import seed_globals
from pytest_policyeval.arrays.trees import Array, Mask, Tree, leaves, map_leaves, take, zeroed
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.policies.calling.protocol import RowPolicy
from pytest_policyeval.rollout.batch.base import Batch, Observer
from pytest_policyeval.rollout.job import Job
from pytest_policyeval.rollout.loop import Heartbeat, batch_seed, repeatable, roll_out
from pytest_policyeval.rollout.rules import judge
from pytest_policyeval.rollout.runner import Runner
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import ADVERSARY

# Wraps each piece of the user's code, which may hang.
Timed = Callable[[], AbstractContextManager[object]]

# Besides a player's role, what a departure can be laid to.
START, TASK, RULE = "start", "task", "rule"
# The step of the call of value(), which comes before the first action.
VALUE = 0


class Call(NamedTuple):
    # For each row, a hash of its observation, or 0 where it is not running.
    seen: Array
    answer: Tree | None
    # A hash of the global generators afterwards.
    generators: int


class Divergence(NamedTuple):
    """Until this, two runs were alike in all that was compared."""

    culprit: str
    episode: int
    step: int
    # An answer differed only as much as rounding makes it.
    slight: bool = False
    # The runs had not drawn the same numbers from the global generators.
    shifted: bool = False


@dataclass
class Trial:
    spec: BatchSpec
    numbers: Sequence[int]
    starts: dict[int, str] = field(default_factory=dict)
    # By (step, role).
    calls: dict[tuple[int, str], Call] = field(default_factory=dict)
    rows: dict[int, EpisodeResult] = field(default_factory=dict)
    departure: Divergence | None = None
    # Whether the players were shown anything but what the task gave.
    misled: bool = False


class _Enough(Exception):
    pass


class _Notes(Observer):
    """Fills a trial in, and passes the players' calls on."""

    def __init__(self, trial: Trial, width: int) -> None:
        self.trial, self.width = trial, width

    def started(self, batch: Batch) -> None:
        self.trial.starts = {number: batch._starts[number % self.width] for number in self.trial.numbers}

    def call(self, step: int, role: str, ask: Callable[[Tree], Tree], observation: Tree, live: Mask) -> Tree:
        seen, answer = _hashes(observation, live), _copied(ask(observation))
        self.trial.calls[step, role] = Call(seen, answer, _generators())
        return answer

    def ended(self) -> None:
        """Before the rules run."""

    def judged(self) -> None:
        pass


class _Starts(_Notes):
    def started(self, batch: Batch) -> None:
        super().started(batch)
        raise _Enough


class _Replay(_Notes):
    """Compares some episodes with an earlier trial as they go, and takes its actions whatever is answered."""

    def __init__(self, trial: Trial, width: int, earlier: Trial, watched: Sequence[int]) -> None:
        super().__init__(trial, width)
        self._earlier, self._watched = earlier, watched
        self._rows = np.array(watched) % width
        self._shifted = False

    def started(self, batch: Batch) -> None:
        super().started(batch)
        self._depart(START, 0, [self.trial.starts[number] != self._earlier.starts[number] for number in self._watched])

    def call(self, step: int, role: str, ask: Callable[[Tree], Tree], observation: Tree, live: Mask) -> Tree:
        twin = self._earlier.calls.get((step, role))
        seen = _hashes(observation, live)[self._rows]
        self._depart(TASK, step - 1, seen != (0 if twin is None else twin.seen[self._rows]))
        if twin is None:
            raise _Enough
        self._compare_answer(step, role, lambda: ask(self._shown(observation)), twin, live)
        return twin.answer

    def judged(self) -> None:
        for number in self._watched:
            now, then = self.trial.rows[number], self._earlier.rows[number]
            # As text, so that a NaN equals itself.
            if repr(now) != repr(then):
                culprit = RULE if now.digest == then.digest else TASK
                self._depart(culprit, min(now.steps, then.steps), [each == number for each in self._watched])

    def _shown(self, observation: Tree) -> Tree:
        return observation

    def _compare_answer(self, step: int, role: str, ask: Callable[[], Tree], twin: Call, live: Mask) -> None:
        answer = ask()
        far = _differs(answer, twin.answer, live, rounding=True)[self._rows]
        self._depart(role, step, far)
        self._depart(role, step, _differs(answer, twin.answer, live, rounding=False)[self._rows], slight=True)

    def _depart(self, culprit: str, step: int, differs: Sequence[bool] | Mask, slight: bool = False) -> None:
        if np.any(differs):
            episode = self._watched[int(np.argmax(differs))]
            self.trial.departure = Divergence(culprit, episode, step, slight, self._shifted)
            raise _Enough


class _Alone(_Replay):
    """No player is asked, so whatever is drawn from the global generators is drawn by the task or a rule."""

    _untouched: int | None = None

    def call(self, step: int, role: str, ask: Callable[[Tree], Tree], observation: Tree, live: Mask) -> Tree:
        if step != VALUE:
            self.ended()
        answer = super().call(step, role, ask, observation, live)
        if step == VALUE:
            return answer
        # The other rows' actions change too, so that a sum over the batch shows.
        return zeroed(answer, ~np.isin(np.arange(self.width), self._rows))

    def ended(self) -> None:
        self._untouched = self._untouched or _generators()
        self._shifted |= self._untouched != _generators()

    def judged(self) -> None:
        self.ended()
        super().judged()

    def _compare_answer(self, step: int, role: str, ask: Callable[[], Tree], twin: Call, live: Mask) -> None:
        pass


class _OtherRowsReplaced(_Replay):
    """In every other row than the watched ones, the players are shown a start again and again: a valid observation."""

    _decoy: Tree | None = None

    def _shown(self, observation: Tree) -> Tree:
        if self._decoy is None:
            self._decoy = _copied(take(observation, slice(self._rows[0], self._rows[0] + 1)))
        others = ~np.isin(np.arange(self.width), self._rows)
        shown = map_leaves(
            lambda leaf, decoy: np.where(others.reshape(-1, *[1] * (leaf.ndim - 1)), decoy, leaf),
            observation,
            self._decoy,
        )
        self.trial.misled = self.trial.misled or not all(map(np.array_equal, leaves(shown), leaves(observation)))
        return shown

    def _compare_answer(self, step: int, role: str, ask: Callable[[], Tree], twin: Call, live: Mask) -> None:
        answer = ask()
        self._shifted |= _generators() != twin.generators
        # Work that is done on only some rows, such as an expert's, rounds differently when they are others.
        self._depart(role, step, _differs(answer, twin.answer, live, rounding=True)[self._rows])


class _Tap(RowPolicy):
    """Stands between the loop and a player."""

    def __init__(self, role: str, driver: Driver, notes: _Notes) -> None:
        self._role, self._driver, self._notes = role, driver, notes

    def reset(self, seeds: Sequence[int]) -> None:
        self._step = VALUE
        self._driver.reset(seeds)

    def value(self, observation: Tree, live: Mask) -> Tree:
        return self._notes.call(VALUE, self._role, lambda shown: self._driver.value(shown, live), observation, live)

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        self._step += 1
        return self._notes.call(self._step, self._role, lambda shown: self._driver.act(shown, live), observation, live)


class TrialRunner:
    """A task and players that are built anew, apart from those whose episodes count."""

    def __init__(self, job: Job, heartbeat: Heartbeat, timed: Timed) -> None:
        self._job, self._heartbeat, self._timed = job, heartbeat, timed
        with timed():
            self._runner = Runner(job)
        self.setup, self.simulation = self._runner.setup, self._runner.simulation

    def close(self) -> None:
        self._runner.close()

    def run(
        self,
        spec: BatchSpec,
        numbers: Sequence[int],
        stand_ins: Mapping[str, Callable[[ActionSpace], RowPolicy]] | None = None,
        *,
        judged: bool = True,
    ) -> Trial:
        """`stand_ins` take the place of players, by role."""
        return self._run(_Notes(Trial(spec, numbers), self._job.plan.batch), stand_ins, judged)

    def starts(self, spec: BatchSpec) -> Mapping[int, str]:
        return self._run(_Starts(Trial(spec, spec.numbers), self._job.plan.batch)).starts

    def again(self, earlier: Trial) -> Trial:
        trial = Trial(earlier.spec, earlier.numbers)
        return self._run(_Replay(trial, self._job.plan.batch, earlier, earlier.numbers))

    def alone(self, earlier: Trial, watched: Sequence[int]) -> Trial:
        """The same actions in some episodes, with the others not running."""
        return self._run(_Alone(Trial(earlier.spec, watched), self._job.plan.batch, earlier, watched))

    def misled(self, earlier: Trial, watched: Sequence[int]) -> Trial:
        """The same episodes, with the players shown something else in the rows that are not watched."""
        return self._run(
            _OtherRowsReplaced(Trial(earlier.spec, earlier.numbers), self._job.plan.batch, earlier, watched)
        )

    def _run(
        self,
        notes: _Notes,
        stand_ins: Mapping[str, Callable[[ActionSpace], RowPolicy]] | None = None,
        judged: bool = True,
    ) -> Trial:
        job, simulation, trial = self._job, self.simulation, notes.trial
        spaces = {trial.spec.role: simulation.actions}
        if ADVERSARY in job.sources and simulation.disturbances is not None:
            spaces[ADVERSARY] = simulation.disturbances
        seed = batch_seed(trial.spec)
        try:
            with self._timed(), repeatable(seed), ExitStack() as stack:
                taps = {}
                for role, space in spaces.items():
                    driver = self._runner.drivers[role]
                    if stand_ins and role in stand_ins:
                        driver = Driver(stand_ins[role](space), job.task, space, chunk=None, sampled=False)
                    stack.enter_context(driver.running())
                    taps[role] = Driver(_Tap(role, driver, notes), job.task, space, chunk=None, sampled=False)
                policy, adversary = taps[trial.spec.role], taps.get(ADVERSARY)
                episodes = roll_out(
                    job.plan, trial.spec, simulation, policy, self._heartbeat, [notes], trial.numbers, adversary
                )
                notes.ended()
                seed_globals(seed)
                trial.rows = {each.number: judge(each, job.rules if judged else ()) for each in episodes}
                notes.judged()
        except (_Enough, PolicyEvalError) as error:
            if not isinstance(error, _Enough) and not isinstance(error.__cause__, _Enough):
                raise
        return trial


def _hashes(observation: Tree, live: Mask) -> Array:
    parts = [
        map(repr, leaf) if leaf.dtype == object else (row.tobytes() for row in leaf) for leaf in leaves(observation)
    ]
    return np.where(live, [hash(row) for row in zip(*parts, strict=True)], 0)


def _copied(tree: Tree | None) -> Tree | None:
    return None if tree is None else map_leaves(np.array, tree)


def _differs(answer: Tree | None, twin: Tree | None, live: Mask, *, rounding: bool) -> Mask:
    if answer is None or twin is None:
        return live & (answer is not twin)
    differs = np.zeros_like(live)
    for ours, theirs in zip(leaves(answer), leaves(twin), strict=True):
        if np.array_equal(ours, theirs):
            continue
        slack = 1e-4 if rounding and ours.dtype.kind == "f" else 0
        differs |= ~np.isclose(ours, theirs, slack, slack / 10, equal_nan=True).reshape(len(live), -1).all(axis=1)
    return differs & live


def _generators() -> int:
    _, keys, *position = np.random.get_state()
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    states = [state.numpy().tobytes() for state in (torch.get_rng_state(), *cuda)]
    return hash((random.getstate(), np.asarray(keys).tobytes(), *position, *states))

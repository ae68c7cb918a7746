"""Shows the players their taped observations again. No simulator takes part, so any difference is theirs."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pytest_policyeval.arrays.trees import Mask, Tree, map_leaves
from pytest_policyeval.base.errors import error_context
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.rollout.loop import batch_seed, repeatable
from pytest_policyeval.rollout.spot_check.replay.generator_states import fingerprint, global_generators
from pytest_policyeval.rollout.spot_check.replay.snapshot import Snapshot
from pytest_policyeval.rollout.spot_check.replay.tape import Answers, Tape
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.plan import ADVERSARY, EvaluationPlan
from pytest_policyeval.schema.spot_checks import POLICY_BATCHES, POLICY_ROWS
from pytest_policyeval.tasks.leak_cures import POLICY_FORGETS, POLICY_SEPARATES

from .budget import REPEATS
from .decoys import Decoys
from .differences import differing_rows
from .findings import Findings, Leak

# By role.
Drivers = Mapping[str, Driver]


class _Other(NamedTuple):
    """The first answer that differs between two replays."""

    role: str
    row: int
    step: int


class _Replay(NamedTuple):
    answers: list[Answers]
    # The random generators' states afterwards.
    generators: list[str]
    drew_from_globals: bool


@dataclass
class PolicyCheck:
    plan: EvaluationPlan
    spec: BatchSpec
    tape: Tape
    drivers: Drivers
    # The players before the taped batch, and after it.
    before: Snapshot
    after: Snapshot
    # Loads the players anew.
    reload: Callable[[], AbstractContextManager[Drivers]]
    # Whether a player holds the task or an environment, and so may act on more than its observations.
    is_privileged: Callable[[], bool]
    findings: Findings

    def run(self) -> None:
        with self.findings.trying(POLICY_BATCHES, POLICY_ROWS):
            again = self._replay()
            if other := self._first_other(again.answers, self.tape.answers):
                try:
                    repeatable_again = self._explain(other)
                finally:
                    self.after.restore()
                if repeatable_again is None:
                    return
                again = repeatable_again
            else:
                self.findings.held(POLICY_BATCHES)
            self._check_rows(again)

    def _explain(self, other: _Other) -> _Replay | None:
        """Find why a replay differs from the tape. Returns a replay that others can be compared with, if any."""
        fresh, used = self._from(self.before), self._from(self.after)
        if self._first_other(fresh.answers, used.answers):
            self._prove_leak(fresh.answers, lambda: self._from(self.before))
        elif self._first_other(used.answers, self._from(self.after).answers) is None:
            if used.drew_from_globals:
                # In the batch, the task's draws came between the policy's.
                self.findings.held(POLICY_BATCHES)
                return used
            if self.is_privileged():
                self.findings.not_made("it reads the task itself", POLICY_BATCHES, POLICY_ROWS)
                return None
        # State may also live where no snapshot reaches.
        self._prove_leak(self.tape.answers, self._reloaded)
        self.findings.unproven(
            f"When it was shown the same observations again, {self._gave(other)}. It may have a random "
            f"generator that is not seeded. {POLICY_FORGETS}",
            POLICY_BATCHES,
            POLICY_ROWS,
        )
        return None

    def _prove_leak(self, expected: list[Answers], run_fresh: Callable[[], _Replay]) -> None:
        """Raise if fresh players always give the expected answers, and used ones never do."""
        if self._has_hidden_randomness():
            return
        for _ in range(REPEATS):
            if self._first_other(run_fresh().answers, expected):
                return
            if (other := self._first_other(self._from(self.after).answers, expected)) is None:
                return
        assert other is not None
        raise Leak(
            f"{self._gave(other)} after it had run a batch, although it was reset and saw the same observations. It "
            "keeps state from one batch to the next.",
            POLICY_FORGETS,
        )

    def _has_hidden_randomness(self) -> bool:
        """Say whether fresh and used players draw other random numbers, which would explain other answers."""
        # A JAX key is a plain array.
        if "jax" in sys.modules:
            return True
        drawn = []
        for snapshot in (self.before, self.after):
            replay = self._from(snapshot)
            drawn.append({*replay.generators, *fingerprint(Snapshot(snapshot.roots).generators)})
        return drawn[0] != drawn[1]

    def _check_rows(self, plain: _Replay) -> None:
        if self.plan.batch == 1:
            return self.findings.held(POLICY_ROWS)
        decoys = Decoys.of(*self.tape.views[0])
        if not any(_misleads(decoys, view.observation) for view in self.tape.views):
            return self.findings.not_made("every row has the same observation", POLICY_ROWS)
        for _ in range(REPEATS):
            misled = self._replay(decoys=decoys)
            if (other := self._first_other(misled.answers, plain.answers, decoys.watched)) is None:
                return self.findings.held(POLICY_ROWS)
            again = self._replay()
            if misled.generators != again.generators or self._first_other(again.answers, plain.answers):
                return self.findings.not_made("what it draws at random depends on what it sees", POLICY_ROWS)
        assert other is not None
        raise Leak(
            f"{self._gave(other)} when only other episodes' observations were changed. It mixes the rows of a batch.",
            POLICY_SEPARATES,
        )

    def _from(self, snapshot: Snapshot) -> _Replay:
        snapshot.restore()
        return self._replay()

    def _reloaded(self) -> _Replay:
        with self.reload() as drivers:
            return self._replay(drivers)

    def _replay(self, drivers: Drivers | None = None, decoys: Decoys | None = None) -> _Replay:
        """Call the players as the rollout loop does."""
        drivers = drivers or self.drivers
        policy, adversary = drivers[self.spec.role], drivers.get(ADVERSARY)
        seeds, answers = list(self.spec.seeds), []
        shown = [view.observation for view in self.tape.views]
        if decoys is not None:
            shown = [decoys.placed_in(observation) for observation in shown]
        self.before.restore_generators()
        with (
            error_context("a replay of the policy broke"),
            repeatable(batch_seed(self.spec)),
            ExitStack() as stack,
        ):
            untouched = fingerprint(global_generators())
            for driver in drivers.values():
                stack.enter_context(driver.running())
            policy.reset(seeds)
            policy.value(map_leaves(np.array, shown[0]), self.tape.views[0].live)
            if adversary is not None:
                adversary.reset(seeds)
            for observation, view in zip(shown, self.tape.views, strict=True):
                action = _answer(policy, observation, view.live)
                answers.append(Answers(action, adversary and _answer(adversary, observation, view.live)))
            drawn = fingerprint(global_generators())
        return _Replay(answers, drawn + fingerprint(self.before.generators), drawn != untouched)

    def _first_other(self, first: list[Answers], second: list[Answers], watched: Mask | None = None) -> _Other | None:
        for step, (view, ours, theirs) in enumerate(zip(self.tape.views, first, second, strict=False), start=1):
            live = view.live if watched is None else view.live & watched
            for role, one, another in zip(self.drivers, ours, theirs, strict=False):
                if (rows := differing_rows(one, another, live, beyond_rounding=True)).any():
                    return _Other(role, int(rows.argmax()), step)
        return None

    def _gave(self, other: _Other) -> str:
        episode = self.spec.numbers[other.row]
        player = f"the {other.role} {self.plan.players[other.role].label}"
        return f"{player} gave another action at step {other.step} of episode {episode}"


def _misleads(decoys: Decoys, observation: Tree) -> bool:
    changed = differing_rows(observation, decoys.placed_in(observation), ~decoys.watched, beyond_rounding=False)
    return bool(changed.any())


def _answer(driver: Driver, observation: Tree, live: Mask) -> Tree:
    return map_leaves(np.array, driver.act(map_leaves(np.array, observation), live))

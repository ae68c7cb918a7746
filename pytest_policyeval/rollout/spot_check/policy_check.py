"""This module gives the players their logged observations again.

No simulator takes part, so any difference comes from the players.
"""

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
from pytest_policyeval.rollout.spot_check.replay.logs import PlayerActions, PlayerLog
from pytest_policyeval.rollout.spot_check.replay.snapshot import Snapshot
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


class _Mismatch(NamedTuple):
    """This is the first action that differs between two replays."""

    role: str
    row: int
    step: int


class _PolicyReplay(NamedTuple):
    actions: list[PlayerActions]
    # The random generators' states afterwards.
    generators: list[str]
    drew_from_globals: bool


@dataclass
class PolicyCheck:
    """This checks that the players keep no state between batches, and do not mix rows."""

    plan: EvaluationPlan
    spec: BatchSpec
    player_log: PlayerLog
    drivers: Drivers
    # The players before the logged batch, and after it.
    before: Snapshot
    after: Snapshot
    # Loads the players anew.
    reload: Callable[[], AbstractContextManager[Drivers]]
    # Whether a player holds the task or an environment, and so may act on more than its observations.
    reads_task: Callable[[], bool]
    findings: Findings

    def run(self) -> None:
        """Make both checks, and add their outcomes to `findings`. A proven leak is an error."""
        with self.findings.skipping_on_error(POLICY_BATCHES, POLICY_ROWS):
            replay = self._replay()
            mismatch = self._first_mismatch(replay.actions, self.player_log.actions)
            if mismatch is None:
                self.findings.passed(POLICY_BATCHES)
                self._check_rows(replay)
                return
            try:
                reference = self._explain(mismatch)
            finally:
                self.after.restore()
            if reference is not None:
                self._check_rows(reference)

    def _explain(self, mismatch: _Mismatch) -> _PolicyReplay | None:
        """Find why a replay differs from the log, and return a repeatable replay if there is one."""
        fresh = self._replay_from(self.before)
        used = self._replay_from(self.after)
        if self._first_mismatch(fresh.actions, used.actions):
            self._prove_leak(fresh.actions, lambda: self._replay_from(self.before))
        elif self._first_mismatch(used.actions, self._replay_from(self.after).actions) is None:
            if used.drew_from_globals:
                # In the batch, the task's draws came between the policy's.
                self.findings.passed(POLICY_BATCHES)
                return used
            if self.reads_task():
                self.findings.skipped("it reads the task itself", POLICY_BATCHES, POLICY_ROWS)
                return None
        # State may also live where no snapshot reaches.
        self._prove_leak(self.player_log.actions, self._replay_reloaded)
        self.findings.inconclusive(
            f"When it was shown the same observations again, {self._describe(mismatch)}. It may have a random "
            f"generator that is not seeded. {POLICY_FORGETS}",
            POLICY_BATCHES,
            POLICY_ROWS,
        )
        return None

    def _prove_leak(self, expected: list[PlayerActions], run_fresh: Callable[[], _PolicyReplay]) -> None:
        """Raise if fresh players always give the expected actions, and used ones never do."""
        if self._has_hidden_randomness():
            return
        for _ in range(REPEATS):
            if self._first_mismatch(run_fresh().actions, expected):
                return
            if (mismatch := self._first_mismatch(self._replay_from(self.after).actions, expected)) is None:
                return
        assert mismatch is not None
        raise Leak(
            f"{self._describe(mismatch)} after it had run a batch, although it was reset and saw the same "
            "observations. It keeps state from one batch to the next.",
            POLICY_FORGETS,
        )

    def _has_hidden_randomness(self) -> bool:
        """Say whether fresh and used players draw other random numbers, which would explain a mismatch."""
        if self.before.has_jax_key or self.after.has_jax_key:
            return True
        drawn = []
        for snapshot in (self.before, self.after):
            replay = self._replay_from(snapshot)
            drawn.append({*replay.generators, *fingerprint(Snapshot(snapshot.roots).generators)})
        return drawn[0] != drawn[1]

    def _check_rows(self, plain: _PolicyReplay) -> None:
        """Raise if the actions of some rows depend on the observations of the others."""
        if self.plan.batch == 1:
            self.findings.passed(POLICY_ROWS)
            return
        first = self.player_log.inputs[0]
        decoys = Decoys.of(first.observation, first.live)
        if not any(_changes_any_row(decoys, given.observation) for given in self.player_log.inputs):
            self.findings.skipped("every row has the same observation", POLICY_ROWS)
            return
        for _ in range(REPEATS):
            with_decoys = self._replay(decoys=decoys)
            mismatch = self._first_mismatch(with_decoys.actions, plain.actions, decoys.watched)
            if mismatch is None:
                self.findings.passed(POLICY_ROWS)
                return
            again = self._replay()
            if with_decoys.generators != again.generators or self._first_mismatch(again.actions, plain.actions):
                self.findings.skipped("what it draws at random depends on what it sees", POLICY_ROWS)
                return
        assert mismatch is not None
        raise Leak(
            f"{self._describe(mismatch)} when only other episodes' observations were changed. "
            "It mixes the rows of a batch.",
            POLICY_SEPARATES,
        )

    def _replay_from(self, snapshot: Snapshot) -> _PolicyReplay:
        snapshot.restore()
        return self._replay()

    def _replay_reloaded(self) -> _PolicyReplay:
        with self.reload() as drivers:
            return self._replay(drivers)

    def _replay(self, drivers: Drivers | None = None, decoys: Decoys | None = None) -> _PolicyReplay:
        """Call the players as the rollout loop does."""
        drivers = drivers or self.drivers
        policy = drivers[self.spec.role]
        adversary = drivers.get(ADVERSARY)
        seeds = list(self.spec.seeds)
        actions = []
        shown = [given.observation for given in self.player_log.inputs]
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
            policy.value(map_leaves(np.array, shown[0]), self.player_log.inputs[0].live)
            if adversary is not None:
                adversary.reset(seeds)
            for observation, given in zip(shown, self.player_log.inputs, strict=True):
                action = _answer(policy, observation, given.live)
                disturbance = None
                if adversary is not None:
                    disturbance = _answer(adversary, observation, given.live)
                actions.append(PlayerActions(action, disturbance))
            drawn = fingerprint(global_generators())
        return _PolicyReplay(actions, drawn + fingerprint(self.before.generators), drawn != untouched)

    def _first_mismatch(
        self, first: list[PlayerActions], second: list[PlayerActions], watched: Mask | None = None
    ) -> _Mismatch | None:
        steps = zip(self.player_log.inputs, first, second, strict=False)
        for step, (given, ours, theirs) in enumerate(steps, start=1):
            live = given.live
            if watched is not None:
                live = live & watched
            for role, one, another in zip(self.drivers, ours, theirs, strict=False):
                if (rows := differing_rows(one, another, live, beyond_rounding=True)).any():
                    return _Mismatch(role, int(rows.argmax()), step)
        return None

    def _describe(self, mismatch: _Mismatch) -> str:
        episode = self.spec.numbers[mismatch.row]
        player = f"the {mismatch.role} {self.plan.players[mismatch.role].label}"
        return f"{player} gave another action at step {mismatch.step} of episode {episode}"


def _changes_any_row(decoys: Decoys, observation: Tree) -> bool:
    changed = differing_rows(observation, decoys.placed_in(observation), ~decoys.watched, beyond_rounding=False)
    return bool(changed.any())


def _answer(driver: Driver, observation: Tree, live: Mask) -> Tree:
    """Call a player. Both trees are copied, since it may write to its input or reuse its output."""
    return map_leaves(np.array, driver.act(map_leaves(np.array, observation), live))

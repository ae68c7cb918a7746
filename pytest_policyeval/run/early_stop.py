"""How many of an evaluation's episodes are wanted. Without early stopping, that is all of them from the start."""

from collections.abc import Collection

from pytest_policyeval.schema.plan import EvaluationPlan, Shard


class EarlyStopState:
    def __init__(self, plan: EvaluationPlan, readers: Collection[str]) -> None:
        """`readers` are the tests that may stop it early. It runs whole if they end without having needed anything."""
        self._plan = plan
        self._pending = set(readers)
        #: Test -> the worker that is running it.
        self.reading: dict[str, str] = {}
        self._needed = 0
        # The last batch that was asked for. Every gate needs the first.
        self._asked = 0

    @property
    def settled(self) -> bool:
        return not self._pending

    @property
    def kept(self) -> int:
        """The first episodes that the report is known to hold. It does not depend on who simulated what."""
        return self._needed or (self._plan.episodes if self.settled else 0)

    def begin(self, test: str, worker: str) -> None:
        self.reading[test] = worker

    def finish(self, test: str | None) -> None:
        self.reading.pop(test or "", None)
        self._pending = set() if test is None else self._pending - {test}

    def keep(self, episodes: int) -> None:
        self._needed = max(self._needed, episodes)

    def ask(self, shards: Collection[Shard]) -> None:
        self._asked = max([self._asked, *(shard.number for shard in shards)])

    def allows(self, shard: Shard, workers: int) -> bool:
        """While a gate is reading, each worker may run one shard ahead of it."""
        ahead = -(-workers // len(self._plan.checkpoints)) if self.reading else 0
        return shard.number <= self._asked + ahead or shard.number * self._plan.batch < self.kept

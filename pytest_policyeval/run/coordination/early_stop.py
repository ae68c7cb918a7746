"""How many of an evaluation's planned episodes are wanted."""

import math
from collections.abc import Collection

from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.plan import EvaluationPlan


class EarlyStopState:
    """Follows the gates that may stop one evaluation early. With none, every episode is wanted from the start.

    The evaluation also runs whole if its gates end without having needed an episode.
    """

    def __init__(self, plan: EvaluationPlan, gates: Collection[str]) -> None:
        self._plan = plan
        self._pending = set(gates)
        #: Each running gate, and the worker that runs it.
        self.running: dict[str, str] = {}
        self._needed = 0
        # The last batch that was asked for. Every gate needs the first.
        self._last_asked = 0

    @property
    def settled(self) -> bool:
        return not self._pending

    @property
    def kept(self) -> int:
        """How many of the first episodes the report is known to hold. It does not depend on who simulated what."""
        if self.settled and not self._needed:
            return self._plan.episodes
        return self._needed

    def begin(self, gate: str, worker: str) -> None:
        self.running[gate] = worker

    def finish(self, gate: str | None) -> None:
        """Note that a gate has ended. None says that no other will begin."""
        if gate is None:
            self._pending.clear()
        else:
            self.running.pop(gate, None)
            self._pending.discard(gate)

    def keep(self, episodes: int) -> None:
        self._needed = max(self._needed, episodes)

    def note_asked(self, batch: BatchSpec) -> None:
        self._last_asked = max(self._last_asked, batch.number)

    def allows(self, batch: BatchSpec, workers: int) -> bool:
        """Say whether a planned batch may start. While a gate runs, each worker may be one batch ahead of it."""
        ahead = 0
        if self.running:
            ahead = math.ceil(workers / len(self._plan.checkpoints))
        return batch.number <= self._last_asked + ahead or batch.numbers[0] < self.kept

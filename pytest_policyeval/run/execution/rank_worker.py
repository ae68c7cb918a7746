"""A worker that shares each request with the other ranks of `torch.distributed`."""

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.run.connection import Connection
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.messages import Describe, Message

from .timeout import Timeout
from .torch_distributed import RANKS_DISAGREE, Ranks
from .worker import EvaluationContext, Worker


class RankWorker(Worker):
    """Every rank has a coordinator of its own and asks for the same batches, so all end up with the whole run."""

    def __init__(self, connection: Connection, timeout: Timeout, ranks: Ranks, *, traces: bool) -> None:
        super().__init__(connection, timeout, traces=traces)
        self._ranks = ranks
        self._delivered: set[BatchSpec] = set()

    def _fetch(self, context: EvaluationContext, batches: tuple[BatchSpec, ...]) -> None:
        context.prepare()
        # One side after the other, so that no rank gets only the slower one.
        simulated = [batch for batch in batches if not context.plan.is_stored(batch.role)]
        missing = sorted((batch for batch in simulated if batch not in self._delivered), key=lambda batch: batch.role)

        def run_own_share() -> list[Message]:
            messages: list[Message] = []
            # Each checkpoint of a selection or a bisection has a setup of its own, which no report needs.
            if missing[0].candidate is None:
                messages.append(Describe(context.plan.name, self._runner(context).described_setup))
            for batch in missing[self._ranks.rank :: self._ranks.size]:
                messages += self._run_batch(context, batch)
            return messages

        if missing:
            shares = self._ranks.gather(missing, run_own_share)
            setups = [message for share in shares for message in share if isinstance(message, Describe)]
            if any(setup != setups[0] for setup in setups):
                raise PolicyEvalError(RANKS_DISAGREE)
            for share in shares:
                for message in share:
                    self.connection.send(message)
            self._delivered.update(missing)
        super()._fetch(context, batches)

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
        missing = sorted((batch for batch in batches if batch not in self._delivered), key=lambda batch: batch.role)

        def run_own_share() -> list[Message]:
            messages: list[Message] = [Describe(context.plan.name, self._runner(context).setup)]
            for batch in missing[self._ranks.rank :: self._ranks.size]:
                messages += self._run_batch(context, batch)
            return messages

        if missing:
            shares = self._ranks.gather(missing, run_own_share)
            if any(share[0] != shares[0][0] for share in shares):
                raise PolicyEvalError(RANKS_DISAGREE)
            for share in shares:
                for message in share:
                    self.connection.send(message)
            self._delivered.update(missing)
        super()._fetch(context, batches)

"""Episodes for one test's gates, through this process's worker."""

from collections.abc import Mapping, Sequence

import pytest

from pytest_policyeval.plugin.collection.targets import Planned
from pytest_policyeval.results.result import Result
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.messages import Keep
from pytest_policyeval.schema.plan import EvaluationPlan

from .channel import Link
from .session import Worker


class WorkerEpisodeSource:
    def __init__(
        self,
        worker: Worker,
        link: Link,
        request: pytest.FixtureRequest,
        planned: Sequence[Planned],
        results: dict[tuple[str, str], Result],
    ) -> None:
        """`results` are those that earlier tests have read, by (evaluation, role)."""
        self._worker, self._link, self._request, self._results = worker, link, request, results
        self._planned = {each.plan.name: each for each in planned}

    def result(self, plan: EvaluationPlan, role: str) -> Result:
        if (plan.name, role) not in self._results:
            self.keep(plan, plan.episodes)
            self._results[plan.name, role] = Result(self._rows(plan, range(plan.episodes), role), plan.rules)
        return self._results[plan.name, role]

    def batch(self, plan: EvaluationPlan, number: int) -> Mapping[str, Sequence[EpisodeResult]]:
        first = range(number * plan.batch, number * plan.batch + 1)
        return {role: self._rows(plan, first, role) for role in plan.checkpoints}

    def keep(self, plan: EvaluationPlan, episodes: int) -> None:
        self._link.send(Keep(plan.name, episodes))

    def confirm(self, plan: EvaluationPlan) -> None:
        self._worker.confirm(self._request, self._planned[plan.name])

    def _rows(self, plan: EvaluationPlan, episodes: range, role: str) -> list[EpisodeResult]:
        return self._worker.rows(self._request, self._planned[plan.name], plan.shards(episodes), role)

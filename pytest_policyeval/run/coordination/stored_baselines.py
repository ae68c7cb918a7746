"""The coordinator's stored baselines, whose batches it fills in as the policy's arrive."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_policyeval.run.connection import pack_rows, unpack_rows
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.messages import Deliver
from pytest_policyeval.schema.plan import BASELINE, POLICY, EvaluationPlan
from pytest_policyeval.schema.setup import PolicySetup, Setup

# These import numpy, which a run that evaluates nothing must not pay for.
if TYPE_CHECKING:
    from pytest_policyeval.history.stored.baseline import StoredBaseline
    from pytest_policyeval.history.stored.read import StoredRun


class StoredBaselines:
    """Keeps each evaluation's stored baseline. `check_report` may refuse a report before it is read."""

    def __init__(self, check_report: Callable[[Path], None]) -> None:
        self._check_report = check_report
        self._baselines: dict[str, StoredBaseline] = {}
        #: What the reports say of each, once it is known to be paired.
        self.setups: dict[str, PolicySetup] = {}
        # By the policy's batch: the baseline's run of it, which has been asked for and is not filled in yet.
        self._wanted: dict[BatchSpec, BatchSpec] = {}

    def open(self, plans: Iterable[EvaluationPlan]) -> None:
        """Read the stored runs that these evaluations name."""
        stored = {plan.name: (plan, Path(plan.stored_baseline)) for plan in plans if plan.stored_baseline}
        if not stored:
            return
        from pytest_policyeval.history.stored.baseline import StoredBaseline
        from pytest_policyeval.history.stored.read import read_run

        runs: dict[Path, StoredRun] = {}
        for _, report in stored.values():
            self._check_report(report)
        for name, (plan, report) in stored.items():
            if report not in runs:
                runs[report] = read_run(report.parent)
            self._baselines[name] = StoredBaseline(runs[report], plan)
            for batch in plan.batches(role=BASELINE):
                self.want(plan, batch)

    def check(self, evaluation: str, setup: Setup) -> None:
        """Raise unless an evaluation, as it was built, is paired with any stored baseline that it has."""
        if evaluation in self._baselines and evaluation not in self.setups:
            from pytest_policyeval.results.summary import installed_versions

            self.setups[evaluation] = self._baselines[evaluation].checked(setup, installed_versions())

    def want(self, plan: EvaluationPlan, batch: BatchSpec) -> BatchSpec:
        """Note that one of a stored baseline's batches is needed, and return the policy's run of it."""
        own = plan.as_played_by(batch, POLICY)
        self._wanted[own] = batch
        return own

    def counterpart(self, delivery: Deliver) -> Deliver | None:
        """Return the stored run of a batch of the policy's, if that is wanted."""
        batch = self._wanted.pop(delivery.batch, None)
        if batch is None:
            return None
        return Deliver(batch, pack_rows(self._baselines[batch.evaluation].runs_of(unpack_rows(delivery.rows))))

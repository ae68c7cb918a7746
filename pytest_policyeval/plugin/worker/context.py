"""An evaluation as the worker sees it from one pytest item, whose request provides the fixtures."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pytest

from pytest_policyeval.plugin.collection.fixture_scopes import SharedFixtures
from pytest_policyeval.plugin.collection.targets import Planned
from pytest_policyeval.plugin.collection.views import view_of
from pytest_policyeval.plugin.options import Settings
from pytest_policyeval.schema.plan import EvaluationPlan

from .rule_classes import RuleClasses
from .task_changes import Reader, TaskChanges

if TYPE_CHECKING:
    from pytest_policyeval.rollout.job import Job


@dataclass(frozen=True)
class SessionState:
    """What all of one process's items share."""

    config: pytest.Config
    settings: Settings
    fixtures: SharedFixtures
    rule_classes: RuleClasses
    changes: TaskChanges
    # Of the whole run.
    batch_count: int


@dataclass(frozen=True)
class ItemContext:
    """The worker's `EvaluationContext` under pytest."""

    session: SessionState
    request: pytest.FixtureRequest
    planned: Planned

    @property
    def plan(self) -> EvaluationPlan:
        return self.planned.plan

    def prepare(self) -> Mapping[str, Any]:
        self.session.rule_classes.note_test(self.request)
        return self.session.fixtures.values(self.request, self.planned.target.marked)

    def job(self) -> Job:
        from .jobs import job_for

        session = self.session
        return job_for(session.config, session.settings, self.planned, self.prepare(), session.batch_count)

    def confirm(self, *, judges: bool) -> None:
        fixtures = self.prepare()
        session = self.session
        marked = self.planned.target.marked
        classes = session.rule_classes
        if judges:
            classes.refuse_if_not_set_up(marked)
        reader = Reader(
            judges=judges,
            fixtures=fixtures,
            everywhere=session.fixtures.needed_by(marked),
            rule_class=self.request.cls if view_of(self.request.node) else None,
            other_classes=classes.closed(marked),
            names_of_other_classes=classes.names_of_closed(marked),
        )
        session.changes.confirm(self.planned, reader)

    def running(self) -> AbstractContextManager[object]:
        return self.session.changes.running(self.planned)

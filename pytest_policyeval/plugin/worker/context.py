"""An evaluation as the worker sees it from one pytest item, whose request provides the fixtures."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pytest

from pytest_policyeval.plugin.collection.fixture_scopes import SharedFixtures
from pytest_policyeval.plugin.collection.marker import MarkedNode
from pytest_policyeval.plugin.collection.targets import Planned
from pytest_policyeval.plugin.options import Settings
from pytest_policyeval.schema.plan import EvaluationPlan

from .rule_classes import RuleClasses
from .task_changes import TaskChanges

if TYPE_CHECKING:
    from pytest_policyeval.rollout.job import Job


@dataclass(frozen=True)
class SessionState:
    """What all of one process's items share."""

    config: pytest.Config
    settings: Settings
    fixtures: SharedFixtures
    # The names of those that all of a marker's tests have.
    common_fixtures: Mapping[MarkedNode, set[str]]
    changes: TaskChanges
    # Of the whole run.
    batch_count: int
    rule_classes: RuleClasses = field(default_factory=RuleClasses)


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
        marked = self.planned.target.marked
        values = self.session.fixtures.values(self.request, marked)
        classes = self.session.rule_classes
        classes.note_test(self.request)
        for cls in classes.never_set_up(marked):
            with self.session.changes.shared_fixture(f"{cls.__qualname__}.setup_class", [self.planned]):
                classes.set_up(cls)
        return values

    def job(self) -> Job:
        from .jobs import job_for

        session = self.session
        fixtures = self.prepare()
        marked = self.planned.target.marked
        common = session.common_fixtures.get(marked, self.request.fixturenames)
        session.rule_classes.refuse_missing_fixtures(marked, session.fixtures.may_write_to_classes(common))
        return job_for(session.config, session.settings, self.planned, fixtures, session.batch_count)

    def confirm(self) -> None:
        fixtures = self.prepare()
        everywhere = self.session.fixtures.needed_by(self.planned.target.marked)
        self.session.changes.confirm(self.planned, fixtures, everywhere)

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.session.changes.running(self.planned), self.session.rule_classes.judging(self.planned.target.marked):
            yield

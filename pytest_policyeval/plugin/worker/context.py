"""An evaluation as the worker sees it from one pytest item, whose request provides the fixtures."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pytest

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.plugin.collection.fixture_scopes import SharedFixtures
from pytest_policyeval.plugin.collection.targets import Planned
from pytest_policyeval.plugin.options import Settings
from pytest_policyeval.schema.plan import EvaluationPlan

from .task_changes import TaskChanges

if TYPE_CHECKING:
    from pytest_policyeval.rollout.job import Job


@dataclass(frozen=True)
class SessionState:
    """What all of one process's items share."""

    config: pytest.Config
    settings: Settings
    fixtures: SharedFixtures
    changes: TaskChanges
    # Of the whole run.
    batch_count: int
    # The test classes that pytest has set up in this process.
    entered_classes: set[type] = field(default_factory=set)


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
        return self.session.fixtures.values(self.request, self.planned.target.marked)

    def job(self) -> Job:
        from .jobs import job_for

        self._refuse_unprepared_rules()
        session = self.session
        return job_for(session.config, session.settings, self.planned, self.prepare(), session.batch_count)

    def _refuse_unprepared_rules(self) -> None:
        for rule in self.planned.target.marked.rules:
            for cls in rule.needs_setup_of:
                if cls not in self.session.entered_classes:
                    raise PolicyEvalError(
                        f"the rule {rule.name} is to judge episodes, but the setup of {cls.__name__} has not run, "
                        "since none of its tests has. Use a class attribute or a module-scoped fixture, or move the "
                        "marker to that class."
                    )

    def confirm(self) -> None:
        self.session.changes.confirm(self.planned, self.prepare())

    def running(self) -> AbstractContextManager[object]:
        return self.session.changes.running(self.planned)

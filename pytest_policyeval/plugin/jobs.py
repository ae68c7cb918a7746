"""From a planned evaluation and its fixtures' values to the live objects that a runner needs."""

import copy
from functools import partial
from typing import Any

import pytest

from ..evaluation.runner import Job, available_cores
from ..policies.checkpoint_file import LoadSettings
from ..records.errors import blaming
from ..rollout.episode import Episode
from ..rollout.judge import Rule
from ..tasks.devices import take_own_gpu
from ..tasks.opening import as_task
from ..tasks.simulation import Task
from .marker import RuleDefinition
from .options import Settings
from .planning import Planned


def job_for(config: pytest.Config, settings: Settings, planned: Planned, fixtures: dict[str, Any]) -> Job:
    scope = planned.target.scope
    task = scope.tasks[planned.target.task]
    if not isinstance(task, Task):
        with blaming(f"the fixture {task.name} gave no task"):
            task = as_task(fixtures[task.name])
    # Loaders and per-episode policies see the name that the marker gave.
    task = copy.copy(task)
    task.name = planned.target.task
    worker = getattr(config, "workerinput", {})
    take_own_gpu(int("".join(filter(str.isdecimal, worker.get("workerid", ""))) or 0))
    return Job(
        plan=planned.plan,
        task=task,
        sources=planned.sources,
        rules=[Rule(rule.name, partial(_call_rule, rule, fixtures)) for rule in scope.rules],
        settings=LoadSettings(
            device=settings.get("device"),
            trust=bool(settings.get("trust")),
            sampled=planned.plan.actions == "sampled",
            timeout=settings.get("timeout"),
            plugins=(lambda file: scope.node.ihook.pytest_policyeval_load(file=file),),
        ),
        threads=settings.get("threads") or max(1, available_cores() // worker.get("workercount", 1)),
        load=scope.keywords.get("load"),
    )


def _call_rule(rule: RuleDefinition, fixtures: dict[str, Any], episode: Episode) -> object:
    return rule.function()(episode=episode, **{name: fixtures[name] for name in rule.fixtures})

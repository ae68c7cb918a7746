"""An evaluation whose objects were passed to `evaluate()`, and its plan."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.cache.keys import Caching
from pytest_policyeval.policies.references.resolve import Source, locate
from pytest_policyeval.rollout.job import Job
from pytest_policyeval.run.eval_tools.discovery import describe_tools
from pytest_policyeval.run.planning import (
    make_job,
    plan_evaluation,
    stored_report,
    with_conditions,
    with_stored_baseline,
    with_sweeps,
)
from pytest_policyeval.schema.plan import BASELINE, EvaluationPlan, evaluation_name
from pytest_policyeval.schema.significance import shared_levels
from pytest_policyeval.tasks.gymnasium.task import bank_of

from .arguments import Request

# By task, and then by role.
Players = Mapping[str, Mapping[str, object]]


@dataclass(frozen=True)
class LocalContext:
    """The worker's `EvaluationContext` in `evaluate()`."""

    plan: EvaluationPlan
    sources: Mapping[str, Source]
    request: Request
    ended: Event
    # The checkpoints that a selection or a bisection runs in it.
    candidates: Sequence[Source] = ()

    def prepare(self) -> Mapping[str, object]:
        if self.ended.is_set():
            raise PolicyEvalError(
                "what a gate was given cannot be read once evaluate() has ended, since the policy may have changed. "
                "Read what evaluate() returns."
            )
        return {}

    def job(self) -> Job:
        request = self.request
        caching = None
        if request.cache is not None:
            caching = Caching(request.cache)
        task = request.tasks[self.plan.task]
        job = make_job(self.plan, task, self.sources, request.rules, request.job_options, caching)
        return replace(job, candidates=self.candidates)

    def confirm(self, *, judges: bool) -> None:
        """Do nothing: the caller is the only one who can change these objects during the call."""

    def running(self) -> AbstractContextManager[object]:
        return nullcontext()


def plan_contexts(request: Request, players: Players, ended: Event) -> list[LocalContext]:
    """Find and hash the players, and plan each task in each split."""
    compared = sum(BASELINE in each for each in players.values()) * len(request.splits)
    levels = shared_levels(compared, int(compared > 1))
    rules = [rule.name for rule in request.rules]
    tools = describe_tools(request.tools, Path.cwd())
    contexts = []
    for task, given in players.items():
        report = stored_report(given.get(BASELINE), Path.cwd(), task)
        simulated = [role for role in given if role != BASELINE or report is None]
        sources = {role: locate(given[role], Path.cwd(), task) for role in simulated}
        for split in request.splits:
            name = evaluation_name(task, split)
            plan = plan_evaluation(name, task, split, rules, sources, request.episode_options, levels)
            if report is not None:
                plan = with_stored_baseline(plan, given[BASELINE], report)
            plan = with_conditions(plan, request.conditions[task], request.fixed, "set")
            plan = with_sweeps(plan, request.sweeps, "sweep")
            plan = replace(plan, bank=bank_of(request.tasks[task]), tools=tools)
            contexts.append(LocalContext(plan, sources, request, ended))
    return contexts

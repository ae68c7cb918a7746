"""A finished run: the one object that every report is a view of."""

import math
import platform
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import metadata

from pytest_policyeval.base.libraries import REPORTED_LIBRARIES
from pytest_policyeval.schema.diagnostics import BatchDiagnostics
from pytest_policyeval.schema.metric_kinds import BUILT_IN_METRICS
from pytest_policyeval.schema.plan import BASELINE, POLICY, VERIFY_GATE, EvaluationPlan, worse_level
from pytest_policyeval.schema.prices import Prices
from pytest_policyeval.schema.recordings import ActionEffect, Clip, NotRecorded, Recording
from pytest_policyeval.schema.setup import Notice, Setup
from pytest_policyeval.schema.spot_checks import SpotCheck

from .certificate import Certificate, grade
from .comparison import compare_success
from .copies import refuse_shared_starts
from .cost import Cost, cost_of
from .notices import of_evaluation, of_suite
from .result import Comparison, Result, pooled


@dataclass(frozen=True)
class Gate:
    """A test that read the evaluation, or a gate that a flag asked for."""

    name: str
    status: str
    message: str
    # The success rates that it required.
    rates: tuple[float, ...] = ()
    # If it passed: what it showed that the report's own numbers do not.
    note: str = ""
    # Whether it was missed in a test that caught the error, or that is expected to fail.
    excused: bool = False

    @property
    def is_on_the_policy(self) -> bool:
        """--policy-verify judges the evaluation instead."""
        return not self.name.startswith(VERIFY_GATE)


class _Sides:
    # By role, the policy first.
    results: Mapping[str, Result]

    @property
    def _plans(self) -> Sequence[EvaluationPlan]:
        raise NotImplementedError

    @property
    def stopped_early(self) -> bool:
        return self.policy.stopped

    @property
    def level(self) -> float:
        """At which `worse` is tested."""
        return worse_level(self._plans) if self.comparison is None else self.comparison.level

    @cached_property
    def certificates(self) -> Mapping[str, Certificate]:
        """By role. Only where margins give the sign of a value a meaning."""
        return {role: found for role, side in self.results.items() if side.safe and (found := grade(side))}

    @property
    def policy(self) -> Result:
        return self.results[POLICY]

    @property
    def baseline(self) -> Result | None:
        return self.results.get(BASELINE)

    @cached_property
    def comparison(self) -> Comparison | None:
        if not (self.baseline and self.policy.success):
            return None
        return compare_success(self.policy, self.baseline, self._plans)

    @cached_property
    def check_names(self) -> list[str]:
        return list({name: None for result in self.results.values() for name in result.checks})

    @cached_property
    def metric_names(self) -> list[str]:
        found = {name: None for result in self.results.values() for name in result.metrics}
        return [name for name in {**BUILT_IN_METRICS, **found} if name in found]


@dataclass(frozen=True)
class EvaluationSummary(_Sides):
    plan: EvaluationPlan
    setup: Setup
    results: Mapping[str, Result]
    gates: Sequence[Gate]
    # In order of interest. A regression is followed by the baseline's run of the same episode.
    recordings: Sequence[Recording] = ()
    # By (role, episode), for the first recordings only.
    clips: Mapping[tuple[str, int], Clip] = field(default_factory=dict)
    unrecorded: Sequence[NotRecorded] = ()
    # Each side's batches, in order.
    surveys: Mapping[str, Sequence[BatchDiagnostics]] = field(default_factory=dict)
    prices: Prices = field(default_factory=dict)
    traced: bool = False
    # Whether a gate on its suite covers it.
    in_gated_suite: bool = False
    # None where it was not measured.
    control: ActionEffect | None = None

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def episodes(self) -> int:
        """Fewer than the plan's, after an early stop."""
        return len(self.policy.rows)

    @property
    def _plans(self) -> Sequence[EvaluationPlan]:
        return [self.plan]

    @cached_property
    def costs(self) -> Mapping[str, Cost]:
        return {role: cost_of(surveys, self.prices) for role, surveys in self.surveys.items()}

    @cached_property
    def spot_checks(self) -> Mapping[str, Sequence[SpotCheck]]:
        """By role, each once."""
        return {
            role: list(dict.fromkeys(check for survey in surveys for check in survey.spot_checks))
            for role, surveys in self.surveys.items()
        }

    def label(self, role: str) -> str:
        return self.plan.checkpoints[role].label

    def recording(self, role: str, episode: int) -> Recording | None:
        return self._recordings.get((role, episode))

    @cached_property
    def _recordings(self) -> dict[tuple[str, int], Recording]:
        return {(each.role, each.episode): each for each in self.recordings}

    @cached_property
    def notices(self) -> list[Notice]:
        return of_evaluation(self)


@dataclass(frozen=True)
class SuiteSummary(_Sides):
    """A marker's evaluations, pooled."""

    name: str
    members: Sequence[EvaluationSummary]
    gates: Sequence[Gate]

    def __post_init__(self) -> None:
        refuse_shared_starts(self._plans, [each.policy.rows for each in self.members])

    @cached_property
    def results(self) -> Mapping[str, Result]:  # type: ignore[override]
        roles = [role for role in (POLICY, BASELINE) if all(role in each.results for each in self.members)]
        return {role: pooled([each.results[role] for each in self.members], self._plans[0]) for role in roles}

    @property
    def _plans(self) -> Sequence[EvaluationPlan]:
        return [each.plan for each in self.members]

    def label(self, role: str) -> str:
        labels = {each.label(role) for each in self.members}
        return labels.pop() if len(labels) == 1 else f"the {role}"

    @cached_property
    def notices(self) -> list[Notice]:
        return of_suite(self)


Gated = EvaluationSummary | SuiteSummary


@dataclass(frozen=True)
class AdversarySet:
    """One task in one split, against each of several adversaries."""

    name: str
    members: Sequence[EvaluationSummary]

    @property
    def strongest(self) -> EvaluationSummary:
        """Where the policy succeeded least; then where it was least safe, and then where it earned least."""

        def score(each: EvaluationSummary) -> list[float]:
            reward = each.policy.metrics.get("total_reward")
            rates = [rate.rate for rate in (each.policy.success, each.policy.safe) if rate]
            return [*rates, reward.mean if reward else -math.inf]

        return min(self.members, key=score)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in REPORTED_LIBRARIES:
        try:
            versions[library] = metadata.version(library)
        except metadata.PackageNotFoundError:
            continue
    return versions


@dataclass(frozen=True)
class RunSummary:
    evaluations: Sequence[EvaluationSummary]
    passed: bool
    suites: Sequence[SuiteSummary] = ()
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    versions: Mapping[str, str] = field(default_factory=_versions)

    @property
    def gated(self) -> list[Gated]:
        return [*self.evaluations, *self.suites]

    @property
    def contests(self) -> list[AdversarySet]:
        found: dict[tuple[str, tuple[str, ...], str], list[EvaluationSummary]] = {}
        for each in self.evaluations:
            if each.plan.contest:
                found.setdefault((each.plan.contest, each.plan.rules, each.setup.task.source), []).append(each)
        return [AdversarySet(name, members) for (name, _, _), members in found.items() if len(members) > 1]

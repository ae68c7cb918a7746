"""The summary of a finished run. Every report is a view of it."""

import math
import platform
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

from pytest_policyeval.base.libraries import REPORTED_LIBRARIES, versions_of
from pytest_policyeval.schema.choices import Bisection, Selection
from pytest_policyeval.schema.diagnostics import BatchDiagnostics
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.metric_kinds import BUILT_IN_METRICS
from pytest_policyeval.schema.origin import Origin
from pytest_policyeval.schema.plan import BASELINE, POLICY, VERIFY_GATE, EvaluationPlan, refuse_shared_bank, worse_level
from pytest_policyeval.schema.prices import Prices
from pytest_policyeval.schema.recordings import ActionEffect, CaseRecording, Clip, NotRecorded, Recording
from pytest_policyeval.schema.setup import Notice, Setup
from pytest_policyeval.schema.spot_checks import SpotCheck

from . import notices
from .cases.result import CaseResult
from .cases.wording import about_cases
from .certificate import Certificate, grade
from .comparison import Comparison, compare_success
from .copies import refuse_shared_starts
from .cost import Cost, cost_of
from .result import Result, pooled
from .searches.summary import SearchSummary
from .sweeps.notices import about_sweep
from .sweeps.result import SweepResult


@dataclass(frozen=True)
class Gate:
    """The outcome of a test that read the evaluation, or of a gate that a flag asked for.

    Attributes:
        name: The test's or the flag's name.
        status: Whether it passed, failed, was skipped or was caught.
        message: What it found.
        rates: The success rates that it required.
        note: If it passed, what it showed that the report's own numbers do not.
        excused: Whether it was missed in a test that caught the error or is expected to fail.
        safe_rates: The safe rates that it required.
        precisions: The precisions of the certificate that it required.
    """

    name: str
    status: str
    message: str
    rates: tuple[float, ...] = ()
    note: str = ""
    excused: bool = False
    safe_rates: tuple[float, ...] = ()
    precisions: tuple[float, ...] = ()

    @property
    def is_on_the_policy(self) -> bool:
        """Whether the gate judges the policy. That of --policy-verify judges the evaluation."""
        return not self.name.startswith(VERIFY_GATE)


class _Summary:
    """What the summaries of an evaluation and of a suite have in common."""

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
        """The one-sided significance level at which `worse` is tested."""
        if self.comparison is None:
            return worse_level(self._plans)
        return self.comparison.level

    @cached_property
    def certificates(self) -> Mapping[str, Certificate]:
        """Each side's certificate. Only a task with margins gives the sign of a value a meaning."""
        certificates = {}
        for role, result in self.results.items():
            if result.safe and (certificate := grade(result)):
                certificates[role] = certificate
        return certificates

    @property
    def policy(self) -> Result:
        return self.results[POLICY]

    @property
    def baseline(self) -> Result | None:
        return self.results.get(BASELINE)

    @cached_property
    def comparison(self) -> Comparison | None:
        """The comparison on success, or None without a baseline or a success rule."""
        if not (self.baseline and self.policy.success):
            return None
        return compare_success(self.policy, self.baseline, self._plans)

    @cached_property
    def check_names(self) -> list[str]:
        """The checks that either side has."""
        return list({name: None for result in self.results.values() for name in result.checks})

    @cached_property
    def metric_names(self) -> list[str]:
        """The metrics that either side has, the built-in ones first."""
        found = {name: None for result in self.results.values() for name in result.metrics}
        return [name for name in {**BUILT_IN_METRICS, **found} if name in found]


@dataclass(frozen=True)
class EvaluationSummary(_Summary):
    """One finished evaluation.

    Attributes:
        plan: What was to be run.
        setup: The task and the policies, as they were loaded.
        results: Each side's episodes by role, the policy first.
        gates: The outcomes of the gates on it.
        recordings: The recorded episodes, in order of interest. A regression is followed by the
            baseline's run of the same episode.
        clips: The clips of the first recordings, by (role, episode).
        unrecorded: The episodes that could not be recorded.
        diagnostics: The diagnostics of each side's batches, in order.
        prices: The price table for language models.
        traced: Whether traces were saved.
        in_gated_suite: Whether a gate on its suite covers it.
        action_effect: The effect of the policy's actions, or None if that was not measured.
        sweeps: Its sweeps, whose episodes are in none of the above.
        searches: Its searches, likewise.
        cases: Its pinned cases, likewise.
        case_recordings: The recordings of the cases that were found, and of the pinned ones that failed.
    """

    plan: EvaluationPlan
    setup: Setup
    results: Mapping[str, Result]
    gates: Sequence[Gate]
    recordings: Sequence[Recording] = ()
    clips: Mapping[tuple[str, int], Clip] = field(default_factory=dict)
    unrecorded: Sequence[NotRecorded] = ()
    diagnostics: Mapping[str, Sequence[BatchDiagnostics]] = field(default_factory=dict)
    prices: Prices = field(default_factory=dict)
    traced: bool = False
    in_gated_suite: bool = False
    action_effect: ActionEffect | None = None
    sweeps: Sequence[SweepResult] = ()
    searches: Sequence[SearchSummary] = ()
    cases: Sequence[CaseResult] = ()
    case_recordings: Sequence[CaseRecording] = ()

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def episodes(self) -> int:
        """The number of episodes, which after an early stop is less than the plan's."""
        return len(self.policy.rows)

    @property
    def _plans(self) -> Sequence[EvaluationPlan]:
        return [self.plan]

    @cached_property
    def costs(self) -> Mapping[str, Cost]:
        return {role: cost_of(batches, self.prices) for role, batches in self.diagnostics.items()}

    @cached_property
    def spot_checks(self) -> Mapping[str, Sequence[SpotCheck]]:
        """Each side's spot checks, without duplicates."""
        by_role = {}
        for role, batches in self.diagnostics.items():
            checks = [check for batch in batches for check in batch.spot_checks]
            by_role[role] = list(dict.fromkeys(checks))
        return by_role

    def label(self, role: str) -> str:
        return self.plan.checkpoints[role].label

    def recording(self, role: str, episode: int) -> Recording | None:
        return self._recordings.get((role, episode))

    @property
    def all_recordings(self) -> list[Recording]:
        """The recordings of the cases, and then those of its own episodes."""
        return [*(each.recording for each in self.case_recordings), *self.recordings]

    def recordings_of_case(self, name: str, row: EpisodeResult) -> list[CaseRecording]:
        """Return the recordings of a case's episode, the policy's first."""
        found = [each for each in self.case_recordings if (each.case, each.recording.episode) == (name, row.number)]
        return sorted(found, key=lambda each: each.recording.role != POLICY)

    @cached_property
    def _recordings(self) -> dict[tuple[str, int], Recording]:
        return {(each.role, each.episode): each for each in self.recordings}

    @cached_property
    def notices(self) -> list[Notice]:
        """What a reader must know before believing these numbers, without duplicates."""
        found = [
            *notices.from_loading(self.setup),
            *notices.from_batches(self.diagnostics),
            *notices.about_settings(self.plan),
            *notices.about_device(self.setup),
            *notices.about_episodes(self.plan, self.results, self.setup.task.bank),
            *notices.about_bank(self.setup.task.bank, self.episodes),
            *notices.about_starts(self.results),
            *notices.about_same_checkpoint(self.plan, self.setup, self.results),
            *notices.about_level(self.comparison),
            *(notice for sweep in self.sweeps for notice in about_sweep(sweep, self.setup.task.bank)),
            *(notice for search in self.searches for notice in search.notices(self.policy)),
            *about_cases(self.plan, self.cases),
            *notices.about_cache(self.diagnostics),
            *notices.about_prices(self.plan, self.diagnostics, self.prices),
            *notices.about_recordings(self.plan, self.unrecorded),
        ]
        return list(dict.fromkeys(found))


@dataclass(frozen=True)
class SuiteSummary(_Summary):
    """A marker's evaluations, pooled."""

    name: str
    members: Sequence[EvaluationSummary]
    gates: Sequence[Gate]

    def __post_init__(self) -> None:
        refuse_shared_bank(self._plans, [each.setup.task.bank for each in self.members])
        refuse_shared_starts(self._plans, [each.policy.rows for each in self.members])

    @cached_property
    def results(self) -> Mapping[str, Result]:  # type: ignore[override]
        """The pooled episodes of each role that every member has."""
        by_role = {}
        for role in (POLICY, BASELINE):
            if all(role in each.results for each in self.members):
                results = [each.results[role] for each in self.members]
                by_role[role] = pooled(results, self._plans[0])
        return by_role

    @property
    def _plans(self) -> Sequence[EvaluationPlan]:
        return [each.plan for each in self.members]

    def label(self, role: str) -> str:
        labels = {each.label(role) for each in self.members}
        if len(labels) == 1:
            return labels.pop()
        return f"the {role}"

    @cached_property
    def notices(self) -> list[Notice]:
        """What a reader must know about the pooled numbers, beyond each member's notices."""
        members = [each.policy for each in self.members]
        return [
            *notices.about_repeated_evaluations(self.name, self.policy, members),
            *notices.about_approximation(self.policy, self.comparison),
            *notices.about_level(self.comparison),
        ]


Gated = EvaluationSummary | SuiteSummary


@dataclass(frozen=True)
class AdversarySet:
    """One task in one split, against each of several adversaries."""

    name: str
    members: Sequence[EvaluationSummary]

    @property
    def strongest(self) -> EvaluationSummary:
        """The evaluation with the lowest success rate. Ties go by the safe rate, then the reward."""
        return min(self.members, key=_policy_score)


def _policy_score(evaluation: EvaluationSummary) -> list[float]:
    policy = evaluation.policy
    score = [rate.rate for rate in (policy.success, policy.safe) if rate]
    if "total_reward" in policy.metrics:
        score.append(policy.metrics["total_reward"].mean)
    else:
        score.append(-math.inf)
    return score


# Reading the metadata takes longer than a short evaluation.
@cache
def installed_versions() -> Mapping[str, str]:
    """Return the versions of Python, and of those libraries that a report records and that are installed."""
    return {"python": platform.python_version(), **versions_of(REPORTED_LIBRARIES)}


@dataclass(frozen=True)
class RunSummary:
    """All the evaluations and suites of one run, and whether the run passed."""

    evaluations: Sequence[EvaluationSummary]
    passed: bool
    suites: Sequence[SuiteSummary] = ()
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    versions: Mapping[str, str] = field(default_factory=installed_versions)
    origin: Origin = field(default_factory=Origin)
    # How the policy was chosen among the checkpoints of a training run, if it was.
    choice: Selection | Bisection | None = None

    @property
    def gated(self) -> list[Gated]:
        """Everything that can have gates: the evaluations, then the suites."""
        return [*self.evaluations, *self.suites]

    @property
    def adversary_sets(self) -> list[AdversarySet]:
        """The groups of evaluations that differ only in their adversary."""
        groups: dict[tuple[str, tuple[str, ...], str], list[EvaluationSummary]] = {}
        for each in self.evaluations:
            if each.plan.adversary_set:
                key = (each.plan.adversary_set, each.plan.rules, each.setup.task.source)
                groups.setdefault(key, []).append(each)
        return [AdversarySet(name, members) for (name, _, _), members in groups.items() if len(members) > 1]

"""This module holds the sentences that several reports share."""

import math
from collections.abc import Sequence

from pytest_policyeval.base.formatting import bound, counted, number, one_sided, possible_drop
from pytest_policyeval.results.certificate import Bin, Certificate, certified_failures
from pytest_policyeval.results.comparison import Comparison
from pytest_policyeval.results.cost import Cost
from pytest_policyeval.results.result import FailureGroup, Result
from pytest_policyeval.results.summary import AdversarySet, EvaluationSummary, Gated, SuiteSummary
from pytest_policyeval.schema.batch import episode_seed
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import POLICY, EvaluationPlan
from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats.intervals import rate_lower_bound
from pytest_policyeval.stats.paired.mcnemar import NO_CLEAR_DIFFERENCE

from .served import served_phrase

NOT_RECORDED = "not recorded"


def comparison_headline(comparison: Comparison) -> str:
    """Return the comparison's verdict, followed by its numbers."""
    if comparison.verdict == NO_CLEAR_DIFFERENCE:
        return f"{comparison.verdict} from the baseline: {comparison}"
    return f"{comparison.verdict} than the baseline: {comparison}"


def comparison_caveat(comparison: Comparison) -> str | None:
    """Return a warning that no clear difference does not mean equal, where that is the verdict."""
    if comparison.verdict != NO_CLEAR_DIFFERENCE:
        return None
    if math.isnan(comparison.low):
        return "That is not the same as equal: the run stopped once its gates were decided."
    return f"That is not the same as equal. {possible_drop(comparison.low)}"


def early_stop_phrase(evaluation: Gated) -> str | None:
    """Return what an early stop means for the numbers, or None if there was none."""
    if not evaluation.stopped_early:
        return None
    if isinstance(evaluation, SuiteSummary):
        per_member = len(evaluation.policy.rows) // len(evaluation.members)
        extent = f"These are the first {counted(per_member, 'episode')} of each"
    else:
        planned = counted(evaluation.plan.episodes, "episode")
        extent = f"Stopped early, after {evaluation.episodes:,} of {planned}"
    return (
        f"{extent}. The outcomes chose that moment, so there are no confidence intervals, and the rates are only rough."
    )


def safety_phrases(evaluation: Gated, role: str) -> list[str]:
    """Return what is known of one role's safety, in phrases that follow its checkpoint's name."""
    result = evaluation.results[role]
    safe = result.safe
    if safe is None:
        return []
    if safe.count == safe.n and not result.stopped:
        highest = bound(violation_bound(result), up=True)
        phrases = [f"stayed safe in all {safe.n:,}: its violation rate is likely at most {highest}"]
    else:
        phrases = [f"stayed safe in {safe}"]
    if result.reach_avoid:
        phrases.append(f"reached the target and stayed safe in {result.reach_avoid}")
    if role in evaluation.certificates:
        phrases += _certificate_phrases(evaluation.certificates[role], result)
    return phrases


def _certificate_phrases(certificate: Certificate, result: Result) -> list[str]:
    if certificate.precision.n:
        phrases = [f"certificate precision: {certificate.precision} succeeded"]
    else:
        phrases = ["certified no episode"]
    if certificate.false_safe.n:
        phrase = f"false-safe rate: {certificate.false_safe} failures were certified"
        if certified := certified_failures(result):
            safe = sum(bool(row.safe) for row in certified)
            phrase += f", of which {len(certified) - safe:,} became unsafe and {safe:,} stayed safe"
        phrases.append(phrase)
    if certificate.ungraded:
        phrases.append(f"had no finite value in {counted(len(certificate.ungraded), 'episode')}")
    return phrases


def violation_bound(result: Result) -> float:
    """Return the exact upper confidence bound on the violation rate, or NaN after an early stop.

    `require_safe(proven=True)` uses the same bound.
    """
    assert result.safe is not None
    if result.stopped:
        return math.nan
    return 1 - rate_lower_bound(result.sample([bool(row.safe) for row in result.rows]))


def bin_range(value_bin: Bin) -> str:
    """Return the range of values in one bin of a certificate's calibration."""
    if value_bin.low == value_bin.high:
        return f"{value_bin.low:.3g}"
    return f"{value_bin.low:.3g} to {value_bin.high:.3g}"


def adversary_cell(evaluation: EvaluationSummary, role: str) -> str:
    """Return how one role did against the evaluation's adversary, for a table's cell."""
    result = evaluation.results.get(role)
    if result is None:
        return "-"
    if result.success is None:
        return f"reward {metric_range(result, 'total_reward')}"
    if result.safe:
        return f"{result.success}, safe in {result.safe.count:,}"
    return str(result.success)


def adversary_of(evaluation: EvaluationSummary) -> str:
    """Return the name of the evaluation's adversary, or an empty string if it has none."""
    if evaluation.plan.adversary is None:
        return ""
    return evaluation.plan.adversary.label


def strongest_phrase(adversaries: AdversarySet) -> str:
    """Return the sentence that names the adversary against which the policy did worst."""
    strongest = adversaries.strongest
    text = f"The strongest opponent of {strongest.label(POLICY)} was {adversary_of(strongest)}"
    if any(member.stopped_early for member in adversaries.members):
        text += ", by rates that are only rough after an early stop"
    return f"{text}."


def level_phrase(evaluation: Gated) -> str:
    """Return the significance level at which the verdict "worse" is tested."""
    text = f"worse is tested at {one_sided(evaluation.level)}, one-sided"
    if evaluation.level != LEVEL:
        text += f", its share of the run's {one_sided(LEVEL)}"
    return text


def tested_facts(evaluation: EvaluationSummary) -> dict[str, str]:
    """Return the lines of the section on what was tested, by their titles."""
    plan = evaluation.plan
    task = evaluation.setup.task
    facts = {role: _checkpoint_phrase(evaluation, role) for role in plan.players}

    facts["task"] = f"{task.source} on {task.engine}"
    if task.warp_deterministic is not None:
        facts["task"] += f", deterministic mode {_on_or_off(task.warp_deterministic)}"
    if task.max_steps:
        facts["task"] += f", up to {counted(task.max_steps, 'step')}"
        if task.dt:
            facts["task"] += f" of {task.dt:.4g} s"

    first_seed = episode_seed(plan.seed, 0, plan.seed_offset)
    last_seed = episode_seed(plan.seed, evaluation.episodes - 1, plan.seed_offset)
    seeds = f"seeds {first_seed} to {last_seed}"
    facts["episodes"] = f"{evaluation.episodes:,}, {seeds}, in batches of {plan.batch:,}"

    facts["actions"] = plan.actions
    if plan.clip is False:
        facts["actions"] += ", not clipped"

    if plan.rules:
        facts["rules"] = ", ".join(plan.rules)
    elif task.has_margins:
        facts["rules"] = "the task's margins"
    else:
        facts["rules"] = "none"

    optional = {
        "level": evaluation.comparison and level_phrase(evaluation),
        "conditions": _ranges_phrase(plan),
        "split": plan.split,
        "starts": task.bank and f"{task.bank.size:,} stored, sha256 {task.bank.sha256[:12]}",
        "labels": ", ".join(f"{name}: {text}" for name, text in task.labels.items()),
        "spot check": spot_check_phrase(evaluation),
        "cost": "; baseline ".join(map(cost_phrase, evaluation.costs.values())),
    }
    return facts | {name: fact for name, fact in optional.items() if fact}


def _on_or_off(setting: bool) -> str:
    return "on" if setting else "off"


def _checkpoint_phrase(evaluation: EvaluationSummary, role: str) -> str:
    checkpoint = evaluation.plan.players[role]
    loaded = evaluation.setup.policies[role]
    if loaded.stored is not None:
        return f"{checkpoint.label} (a stored run of {loaded.stored['reference']}, which was not simulated again)"
    details = [loaded.format]
    details += [f"with {name}" for name in loaded.files]
    details.append(f"on {loaded.device}")
    if loaded.gpu is not None:
        details += [f"TF32 {_on_or_off(loaded.gpu.tf32)}", f"kernel search {_on_or_off(loaded.gpu.kernel_search)}"]
    if checkpoint.sha256:
        details.append(f"sha256 {checkpoint.sha256[:12]}")
    if checkpoint.transforms_sha256:
        details.append(f"functions {checkpoint.transforms_sha256[:12]}")
    phrase = f"{checkpoint.label} ({', '.join(details)})"
    if loaded.server:
        phrase += f" {served_phrase(loaded.server)}"
    return phrase


def spot_check_phrase(evaluation: EvaluationSummary) -> str:
    """Return what the spot checks found, and why any of them was not made."""
    if not evaluation.plan.spot_check:
        return "off"
    checks = [check for of_role in evaluation.spot_checks.values() for check in of_role]
    skipped_by_reason: dict[str, list[str]] = {}
    for check in checks:
        if check.why_not is not None:
            skipped_by_reason.setdefault(check.why_not, []).append(check.name)
    parts = []
    if any(check.why_not is None for check in checks):
        parts.append("no leak found")
    for reason, names in skipped_by_reason.items():
        parts.append(f"not checked: {' and '.join(dict.fromkeys(names))}, as {reason}")
    return "; ".join(parts)


def missed_phrase(group: FailureGroup) -> str:
    """Return how the episodes of a group failed."""
    if group.rows[0].problem:
        return "had a simulation problem"
    return "missed " + " and ".join(f'"{name}"' for name in group.missed)


def other_failures_phrase(groups: Sequence[FailureGroup]) -> str:
    """Return one line for the groups of failures that a report has no room for."""
    episodes = sum(len(group.rows) for group in groups)
    return f"{episodes:,} failed in {counted(len(groups), 'other way')}"


def how_it_ended(row: EpisodeResult) -> str:
    """Return an episode's ending, length and reward."""
    text = row.ending
    if row.problem:
        text += f" ({row.problem})"
    text += f" after {counted(row.steps, 'step')}"
    if row.duration is not None:
        text += f" ({row.duration:.4g} s)"
    return f"{text}, reward {number(row.total_reward)}"


def conditions_phrase(plan: EvaluationPlan, row: EpisodeResult) -> str:
    """Return an episode's conditions, as in "push 35 N, friction 0.6"."""
    return ", ".join(f"{name} {plan.conditions[name].text(value)}" for name, value in row.conditions.items())


def _ranges_phrase(plan: EvaluationPlan) -> str:
    phrases = []
    for name, condition in plan.conditions.items():
        if name in plan.fixed:
            phrases.append(f"{name} fixed at {condition.text(plan.fixed[name])}")
        else:
            phrases.append(f"{name} {condition.range_text()}")
    return ", ".join(phrases)


def shown_metrics(evaluation: EvaluationSummary) -> list[str]:
    """Return the names of the metrics that do not repeat another line of the report."""
    # Safety has its own lines.
    hidden = ["safe", "reach_avoid"]
    if not evaluation.setup.task.has_stages:
        # Progress then only repeats the success rate, and the speed only repeats the time.
        hidden += ["progress", "execution_speed"]
    return [name for name in evaluation.metric_names if name not in hidden]


def metric_range(result: Result, name: str) -> str:
    """Return a metric's mean and confidence interval, and its count if some episodes lack it."""
    mean = result.metrics.get(name)
    if mean is None:
        return "-"
    text = number(mean.mean)
    if mean.low < mean.high:
        text += f" [{number(mean.low)}, {number(mean.high)}]"
    if mean.n < len(result.rows):
        text += f" n={mean.n:,}"
    return text


def cost_phrase(cost: Cost) -> str:
    """Return the time, latency, tokens and price of one role's episodes, where each is known."""
    parts = [f"{cost.wall_s:,.2f} s"]
    if cost.cached_episodes:
        parts.append(f"{counted(cost.cached_episodes, 'episode')} from the cache")
    if cost.latency_median_s is not None and cost.latency_p99_s is not None:
        median_ms = cost.latency_median_s * 1000
        p99_ms = cost.latency_p99_s * 1000
        parts.append(f"{median_ms:.3g} ms a call (99%: {p99_ms:.3g} ms)")
    tokens = {
        "prompt": cost.prompt_tokens,
        "completion": cost.completion_tokens,
        "cached": cost.cached_tokens,
    }
    parts += [f"{count:,} {kind} tokens" for kind, count in tokens.items() if count is not None]
    if cost.dollars is not None:
        parts.append(f"${number(cost.dollars)}")
    return ", ".join(parts)

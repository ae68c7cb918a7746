"""Sentences that several reports share."""

import math

from pytest_policyeval.base.formatting import bound, counted, number, one_sided, possible_drop
from pytest_policyeval.results.certificate import Bin
from pytest_policyeval.results.comparison import Comparison
from pytest_policyeval.results.cost import Cost
from pytest_policyeval.results.result import FailureGroup, Result
from pytest_policyeval.results.summary import AdversarySet, EvaluationSummary, Gated, SuiteSummary
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import POLICY, episode_seed
from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats.intervals import rate_lower_bound
from pytest_policyeval.stats.paired.mcnemar import NO_CLEAR_DIFFERENCE

NOT_RECORDED = "not recorded"


def comparison_headline(comparison: Comparison) -> str:
    joint = "from" if comparison.verdict == NO_CLEAR_DIFFERENCE else "than"
    return f"{comparison.verdict} {joint} the baseline: {comparison}"


def comparison_caveat(comparison: Comparison) -> str | None:
    if comparison.verdict != NO_CLEAR_DIFFERENCE:
        return None
    if math.isnan(comparison.low):
        return "That is not the same as equal: the run stopped once its gates were decided."
    return f"That is not the same as equal. {possible_drop(comparison.low)}"


def early_stop_phrase(evaluation: Gated) -> str | None:
    if not evaluation.stopped_early:
        return None
    if isinstance(evaluation, SuiteSummary):
        what = (
            f"These are the first {counted(len(evaluation.policy.rows) // len(evaluation.members), 'episode')} of each"
        )
    else:
        what = f"Stopped early, after {evaluation.episodes:,} of {counted(evaluation.plan.episodes, 'episode')}"
    return f"{what}. The outcomes chose that moment, so there are no likely ranges, and the rates are only rough."


def safety_phrases(evaluation: Gated, role: str) -> list[str]:
    """Each follows the checkpoint's name."""
    result, certificate = evaluation.results[role], evaluation.certificates.get(role)
    if (safe := result.safe) is None:
        return []
    phrases = [f"stayed safe in {safe}"]
    if safe.count == safe.n and not result.stopped:
        highest = bound(violation_bound(result), up=True)
        phrases = [f"stayed safe in all {safe.n:,}: its violation rate is likely at most {highest}"]
    phrases += [f"reached the target and stayed safe in {result.reach_avoid}"] if result.reach_avoid else []
    if certificate is not None:
        precision, false_safe = certificate.precision, certificate.false_safe
        phrases += [f"certificate precision: {precision} succeeded" if precision.n else "certified no episode"]
        phrases += [f"false-safe rate: {false_safe} failures were certified"] if false_safe.n else []
        phrases += [f"had no finite value in {counted(len(certificate.ungraded), 'episode')}"] * bool(
            certificate.ungraded
        )
    return phrases


def violation_bound(result: Result) -> float:
    """The exact upper bound, which `require_safe(proven=True)` uses too."""
    assert result.safe is not None
    if result.stopped:
        return math.nan
    return 1 - rate_lower_bound(result.sample([bool(row.safe) for row in result.rows]))


def bin_range(each: Bin) -> str:
    return f"{each.low:.3g}" if each.low == each.high else f"{each.low:.3g} to {each.high:.3g}"


def contest_cell(evaluation: EvaluationSummary, role: str) -> str:
    if (result := evaluation.results.get(role)) is None:
        return "-"
    if result.success is None:
        return f"reward {metric_range(result, 'total_reward')}"
    return str(result.success) + (f", safe in {result.safe.count:,}" if result.safe else "")


def adversary_of(evaluation: EvaluationSummary) -> str:
    return "" if evaluation.plan.adversary is None else evaluation.plan.adversary.label


def strongest_phrase(contest: AdversarySet) -> str:
    text = f"The strongest opponent of {contest.strongest.label(POLICY)} was {adversary_of(contest.strongest)}"
    stopped = any(each.stopped_early for each in contest.members)
    return text + (", by rates that are only rough after an early stop." if stopped else ".")


def level_phrase(evaluation: Gated) -> str:
    shared = "" if evaluation.level == LEVEL else f", its share of the run's {one_sided(LEVEL)}"
    return f"worse is tested at {one_sided(evaluation.level)}, one-sided{shared}"


def tested_facts(evaluation: EvaluationSummary) -> dict[str, str]:
    plan, task = evaluation.plan, evaluation.setup.task
    facts = {}
    for role, checkpoint in plan.players.items():
        loaded = evaluation.setup.policies[role]
        details = [loaded.format, *(f"with {name}" for name in loaded.files), f"on {loaded.device}"]
        details += [f"sha256 {checkpoint.sha256[:12]}"] if checkpoint.sha256 else []
        facts[role] = f"{checkpoint.label} ({', '.join(details)})"
    limit = f", up to {counted(task.max_steps, 'step')}" if task.max_steps else ""
    period = f" of {task.dt:.4g} s" if task.dt and limit else ""
    facts["task"] = f"{task.source} on {task.engine}{limit}{period}"
    first, last = (episode_seed(plan.seed, number, plan.seed_offset) for number in (0, evaluation.episodes - 1))
    facts["episodes"] = f"{evaluation.episodes:,}, seeds {first} to {last}, in batches of {plan.batch:,}"
    facts["actions"] = plan.actions + (", not clipped" if plan.clip is False else "")
    facts["rules"] = ", ".join(plan.rules) or ("the task's margins" if task.has_margins else "none")
    optional = {
        "level": evaluation.comparison and level_phrase(evaluation),
        "split": plan.split,
        "labels": ", ".join(f"{name}: {text}" for name, text in task.labels.items()),
        "spot check": spot_check_phrase(evaluation),
        "cost": "; baseline ".join(map(cost_phrase, evaluation.costs.values())),
    }
    return facts | {name: fact for name, fact in optional.items() if fact}


def spot_check_phrase(evaluation: EvaluationSummary) -> str:
    if not evaluation.plan.spot_check:
        return "off"
    checks = [check for side in evaluation.spot_checks.values() for check in side]
    not_made: dict[str, dict[str, None]] = {}
    for check in checks:
        if check.why_not is not None:
            not_made.setdefault(check.why_not, {})[check.name] = None
    parts = ["no leak found"] if any(check.why_not is None for check in checks) else []
    parts += [f"not checked: {' and '.join(names)}, as {why}" for why, names in not_made.items()]
    return "; ".join(parts)


def missed_phrase(group: FailureGroup) -> str:
    return (
        "had a simulation problem"
        if group.rows[0].problem
        else "missed " + " and ".join(f'"{name}"' for name in group.missed)
    )


def how_it_ended(row: EpisodeResult) -> str:
    problem = f" ({row.problem})" if row.problem else ""
    duration = "" if row.duration is None else f" ({row.duration:.4g} s)"
    return f"{row.ending}{problem} after {counted(row.steps, 'step')}{duration}, reward {number(row.total_reward)}"


def shown_metrics(evaluation: EvaluationSummary) -> list[str]:
    """Safety has its own lines. Without stages, progress only repeats the success rate, and the speed the time."""
    repeats = ["safe", "reach_avoid", *(() if evaluation.setup.task.has_stages else ("progress", "execution_speed"))]
    return [name for name in evaluation.metric_names if name not in repeats]


def metric_range(result: Result, name: str) -> str:
    """The mean with its interval, and how many episodes have it where some do not."""
    if (mean := result.metrics.get(name)) is None:
        return "-"
    span = "" if not mean.low < mean.high else f" [{number(mean.low)}, {number(mean.high)}]"
    return f"{number(mean.mean)}{span}" + (f" n={mean.n:,}" if mean.n < len(result.rows) else "")


def cost_phrase(cost: Cost) -> str:
    parts = [f"{cost.wall_s:,.2f} s"]
    parts += [f"{counted(cost.cached_episodes, 'episode')} from the cache"] if cost.cached_episodes else []
    if cost.latency_median_s is not None and cost.latency_p99_s is not None:
        parts.append(f"{cost.latency_median_s * 1000:.3g} ms a call (99%: {cost.latency_p99_s * 1000:.3g} ms)")
    tokens = {"prompt": cost.prompt_tokens, "completion": cost.completion_tokens, "cached": cost.cached_tokens}
    parts += [f"{count:,} {kind} tokens" for kind, count in tokens.items() if count is not None]
    return ", ".join([*parts, *([] if cost.dollars is None else [f"${number(cost.dollars)}"])])

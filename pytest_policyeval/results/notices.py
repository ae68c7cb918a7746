"""Notices: what a reader must know before believing a report's numbers.

Each function covers one topic. A summary's `notices` lists the topics in order. `results` and
`batches` are keyed by role.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from pytest_policyeval.base.errors import choices
from pytest_policyeval.base.formatting import counted, episode_list, one_sided
from pytest_policyeval.schema.diagnostics import NOT_CACHED, BatchDiagnostics
from pytest_policyeval.schema.episode_result import BROKEN_OBSERVATION
from pytest_policyeval.schema.plan import BASELINE, POLICY, EvaluationPlan
from pytest_policyeval.schema.prices import Prices
from pytest_policyeval.schema.recordings import NotRecorded
from pytest_policyeval.schema.setup import Bank, Notice, Setup
from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats.paired.mcnemar import NO_CLEAR_DIFFERENCE

from .comparison import Comparison, why_approximate
from .cost import dollars_for, usage_by_model
from .result import Result

_Batches = Mapping[str, Sequence[BatchDiagnostics]]


def from_loading(setup: Setup) -> Iterator[Notice]:
    """Pass on what was noticed as the policies were loaded."""
    for policy in setup.policies.values():
        yield from policy.notices
        if policy.device_notice is not None:
            yield policy.device_notice


def from_batches(batches: _Batches) -> Iterator[Notice]:
    """Pass on what was noticed as the batches ran."""
    for side in batches.values():
        for batch in side:
            yield from batch.notices


def about_settings(plan: EvaluationPlan) -> Iterator[Notice]:
    """Warn of ini settings that had no effect, and may be misspelled."""
    # A part of the project that has no conditions is not what such a setting was meant for.
    if not plan.conditions:
        return
    for setting, name in plan.unused_settings:
        yield Notice(
            "unused setting",
            f"{setting} names {name!r}, which is no condition in this run, so it had no effect. "
            f"{plan.name} has: {choices(plan.conditions)}.",
        )


def about_device(setup: Setup) -> Iterator[Notice]:
    """Warn that episodes on a GPU may not repeat."""
    if not setup.task.on_gpu:
        return
    text = (
        "The task was simulated on a GPU, where rounding can differ between runs, workers and cards. "
        "The confidence intervals hold, but another run or a replay may give other episodes."
    )
    if setup.task.warp_deterministic is False:
        text += " A replay that differs is not recorded. For recordings, give --policy-warp-deterministic=on."
    yield Notice("not repeatable", text)


def about_episodes(plan: EvaluationPlan, results: Mapping[str, Result], bank: Bank | None) -> Iterator[Notice]:
    """Warn of simulation problems, and of episodes that are copies of each other."""
    episodes = len(results[POLICY].rows)
    for role, result in results.items():
        label = plan.checkpoints[role].label
        if result.problems:
            yield _simulation_problems(label, result, episodes, plan.allow_infinite)
        if result.distinct_episodes < episodes:
            cause = (
                "If the task ignores its seed, the confidence intervals below are too narrow: draw each start from "
                "sim.rng, or give GymTask a reset function."
            )
            if bank:
                cause = "The confidence intervals below are too narrow: run each stored start once, and only once."
            distinct = counted(result.distinct_episodes, "distinct episode")
            yield Notice("repeated episodes", f"The {episodes:,} episodes of {label} were {distinct}. {cause}")


def about_bank(bank: Bank | None, episodes: int) -> Iterator[Notice]:
    """Warn unless each stored start ran once."""
    if bank is None or episodes == bank.size:
        return
    if episodes < bank.size:
        text = f"Only the first {episodes:,} of the {bank.size:,} stored starts ran, and they are no random sample."
    else:
        text = (
            f"The {episodes:,} episodes went through {counted(bank.size, 'stored start')} more than once, so the "
            "confidence intervals hold for these starts alone, and not for new ones."
        )
        if uneven := episodes % bank.size:
            text += f" The first {uneven:,} ran once more than the others, and weigh more."
    yield Notice("stored starts", f"{text} To run each once, set episodes={bank.size}.")


def _simulation_problems(label: str, result: Result, episodes: int, allow_infinite: bool) -> Notice:
    causes = Counter(row.problem for row in result.problems)
    main_cause, _ = causes.most_common(1)[0]
    numbers = [row.number for row in result.problems]
    text = (
        f"{label} had a simulation problem in {len(numbers):,} of {counted(episodes, 'episode')}, "
        f"counted as failures. In most, {main_cause}. See {episode_list(numbers)}."
    )
    if main_cause == BROKEN_OBSERVATION and not allow_infinite:
        text += " If infinity is a valid reading, as from a range sensor that sees nothing, set allow_infinite=True."
    return Notice("simulation problems", text)


def about_starts(results: Mapping[str, Result]) -> Iterator[Notice]:
    """Warn if the policy and the baseline started an episode from different states."""
    if BASELINE not in results:
        return
    pairs = list(zip(results[POLICY].rows, results[BASELINE].rows, strict=True))
    different = [new.number for new, old in pairs if (new.start, new.model) != (old.start, old.model)]
    if not different:
        return
    what = "from different states"
    if all(new.start == old.start for new, old in pairs):
        what = "in different models, such as other sizes or masses"
    yield Notice(
        "different starts",
        f"The two checkpoints started {len(different):,} of {counted(len(pairs), 'episode')} {what}, so the "
        "comparison is not paired. The task draws from an unseeded generator, or keeps state between episodes. "
        f"If an environment draws as it is built, give GymTask a seed_argument. See {episode_list(different)}.",
    )


def about_same_checkpoint(plan: EvaluationPlan, setup: Setup, results: Mapping[str, Result]) -> Iterator[Notice]:
    """Warn if the policy is compared with itself."""
    if BASELINE not in results:
        return
    if _have_same_files(plan, setup):
        how = "are the same checkpoint"
    elif _have_same_episodes(results[POLICY], results[BASELINE]):
        how = "acted alike in every episode, like the same checkpoint"
    else:
        return
    labels = f"{plan.checkpoints[POLICY].label} and {plan.checkpoints[BASELINE].label}"
    yield Notice("same checkpoint", f"{labels} {how}, so comparing them shows nothing.")


def _have_same_files(plan: EvaluationPlan, setup: Setup) -> bool:
    """Return whether the two checkpoints differ in nothing but the names of their files and functions."""
    policy = plan.checkpoints[POLICY]
    baseline = plan.checkpoints[BASELINE]
    renamed = replace(policy, reference=baseline.reference, observe=baseline.observe, act=baseline.act)
    if not policy.sha256 or renamed != baseline or policy.transforms_sha256 != baseline.transforms_sha256:
        return False
    policy_files = list(setup.policies[POLICY].files.values())
    baseline_files = list(setup.policies[BASELINE].files.values())
    return policy_files == baseline_files


def _have_same_episodes(policy: Result, baseline: Result) -> bool:
    pairs = zip(policy.rows, baseline.rows, strict=True)
    return all(new.digest == old.digest and new.checks == old.checks for new, old in pairs)


def about_level(comparison: Comparison | None) -> Iterator[Notice]:
    """Warn of a loss that would be significant but for the correction for multiple comparisons."""
    if comparison is None or comparison.verdict != NO_CLEAR_DIFFERENCE:
        return
    if comparison.difference < 0 and comparison.p_value <= 2 * LEVEL:
        yield Notice(
            "worse alone",
            f"Tested alone, this would be worse than the baseline (p = {comparison.p_value:.2g}). "
            "After correcting for the run's multiple comparisons, at its level of "
            f"{one_sided(comparison.level)} it is not. To find out, run it alone with another --policy-seed.",
        )


def about_cache(batches: _Batches) -> Iterator[Notice]:
    """Say why batches could not be cached."""
    for side in batches.values():
        for batch in side:
            if batch.not_cached:
                yield Notice(NOT_CACHED, batch.not_cached)


def about_prices(plan: EvaluationPlan, batches: _Batches, prices: Prices) -> Iterator[Notice]:
    """Name the language models that the price table lacks, if there is a table."""
    if not prices:
        return
    for role, side in batches.items():
        for model, used in usage_by_model(side).items():
            if dollars_for(used, prices.get(model)) is None:
                label = plan.checkpoints[role].label
                yield Notice(
                    "no price",
                    f"The price table has no model {model!r}, so the cost of {label} is not known.",
                )


def about_recordings(plan: EvaluationPlan, unrecorded: Sequence[NotRecorded]) -> Iterator[Notice]:
    """Say why episodes were not recorded, once for each side and reason."""
    missing: dict[tuple[str, str], list[int]] = {}
    for each in unrecorded:
        missing.setdefault((each.role, each.why), []).append(each.episode)
    for (role, why), numbers in missing.items():
        label = plan.checkpoints[role].label
        episodes = episode_list(sorted(numbers))
        yield Notice("not recorded", f"{label} was not recorded in {episodes}: {why}")


def about_repeated_evaluations(name: str, suite: Result, members: Sequence[Result]) -> Iterator[Notice]:
    """Warn if a suite's evaluations repeat each other. Copies within one have their own notice."""
    episodes_each = len(suite.rows) // len(members)
    distinct_within_members = 0
    for member in members:
        distinct_within_members += len({row.digest for row in member.rows[:episodes_each]})
    if suite.distinct_episodes < distinct_within_members:
        yield Notice(
            "repeated episodes",
            f"The {len(suite.rows):,} episodes of {name} were "
            f"{counted(suite.distinct_episodes, 'distinct episode')}. "
            "Its tasks or splits repeat each other: check that reset reads sim.split.",
        )


def about_approximation(policy: Result, comparison: Comparison | None) -> Iterator[Notice]:
    """Say why a suite's verdict has no guarantee."""
    if comparison and comparison.approximate:
        yield Notice("approximate", why_approximate(policy, comparison))

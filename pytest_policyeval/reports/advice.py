"""This module works out what to do about a result, for the NEXT section of the reports.

Each piece of advice is given only where the data supports it.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from pytest_policyeval.arrays.trees import Mask
from pytest_policyeval.base.formatting import command_line, counted, likely, number, percent
from pytest_policyeval.base.validation import MAX_EPISODES
from pytest_policyeval.gates.pool import FAILED
from pytest_policyeval.results.failure_conditions import condition_region
from pytest_policyeval.results.result import Rate
from pytest_policyeval.results.summary import EvaluationSummary
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import POLICY
from pytest_policyeval.stats.failure_regions import BELOW, BEYOND, failure_region

_MAX_NEXT_STEPS = 3
_MAX_COLUMNS_NAMED = 3
# The causes of failure are looked for from this failure rate up, or when a gate failed.
_DIAGNOSED_FAILURE_RATE = 0.2
_MIN_EPISODES_TO_COMPARE = 3
_NEVER_LEARNED_RATE = 0.05
# Below this `ActionEffect.effect`, the actions barely move the robot.
_WEAK_EFFECT = 0.05
_TINY_ACTION = 0.1
# This is a share of steps.
_MOSTLY_CLIPPED = 0.5
# This is a share of failures.
_EXPLAINS_MOST = 0.8


@dataclass(frozen=True)
class NextStep:
    """A next step is one piece of advice.

    Attributes:
        kind: A short, stable name for programs.
        text: The advice, in sentences.
        command: A shell command that acts on it, if there is one.
    """

    kind: str
    text: str
    command: str | None


_Finder = Callable[[EvaluationSummary], NextStep | None]


def next_steps(evaluation: EvaluationSummary) -> list[NextStep]:
    """Return up to three pieces of advice, causes before symptoms.

    The order matters because a policy that cannot see or act also looks as if it never learned.
    """
    success = evaluation.policy.success
    if success is None:
        return _find(evaluation, _simulation_problems)
    gate_failed = any(gate.status == FAILED and gate.is_on_the_policy for gate in evaluation.gates)
    needs_diagnosis = success.rate <= 1 - _DIAGNOSED_FAILURE_RATE or gate_failed

    causes = _find(evaluation, _simulation_problems)
    if needs_diagnosis:
        causes += _find(evaluation, _weak_actions, _clipped_actions, _one_check)
    causes += _find(evaluation, _reward_pays_for_failure)
    # A start may only follow from a condition, as a mass does from a payload.
    starts = _find(evaluation, _failing_condition) or _find(evaluation, _starting_conditions)

    # An observation can be 0 by design, as a command to stand still is. So it is suspected only if
    # nothing else explains the failures, and it comes first only after an edit to the task.
    # Clipping does not count as another explanation there: a blind policy often saturates too.
    hints: list[NextStep] = []
    if needs_diagnosis:
        only_clipping = all(step.kind == "clipped actions" for step in causes)
        if only_clipping and _code_was_edited(evaluation):
            causes = _find(evaluation, _constant_observation) + causes
        elif not causes and not starts:
            hints = _find(evaluation, _constant_observation)

    steps = causes or _find(evaluation, _never_learned)
    steps += _find(evaluation, _straddled_gate)
    if any(step.kind == "condition" for step in starts):
        # Conditions are drawn at random, so one that goes with the failures is a cause of them.
        steps = starts + steps
    else:
        steps += starts
    if not steps:
        steps = _find(evaluation, _example_failure)
    steps += hints
    steps += _find(evaluation, _no_gate)
    return steps[:_MAX_NEXT_STEPS]


def _find(evaluation: EvaluationSummary, *finders: _Finder) -> list[NextStep]:
    steps = [finder(evaluation) for finder in finders]
    return [step for step in steps if step is not None]


def _code_was_edited(evaluation: EvaluationSummary) -> bool:
    """Return whether the checkpoint's stamp shows that the task's code has changed since training."""
    notices = evaluation.setup.policies[POLICY].notices
    return any(notice.kind == "task changed" and "its code (" in notice.text for notice in notices)


def replay_command(evaluation: EvaluationSummary, row: EpisodeResult, *flags: str) -> str | None:
    """Return the shell command that replays one episode, or None if no test can replay it.

    Args:
        evaluation: The evaluation that ran the episode.
        row: The episode.
        *flags: Further flags for pytest.
    """
    replay = evaluation.plan.replay
    if replay is None or not replay.node_ids:
        return None
    first_missed_rule = next(iter(row.missed_rules), None)
    return command_line([*replay.command(row.number, first_missed_rule), *flags])


def _run_command(evaluation: EvaluationSummary, *flags: str) -> str | None:
    """Return the shell command that runs the whole evaluation again with further flags."""
    replay = evaluation.plan.replay
    if replay is None:
        return None
    return command_line(replay.whole(*flags))


def _failures(evaluation: EvaluationSummary) -> list[EpisodeResult]:
    """Return the failures other than simulation problems, the worst of the commonest kind first."""
    groups = evaluation.policy.failure_groups
    return [row for group in groups for row in group.rows if not row.problem]


def _inspect(evaluation: EvaluationSummary, kind: str, text: str, row: EpisodeResult | None = None) -> NextStep:
    """Return a step that opens an episode in the debugger, by default the first failure."""
    if row is None:
        candidates = _failures(evaluation) or evaluation.policy.rows
        row = candidates[0]
    command = replay_command(evaluation, row, "--pdb")
    if command is None and evaluation.plan.replay is not None:
        if (POLICY, row.number) in evaluation.clips:
            text += f" Watch episode {row.number} in report.html."
        else:
            text += f" To replay episode {row.number}, add a success_rule."
    return NextStep(kind, text, command)


def _simulation_problems(evaluation: EvaluationSummary) -> NextStep | None:
    if not evaluation.policy.problems:
        return None
    row = evaluation.policy.problems[0]
    steps = counted(row.steps, "step")
    text = f"Fix the simulation first: in episode {row.number}, {row.problem} after {steps}. "
    if "not finite" in str(row.problem):
        text += "Look for a division by zero, or NaN weights."
    else:
        text += "Try a smaller timestep."
    return NextStep("simulation problems", text, replay_command(evaluation, row))


def _constant_observation(evaluation: EvaluationSummary) -> NextStep | None:
    if not evaluation.diagnostics or len(evaluation.policy.problems) == evaluation.episodes:
        return None
    first, *others = (batch.constants for batch in evaluation.diagnostics[POLICY])
    constants = {}
    for name, value in first.items():
        if all(other.get(name) == value for other in others):
            constants[name] = value
    # Any value but 0 was put there on purpose, and so were the zeros beside it, as in the
    # command (1, 0, 0).
    if not constants or any(constants.values()):
        return None
    found = ", ".join(f"{name} is always 0" for name in list(constants)[:_MAX_COLUMNS_NAMED])
    unnamed = len(constants) - _MAX_COLUMNS_NAMED
    if unnamed > 0:
        found += f", and {counted(unnamed, 'more column')} never change either"
    text = f"The policy may be blind to something: {found}. "
    text += "Unless that is by design, check what the task observes there."
    return _inspect(evaluation, "constant observation", text)


def _weak_actions(evaluation: EvaluationSummary) -> NextStep | None:
    measured = evaluation.action_effect
    if measured is None or measured.effect >= _WEAK_EFFECT:
        return None
    text = (
        f"The actions barely move the robot: episodes go within {percent(round(measured.effect, 3))} of how they go "
        "with no action at all. "
    )
    if measured.largest_action < _TINY_ACTION:
        text += f"The largest was {measured.largest_action:.2g}: the policy never learned, or its output lacks a scale."
    else:
        text += "Check the action scale and the actuators' gear against training."
    return NextStep("weak actions", text, _run_command(evaluation, "--compare=noop"))


def _clipped_actions(evaluation: EvaluationSummary) -> NextStep | None:
    if evaluation.policy.clipped <= _MOSTLY_CLIPPED:
        return None
    text = (
        f"The actions were clipped on {percent(evaluation.policy.clipped)} of steps. Unless the policy is meant to "
        "saturate, check the action scale, and that observations are normalised as in training."
    )
    return _inspect(evaluation, "clipped actions", text)


def _one_check(evaluation: EvaluationSummary) -> NextStep | None:
    failures = _failures(evaluation)
    near_misses = [row for row in failures if len(row.missed) == 1 and any(row.checks.values())]
    if len(near_misses) < _MIN_EPISODES_TO_COMPARE:
        return None
    name, count = Counter(row.missed[0] for row in near_misses).most_common(1)[0]
    if count < _EXPLAINS_MOST * len(failures):
        return None
    rows = [row for row in near_misses if row.missed[0] == name]
    recorded = [row for row in rows if evaluation.recording(POLICY, row.number)]
    row = (recorded or rows)[0]
    text = (
        f'One check explains most failures: {count:,} of {len(failures):,} missed only "{name}". '
        f"Watch episode {row.number}. If it looks like a success, the rule is wrong: check its units and threshold."
    )
    return _inspect(evaluation, "one check", text, row)


def _reward_pays_for_failure(evaluation: EvaluationSummary) -> NextStep | None:
    failures = _failures(evaluation)
    successes = [row for row in evaluation.policy.rows if row.success]
    if min(len(failures), len(successes)) < _MIN_EPISODES_TO_COMPARE:
        return None
    if not any(row.total_reward for row in failures + successes):
        # The task has no reward.
        return None
    failure_mean = fmean(row.total_reward for row in failures)
    success_mean = fmean(row.total_reward for row in successes)
    if failure_mean < success_mean - 0.01 * abs(success_mean):
        return None
    text = (
        "Failures earn as much reward as successes "
        f"({number(failure_mean)} against {number(success_mean)} on average), so the reward pays "
        "for something other than what the rules ask. Look at the best-paid failure."
    )
    return _inspect(evaluation, "reward", text, max(failures, key=lambda row: row.total_reward))


def _never_learned(evaluation: EvaluationSummary) -> NextStep | None:
    success = evaluation.policy.success
    if success is None or success.rate > _NEVER_LEARNED_RATE:
        return None
    if evaluation.label(POLICY) in ("noop", "random"):
        return None
    text = (
        f"The policy succeeded in {success.count:,} of {success.n:,}: it may never have learned this task. See whether "
        "it earns more than random actions. If it did well in training, check its weights and normalisation."
    )
    return NextStep("never learned", text, _run_command(evaluation, "--compare=random"))


def _straddled_gate(evaluation: EvaluationSummary) -> NextStep | None:
    success = evaluation.policy.success
    assert success is not None
    straddled = _straddled_rates(evaluation, success)
    # More episodes of stored starts would be the same starts again.
    bank = evaluation.setup.task.bank
    if not straddled or (bank and evaluation.episodes >= bank.size):
        return None
    required = straddled[0]
    text = (
        f"The confidence interval, {likely(success.low, success.high)}, straddles the gate of "
        f"{percent(required)}: other seeds could give the other verdict. More episodes would narrow it."
    )
    command = _run_command(evaluation, f"--episodes={_episodes_to_decide(success, required)}")
    return NextStep("straddled gate", text, command)


def _straddled_rates(evaluation: EvaluationSummary, success: Rate) -> list[float]:
    """Return the required rates inside the confidence interval that more episodes could decide."""
    rates = []
    for gate in evaluation.gates:
        for rate in gate.rates:
            # A gate that failed although its rate was met needs a proof, and its own message asks
            # for a fresh run. Adding episodes to this run would be a second look at the same data.
            needs_proof = gate.status == FAILED and success.rate >= rate
            # No number of episodes would decide a gate of 0 or 100%.
            decidable = 0 < rate < 1
            if success.low < rate < success.high and decidable and not needs_proof:
                rates.append(rate)
    return rates


def _episodes_to_decide(success: Rate, required: float) -> int:
    """Estimate how many episodes put the required rate outside the 95% confidence interval.

    The estimate is kept between 2 and 25 times this run's episodes, and rounded up to one
    significant digit.
    """
    needed = 4 * required * (1 - required) / max((success.rate - required) ** 2, 1e-12)
    wanted = min(max(needed, 2 * success.n), 25 * success.n)
    unit: int = 10 ** int(math.log10(wanted))
    return min(math.ceil(wanted / unit) * unit, MAX_EPISODES)


def _failing_condition(evaluation: EvaluationSummary) -> NextStep | None:
    region = condition_region(evaluation.plan, evaluation.policy)
    if region is None:
        return None
    name, choice = region.quantity
    condition = evaluation.plan.conditions[name]
    if choice is None:
        threshold = condition.text(region.threshold)
        if region.side == BEYOND:
            threshold = f"+/-{threshold}"
        where = f"{region.side} {threshold}"
    elif region.side == BELOW:
        where = f"other than {condition.text(choice)}"
    else:
        where = f"= {condition.text(choice)}"
    failed = np.array([not row.success for row in evaluation.policy.rows])
    text = f"Failures go with {name} {where}: {_failures_in(region.inside, failed)}. Sweep it to find the edge."
    return NextStep("condition", text, _run_command(evaluation, f"--policy-sweep={name}"))


def _failures_in(inside: Mask, failed: Mask) -> str:
    return (
        f"{(failed & inside).sum():,} of {inside.sum():,}, "
        f"against {(failed & ~inside).sum():,} of {(~inside).sum():,} otherwise"
    )


def _starting_conditions(evaluation: EvaluationSummary) -> NextStep | None:
    rows = evaluation.policy.rows
    batches = evaluation.diagnostics.get(POLICY, ())
    failed = np.array([not row.success for row in rows])
    if not batches or failed.all() or not failed.any():
        return None
    starts = {}
    for quantity in batches[0].starts:
        if all(quantity in batch.starts for batch in batches):
            values = np.concatenate([batch.starts[quantity] for batch in batches], dtype=float)
            values = values[: len(rows)]
            if np.isfinite(values).all():
                starts[quantity] = values
    region = failure_region(starts, failed)
    if region is None:
        return None

    name, unit = region.quantity
    threshold = f"{region.threshold:g} {unit}".strip()
    if region.side == BEYOND:
        threshold = f"+/-{threshold}"
    inside = region.inside
    text = f"It fails when {name} starts {region.side} {threshold}: {_failures_in(inside, failed)}. "
    text += "Train on more such starts."
    failures_inside = [row for row in rows if inside[row.number] and not row.success]
    example = min(failures_inside, key=lambda row: row.total_reward)
    return NextStep("starting conditions", text, replay_command(evaluation, example))


def _example_failure(evaluation: EvaluationSummary) -> NextStep | None:
    failures = _failures(evaluation)
    if not failures:
        return None
    if evaluation.comparison:
        regressed = set(evaluation.comparison._regressions)
        for row in failures:
            if row.number in regressed:
                text = f"Inspect episode {row.number}, which the baseline solved and the policy did not."
                return _inspect(evaluation, "regression", text, row)
    text = f"Inspect episode {failures[0].number}, the worst of the commonest kind of failure."
    return _inspect(evaluation, "failure", text)


def _no_gate(evaluation: EvaluationSummary) -> NextStep | None:
    gated = evaluation.in_gated_suite or any(gate.is_on_the_policy for gate in evaluation.gates)
    if gated or evaluation.plan.replay is None:
        return None
    flag = "--fail-if-worse" if evaluation.baseline else "--require-success=0.9"
    text = "Nothing gates this evaluation, so it cannot fail. Add a gate."
    return NextStep("no gate", text, _run_command(evaluation, flag))

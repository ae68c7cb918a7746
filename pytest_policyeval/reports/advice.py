"""NEXT: what the evidence says to do about a result. Each finding is given only where the data supports it."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from pytest_policyeval.base.formatting import command_line, counted, likely, number, percent
from pytest_policyeval.base.validation import MAX_EPISODES
from pytest_policyeval.gates.pool import FAILED
from pytest_policyeval.results.summary import EvaluationSummary
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import POLICY
from pytest_policyeval.stats.failure_regions import BEYOND, failure_region

_MOST_STEPS = 3
# A policy that fails this share of episodes, or a gate, is in enough trouble for a diagnosis to be wanted.
_TROUBLE = 0.2
_FEWEST_TO_COMPARE = 3
_NEVER_LEARNED = 0.05
_BARELY_MOVES = 0.05
_TINY_ACTION = 0.1
_MOSTLY = 0.5
_EXPLAINS_MOST = 0.8


@dataclass(frozen=True)
class NextStep:
    kind: str
    text: str
    command: str | None


def next_steps(evaluation: EvaluationSummary) -> list[NextStep]:
    """Causes come before symptoms: a policy that cannot see or act also looks as if it never learned."""
    success = evaluation.policy.success
    if success is None:
        return _found(evaluation, _simulation_problems)
    gate_failed = any(gate.status == FAILED and gate.is_on_the_policy for gate in evaluation.gates)
    in_trouble = success.rate <= 1 - _TROUBLE or gate_failed
    causes = _found(evaluation, _simulation_problems)
    if in_trouble:
        causes += _found(evaluation, _weak_actions, _clipped_actions, _one_check)
    causes += _found(evaluation, _reward_pays_for_failure)
    starts = _found(evaluation, _starting_conditions)
    # A column can be 0 by design, as a command to stand still is. So it is suspected only if nothing else explains the
    # failures, and comes first only after an edit to the task. A blinded policy often saturates its actions too.
    hints: list[NextStep] = []
    if in_trouble and _code_was_edited(evaluation) and all(step.kind == "clipped actions" for step in causes):
        causes = _found(evaluation, _constant_observation) + causes
    elif in_trouble and not (causes or starts):
        hints = _found(evaluation, _constant_observation)
    steps = causes or _found(evaluation, _never_learned)
    steps += _found(evaluation, _straddled_gate) + starts
    steps = steps or _found(evaluation, _look_at_one)
    return [*steps, *hints, *_found(evaluation, _no_gate)][:_MOST_STEPS]


def _found(evaluation: EvaluationSummary, *finders: Callable[[EvaluationSummary], NextStep | None]) -> list[NextStep]:
    return [step for find in finders if (step := find(evaluation))]


def _code_was_edited(evaluation: EvaluationSummary) -> bool:
    """Return whether the checkpoint's stamp shows that the task's code has changed since training."""
    notices = evaluation.setup.policies[POLICY].notices
    return any(notice.kind == "task changed" and "its code (" in notice.text for notice in notices)


def replay_command(evaluation: EvaluationSummary, row: EpisodeResult, *flags: str) -> str | None:
    replay = evaluation.plan.replay
    if replay is None or not replay.node_ids:
        return None
    return command_line([*replay.command(row.number, next(iter(row.missed_rules), None)), *flags])


def _run_command(evaluation: EvaluationSummary, *flags: str) -> str | None:
    replay = evaluation.plan.replay
    return None if replay is None else command_line(replay.whole(*flags))


def _failures(evaluation: EvaluationSummary) -> list[EpisodeResult]:
    """The worst of the commonest kind first, and no simulation problems."""
    return [row for group in evaluation.policy.failure_groups for row in group.rows if not row.problem]


def _inspect(evaluation: EvaluationSummary, kind: str, text: str, row: EpisodeResult | None = None) -> NextStep:
    row = row or next(iter(_failures(evaluation)), evaluation.policy.rows[0])
    command = replay_command(evaluation, row, "--pdb")
    if command is None and evaluation.plan.replay is not None:
        text += (
            f" Watch episode {row.number} in report.html."
            if (POLICY, row.number) in evaluation.clips
            else f" To replay episode {row.number}, add a success_rule."
        )
    return NextStep(kind, text, command)


def _simulation_problems(evaluation: EvaluationSummary) -> NextStep | None:
    if not (problems := evaluation.policy.problems):
        return None
    row = problems[0]
    cure = (
        "Look for a division by zero, or NaN weights."
        if "not finite" in str(row.problem)
        else "Try a smaller timestep."
    )
    text = (
        f"Fix the simulation first: in episode {row.number}, {row.problem} after {counted(row.steps, 'step')}. {cure}"
    )
    return NextStep("simulation problems", text, replay_command(evaluation, row))


def _constant_observation(evaluation: EvaluationSummary) -> NextStep | None:
    if not evaluation.surveys or len(evaluation.policy.problems) == evaluation.episodes:
        return None
    first, *others = (survey.constants for survey in evaluation.surveys[POLICY])
    constants = {name: value for name, value in first.items() if all(each.get(name) == value for each in others)}
    # Any value but 0 was put there on purpose, and so were the zeros beside it, as in the command (1, 0, 0).
    if not constants or any(constants.values()):
        return None
    stuck = [f"{name} is always 0" for name in constants]
    more = f", and {counted(len(stuck) - 3, 'more column')} never change either" if len(stuck) > 3 else ""
    text = (
        f"The policy may be blind to something: {', '.join(stuck[:3])}{more}. "
        "Unless that is by design, check what the task observes there."
    )
    return _inspect(evaluation, "constant observation", text)


def _weak_actions(evaluation: EvaluationSummary) -> NextStep | None:
    control = evaluation.control
    if control is None or control.effect >= _BARELY_MOVES:
        return None
    text = (
        f"The actions barely move the robot: episodes go within {percent(round(control.effect, 3))} of how they go "
        "with no action at all. "
    )
    if control.largest_action < _TINY_ACTION:
        text += f"The largest was {control.largest_action:.2g}: the policy never learned, or its output lacks a scale."
    else:
        text += "Check the action scale and the actuators' gear against training."
    return NextStep("weak actions", text, _run_command(evaluation, "--compare=noop"))


def _clipped_actions(evaluation: EvaluationSummary) -> NextStep | None:
    if evaluation.policy.clipped <= _MOSTLY:
        return None
    text = (
        f"The actions were clipped on {percent(evaluation.policy.clipped)} of steps. Unless the policy is meant to "
        "saturate, check the action scale, and that observations are normalised as in training."
    )
    return _inspect(evaluation, "clipped actions", text)


def _one_check(evaluation: EvaluationSummary) -> NextStep | None:
    failures = _failures(evaluation)
    alone = [row for row in failures if len(row.missed) == 1 and any(row.checks.values())]
    if len(alone) < _FEWEST_TO_COMPARE:
        return None
    name, count = Counter(row.missed[0] for row in alone).most_common(1)[0]
    if count < _EXPLAINS_MOST * len(failures):
        return None
    rows = [row for row in alone if row.missed[0] == name]
    row = next((row for row in rows if evaluation.recording(POLICY, row.number)), rows[0])
    text = (
        f'One check explains most failures: {count:,} of {len(failures):,} missed only "{name}". '
        f"Watch episode {row.number}. If it looks like a success, the rule is wrong: check its units and threshold."
    )
    return _inspect(evaluation, "one check", text, row)


def _reward_pays_for_failure(evaluation: EvaluationSummary) -> NextStep | None:
    failures, successes = _failures(evaluation), [row for row in evaluation.policy.rows if row.success]
    # A task with no reward is not paying for anything.
    if min(len(failures), len(successes)) < _FEWEST_TO_COMPARE or not any(
        row.total_reward for row in failures + successes
    ):
        return None
    failed, solved = (fmean(row.total_reward for row in rows) for rows in (failures, successes))
    if failed < solved - 0.01 * abs(solved):
        return None
    text = (
        f"Failures earn as much reward as successes ({number(failed)} against {number(solved)} on average), "
        "so the reward pays for something other than what the rules ask. Look at the best-paid failure."
    )
    return _inspect(evaluation, "reward", text, max(failures, key=lambda row: row.total_reward))


def _never_learned(evaluation: EvaluationSummary) -> NextStep | None:
    success = evaluation.policy.success
    if success is None or success.rate > _NEVER_LEARNED or evaluation.label(POLICY) in ("noop", "random"):
        return None
    text = (
        f"The policy succeeded in {success.count:,} of {success.n:,}: it may never have learned this task. See whether "
        "it earns more than random actions. If it did well in training, check its weights and normalisation."
    )
    return NextStep("never learned", text, _run_command(evaluation, "--compare=random"))


def _straddled_gate(evaluation: EvaluationSummary) -> NextStep | None:
    success = evaluation.policy.success
    assert success is not None
    # No number of episodes would settle a gate of 0 or 100%. A gate that failed although its rate was met wants a
    # proof, and its own message names a fresh run: adding episodes to this one would be a second look.
    rates = [
        rate
        for gate in evaluation.gates
        for rate in gate.rates
        if success.low < rate < success.high and 0 < rate < 1 and not (gate.status == FAILED and success.rate >= rate)
    ]
    if not rates:
        return None
    # About where a 95% interval around the observed rate stops reaching the gate, and at most 25 times as many.
    needed = 4 * rates[0] * (1 - rates[0]) / max((success.rate - rates[0]) ** 2, 1e-12)
    wanted = min(max(needed, 2 * success.n), 25 * success.n)
    unit = 10 ** int(math.log10(wanted))
    text = (
        f"The likely range, {likely(success.low, success.high)}, straddles the gate of {percent(rates[0])}: "
        "other seeds could give the other verdict. More episodes would narrow it."
    )
    episodes = min(math.ceil(wanted / unit) * unit, MAX_EPISODES)
    return NextStep("straddled gate", text, _run_command(evaluation, f"--episodes={episodes}"))


def _starting_conditions(evaluation: EvaluationSummary) -> NextStep | None:
    rows, surveys = evaluation.policy.rows, evaluation.surveys.get(POLICY, ())
    failed = np.array([not row.success for row in rows])
    if not surveys or failed.all() or not failed.any():
        return None
    shared = [name for name in surveys[0].starts if all(name in survey.starts for survey in surveys)]
    starts = {
        name: np.concatenate([survey.starts[name] for survey in surveys], dtype=float)[: len(rows)] for name in shared
    }
    region = failure_region({name: values for name, values in starts.items() if np.isfinite(values).all()}, failed)
    if region is None:
        return None
    inside, name, unit = region.inside, *region.quantity
    threshold = f"{'+/-' if region.side == BEYOND else ''}{region.threshold:g} {unit}".strip()
    text = (
        f"It fails when {name} starts {region.side} {threshold}: {(failed & inside).sum():,} of {inside.sum():,}, "
        f"against {(failed & ~inside).sum():,} of {(~inside).sum():,} otherwise. Train on more such starts."
    )
    example = min((row for row in rows if inside[row.number] and not row.success), key=lambda row: row.total_reward)
    return NextStep("starting conditions", text, replay_command(evaluation, example))


def _look_at_one(evaluation: EvaluationSummary) -> NextStep | None:
    regressed = set(evaluation.comparison.regressed if evaluation.comparison else ())
    failures = _failures(evaluation)
    if row := next((row for row in failures if row.number in regressed), None):
        text = f"Inspect episode {row.number}, which the baseline solved and the policy did not."
        return _inspect(evaluation, "regression", text, row)
    if not failures:
        return None
    return _inspect(
        evaluation, "failure", f"Inspect episode {failures[0].number}, the worst of the commonest kind of failure."
    )


def _no_gate(evaluation: EvaluationSummary) -> NextStep | None:
    gated = evaluation.in_gated_suite or any(gate.is_on_the_policy for gate in evaluation.gates)
    if gated or evaluation.plan.replay is None:
        return None
    flag = "--fail-if-worse" if evaluation.baseline else "--require-success=0.9"
    return NextStep(
        "no gate", "Nothing gates this evaluation, so it cannot fail. Add a gate.", _run_command(evaluation, flag)
    )

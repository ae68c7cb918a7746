"""Success rules, and the row that they make of an episode."""

import inspect
import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError, explain
from pytest_policyeval.metrics.builtin import after_problem, after_verdict
from pytest_policyeval.schema.episode_result import EpisodeResult

from .episode import Check, Episode


class Rule(NamedTuple):
    name: str
    function: Callable[[Episode], object]


def _stays_safe_and_reaches(episode: Episode) -> None:
    episode.always("safe", episode._outcome.evidence.trajectory.safety_margins >= 0)  # type: ignore[operator]
    if episode._outcome.evidence.trajectory.target_margins is not None:
        episode.check("reached", episode.reached)


# For a task that has margins and no rule.
_BY_MARGINS = Rule("margins", _stays_safe_and_reaches)


def refuse_optimized_python() -> None:
    if sys.flags.optimize:
        raise PolicyEvalError(
            "Python is running with -O or PYTHONOPTIMIZE, which removes the asserts that rules rely on. Unset it."
        )


def refuse_returned(value: object) -> None:
    if value is None:
        return
    if inspect.iscoroutine(value) or inspect.isgenerator(value):
        value.close()
        raise PolicyEvalError("it is async or a generator, so its body never ran. Write a plain function.")
    raise PolicyEvalError(
        f"it returned {value!r}, and a returned value is not a verdict. "
        'Write episode.check("name", condition) or assert condition, and return nothing.'
    )


def judge(episode: Episode, rules: Sequence[Rule]) -> EpisodeResult:
    """Run every rule. An episode with a simulation problem has failed already, and its state means nothing."""
    outcome = episode._outcome
    rules = rules or ([_BY_MARGINS] if outcome.has_margins else [])
    checks: dict[str, bool] = {}
    missed: dict[str, None] = {}
    missed_rules: dict[str, None] = {}
    notes: dict[str, str] = {}
    # Measured first, so that the rules' copies of the episode need not each measure it again.
    measured = {} if outcome.problem else episode._measured
    for rule in () if outcome.problem else rules:
        for check in _apply(rule, episode._for_one_rule()):
            checks[check.name] = check.held and checks.get(check.name, True)
            if check.required and not check.held:
                missed[check.name] = missed_rules[rule.name] = None
            if check.note:
                notes.setdefault(check.name, check.note)
    success, trajectory = not (missed or outcome.problem) if rules else None, outcome.evidence.trajectory
    if outcome.problem:
        metrics = after_problem(trajectory, bool(rules)) | ({"safe": 0.0} if outcome.has_margins else {})
    else:
        metrics = measured | after_verdict(trajectory, measured, success, outcome.duration)
    if outcome.has_margins and outcome.value is not None and math.isfinite(outcome.value):
        metrics["start_value"] = outcome.value
    return EpisodeResult(
        number=outcome.number,
        seed=outcome.seed,
        success=success,
        ending=episode.ending,
        steps=outcome.steps,
        duration=outcome.duration,
        total_reward=outcome.total_reward,
        problem=outcome.problem,
        start=outcome.start,
        digest=outcome.digest,
        checks=checks,
        missed=tuple(missed),
        missed_rules=tuple(missed_rules),
        notes=tuple(notes.items()),
        clipped_steps=outcome.clipped_steps,
        metrics=metrics | episode._own_metrics,
        directions=tuple(episode._directions.items()),
        value=outcome.value,
        bounds=tuple((name, bounds.low, bounds.high) for name, bounds in episode._bounds.items()),
    )


def _apply(rule: Rule, episode: Episode) -> list[Check]:
    checks = episode._checks
    try:
        with episode._outcome.evidence.running():
            refuse_returned(rule.function(episode))
    except AssertionError as error:
        checks.append(Check(rule.name, False, True, str(error).partition("\n")[0][:200] or None, None))
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise explain(error, f"the rule {rule.name} broke on episode {episode.number}") from error
    return checks or [Check(rule.name, True, True, None, None)]

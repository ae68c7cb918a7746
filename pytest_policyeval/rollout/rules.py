"""Running success rules on an episode, which turns it into an `EpisodeResult`."""

import inspect
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError, explain
from pytest_policyeval.metrics.builtin import after_problem, after_verdict
from pytest_policyeval.schema.episode_result import EpisodeResult

from .episode import Check, Episode

_MAX_NOTE_LENGTH = 200


class Rule(NamedTuple):
    """A success rule: a function that makes checks or asserts on an episode."""

    name: str
    function: Callable[[Episode], object]


@dataclass
class _RuleResults:
    """What all the rules found in one episode."""

    checks: dict[str, bool] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    # These two dicts serve as ordered sets.
    missed_checks: dict[str, None] = field(default_factory=dict)
    missed_rules: dict[str, None] = field(default_factory=dict)

    def add(self, rule: Rule, check: Check) -> None:
        # A check that is made several times must hold every time.
        self.checks[check.name] = check.held and self.checks.get(check.name, True)
        if check.required and not check.held:
            self.missed_checks[check.name] = None
            self.missed_rules[rule.name] = None
        if check.note:
            self.notes.setdefault(check.name, check.note)


def _stays_safe_and_reaches(episode: Episode) -> None:
    trajectory = episode._outcome.evidence.trajectory
    episode.always("safe", trajectory.safety_margins >= 0)  # type: ignore[operator]
    if trajectory.target_margins is not None:
        episode.check("reached", episode.reached)


# This is the rule of a task that has margins and no rule of its own.
_BY_MARGINS = Rule("margins", _stays_safe_and_reaches)


def refuse_optimized_python() -> None:
    """Raise an error if Python is skipping asserts."""
    if sys.flags.optimize:
        raise PolicyEvalError(
            "Python is running with -O or PYTHONOPTIMIZE, which removes the asserts that rules rely on. Unset it."
        )


def refuse_returned(
    value: object, subject: str = "it", cure: str = 'Write episode.check("name", condition) or assert condition'
) -> None:
    """Raise an error if a rule or a gate returned anything, since that would be silently ignored."""
    if value is None:
        return
    if inspect.iscoroutine(value) or inspect.isgenerator(value):
        value.close()
        raise PolicyEvalError(f"{subject} is async or a generator, so its body never ran. Write a plain function.")
    raise PolicyEvalError(
        f"{subject} returned {value!r}, and a returned value is not a verdict. {cure}, and return nothing."
    )


def judge(episode: Episode, rules: Sequence[Rule]) -> EpisodeResult:
    """Run every rule on an episode, and return its result."""
    outcome = episode._outcome
    trajectory = outcome.evidence.trajectory
    if not rules and outcome.has_margins:
        rules = [_BY_MARGINS]
    findings = _RuleResults()
    success = None
    if outcome.problem:
        # The episode has failed already, and its state means nothing, so no rule runs.
        if rules:
            success = False
        metrics = dict(after_problem(trajectory, bool(rules)))
        if outcome.has_margins:
            metrics["safe"] = 0.0
    else:
        # This is measured first, so that the rules' copies of the episode share the result.
        measured = episode._measured
        for rule in rules:
            for check in _apply(rule, episode._for_one_rule()):
                findings.add(rule, check)
        if rules:
            success = not findings.missed_checks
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
        end=outcome.end,
        last_seen=outcome.last_seen,
        least_margin=_least_margin(episode),
        checks=findings.checks,
        missed=tuple(findings.missed_checks),
        missed_rules=tuple(findings.missed_rules),
        notes=tuple(findings.notes.items()),
        clipped_steps=outcome.clipped_steps,
        metrics=metrics | episode._own_metrics,
        directions=tuple(episode._directions.items()),
        value=outcome.value,
        model=outcome.model,
        conditions=outcome.conditions,
        bounds=tuple((name, bounds.low, bounds.high) for name, bounds in episode._bounds.items()),
    )


def _least_margin(episode: Episode) -> float | None:
    margins = episode._outcome.evidence.trajectory.safety_margins
    if episode._outcome.problem or margins is None or not len(margins):
        return None
    return float(margins.min())


def _apply(rule: Rule, episode: Episode) -> list[Check]:
    """Run one rule, and return its checks.

    A failed assert is a check with the rule's name. So is a rule that passes without any check.
    """
    checks = episode._checks
    try:
        with episode._outcome.evidence.running():
            refuse_returned(rule.function(episode))
    except AssertionError as error:
        note = str(error).partition("\n")[0][:_MAX_NOTE_LENGTH]
        checks.append(Check(rule.name, held=False, required=True, note=note or None, where=None))
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise explain(error, f"the rule {rule.name} broke on episode {episode.number}") from error
    return checks or [Check(rule.name, held=True, required=True, note=None, where=None)]

"""How to run one swept episode again."""

import re

from pytest_policyeval.base.formatting import command_line
from pytest_policyeval.schema.conditions.base import Value
from pytest_policyeval.schema.episode_result import EpisodeResult

from .result import SweepResult

_ENDS_IN_COMMAND = re.compile(r"(.* To replay episode \d+:) (pytest .*)")


def how_to_replay(sweep: SweepResult, value: Value, row: EpisodeResult) -> str:
    """Return the end of a gate's message, which says how to see one of the policy's failures again."""
    command = _command(sweep, value, row)
    if command is not None:
        return f"To replay episode {row.number}: {command_line(command)}"
    if sweep.evaluation.replay is None:
        return f"To record episode {row.number}, give evaluate() out= and {_keywords(sweep, value, row)}."
    return f"Episode {row.number} is one that failed."


def split_off_command(message: str) -> tuple[str, str | None]:
    """Return a gate's message without the replay command at its end, and that command if it has one."""
    if match := _ENDS_IN_COMMAND.fullmatch(message):
        return match[1], match[2]
    return message, None


def _command(sweep: SweepResult, value: Value, row: EpisodeResult) -> tuple[str, ...] | None:
    """Return the command that replays one of the policy's episodes. There is none without pytest or a rule."""
    evaluation = sweep.evaluation
    if evaluation.replay is None or not evaluation.replay.node_ids:
        return None
    changed = [f"--policy-set={name}={each}" for name, each in evaluation.fixed_at(sweep.plan, value).items()]
    if sweep.plan.episodes != evaluation.episodes:
        changed.append(f"--episodes={sweep.plan.episodes}")
    rule = next((rule for rule in row.missed_rules if rule in evaluation.replay.node_ids), None)
    return evaluation.replay.changed(row.number, rule, changed)


def _keywords(sweep: SweepResult, value: Value, row: EpisodeResult) -> str:
    """Return the keywords with which `evaluate()` runs one value's episodes, and records this one."""
    keywords = [f"set={sweep.evaluation.fixed_at(sweep.plan, value)!r}"]
    if sweep.plan.episodes != sweep.evaluation.episodes:
        keywords.append(f"episodes={sweep.plan.episodes}")
    return ", ".join([*keywords, f"record=[{row.number}]"])

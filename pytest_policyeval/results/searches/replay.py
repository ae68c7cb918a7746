"""How to run one searched episode again, and how to pin a case."""

from pytest_policyeval.base.formatting import command_line
from pytest_policyeval.base.validation import MAX_EPISODES
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.conditions.base import exact_text
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.schema.searches import FoundCase


def replay_command(plan: EvaluationPlan, batch: BatchSpec, row: EpisodeResult) -> str | None:
    """Return the command that replays one of the policy's episodes. There is none without pytest or a rule."""
    if plan.replay is None or not plan.replay.node_ids or batch.numbers.stop > MAX_EPISODES:
        return None
    flags = [f"--episodes={batch.numbers.stop}"]
    flags += [f"--policy-set={name}={exact_text(value)}" for name, value in row.conditions.items()]
    rule = next((rule for rule in row.missed_rules if rule in plan.replay.node_ids), None)
    return command_line(plan.replay.changed(row.number, rule, flags))


def how_to_replay(plan: EvaluationPlan, batch: BatchSpec, row: EpisodeResult) -> str:
    """Return the end of a message, which says how to see one of the policy's episodes again."""
    command = replay_command(plan, batch, row)
    if command is None:
        return f"Its seed was {row.seed}."
    return f"To replay it: {command}"


def pin_command(plan: EvaluationPlan, case: FoundCase) -> str | None:
    """Return the command that pins a case. There is none without pytest, or if the case cannot be pinned."""
    if plan.replay is None or not case.seeds:
        return None
    flags = [f"--evaluation={plan.name}", f"--case={case.name}", f"--to={plan.replay.cases_file}"]
    return command_line(["policyeval", "pin", plan.replay.results, *flags])

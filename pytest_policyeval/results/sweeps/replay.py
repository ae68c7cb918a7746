"""How to run one swept episode again."""

from pytest_policyeval.schema.conditions.base import Value
from pytest_policyeval.schema.episode_result import EpisodeResult

from .result import SweepResult


def replay_command(sweep: SweepResult, value: Value, row: EpisodeResult) -> tuple[str, ...] | None:
    """Return the command that replays one of the policy's episodes. There is none without pytest or a rule."""
    evaluation = sweep.evaluation
    if evaluation.replay is None or not evaluation.replay.node_ids:
        return None
    changed = [f"--policy-set={name}={each}" for name, each in evaluation.fixed_at(sweep.plan, value).items()]
    if sweep.plan.episodes != evaluation.episodes:
        changed.append(f"--episodes={sweep.plan.episodes}")
    replaced = {flag.partition("=")[0] for flag in changed}
    rule = next((rule for rule in row.missed_rules if rule in evaluation.replay.node_ids), None)
    program, node_id, *flags = evaluation.replay.command(row.number, rule)
    return (program, node_id, *(flag for flag in flags if flag.partition("=")[0] not in replaced), *changed)


def replay_keywords(sweep: SweepResult, value: Value, row: EpisodeResult) -> str:
    """Return the keywords with which `evaluate()` runs one value's episodes, and records this one."""
    keywords = [f"set={sweep.evaluation.fixed_at(sweep.plan, value)!r}"]
    if sweep.plan.episodes != sweep.evaluation.episodes:
        keywords.append(f"episodes={sweep.plan.episodes}")
    return ", ".join([*keywords, f"record=[{row.number}]"])

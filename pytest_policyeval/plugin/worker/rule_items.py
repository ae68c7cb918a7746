"""What a rule's item does: it shows its episodes' verdicts, or replays one episode."""

from collections.abc import Sequence

import pytest

from pytest_policyeval.base.formatting import episode_list
from pytest_policyeval.plugin.collection.views import RuleView
from pytest_policyeval.plugin.keys import MISSED, REPLAY
from pytest_policyeval.run.connection import RunStopped
from pytest_policyeval.run.execution.worker import Worker
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.messages import Kept
from pytest_policyeval.schema.plan import POLICY

from .context import ItemContext

# Attributes for the item's report, which carries them to the controller.
NOTES = pytest.StashKey[dict[str, str]]()


def show_verdicts(item: pytest.Item, view: RuleView, worker: Worker, context: ItemContext) -> None:
    """Note the episodes that missed the rule. Whichever worker simulated them has judged them already."""
    episodes = view.episodes
    if context.plan.early_stop:
        episodes = _needed_by_gates(episodes, worker, context)
    rows = worker.rows(context, context.plan.batches(episodes), POLICY)
    missed = [row for row in rows if row.number in episodes and (row.problem or view.rule in row.missed_rules)]
    if missed:
        item.stash[NOTES] = {MISSED: _what_missed(missed)}


def _needed_by_gates(episodes: range, worker: Worker, context: ItemContext) -> range:
    """Return those of the episodes that a gate needed. While a gate is running elsewhere, this worker helps it."""
    kept = _kept(worker, context)
    if kept < episodes.stop:
        worker.run_unclaimed(context)
        kept = _kept(worker, context)
    if kept <= episodes.start:
        pytest.skip("no gate has needed this episode")
    return range(episodes.start, min(episodes.stop, kept))


def _kept(worker: Worker, context: ItemContext) -> int:
    answer = worker.connection.call(Kept(context.plan.name))
    if not isinstance(answer, int):
        raise RunStopped(worker.connection.stopped)
    return answer


def _what_missed(rows: Sequence[EpisodeResult]) -> str:
    if len(rows) > 1:
        return f"MISSED {episode_list([row.number for row in rows])}"
    (row,) = rows
    return f"MISSED episode {row.number}: {row.problem or ', '.join(row.missed)}"


def replay(item: pytest.Function, view: RuleView, worker: Worker, context: ItemContext) -> None:
    """Run one episode again, and call the rule as an ordinary test."""
    from pytest_policyeval.rollout.rules import refuse_returned

    __tracebackhide__ = True
    episode = worker.replay(context, view.episodes[0])
    episode._keeps_frames = True
    outcome = episode._outcome
    item.stash[NOTES] = {
        REPLAY: f"{context.plan.name} episode {episode.number} (seed {episode.seed}): {episode.ending} after "
        f"{episode.steps} steps, reward {episode.total_reward!r}, digest {outcome.digest}"
    }
    if episode.conditions:
        item.stash[NOTES][REPLAY] += ", with " + ", ".join(
            f"{name} = {value}" for name, value in episode.conditions.items()
        )
    if outcome.problem:
        raise AssertionError(f"episode {episode.number} had a simulation problem: {outcome.problem}")
    rule = next(rule for rule in view.target.marked.rules if rule.name == view.rule)
    with outcome.evidence.running():
        refuse_returned(rule.call(episode, item.funcargs))
    missed = [check for check in episode._checks if check.where]
    if missed:
        names = ", ".join(_with_note(check.name, check.note) for check in missed)
        # The traceback ends in the rule, at the check, so that --pdb stops among the rule's variables.
        raise AssertionError(f"episode {episode.number} missed {names}").with_traceback(missed[0].where)


def _with_note(name: str, note: str | None) -> str:
    if note:
        return f"{name!r} ({note})"
    return repr(name)

"""This module turns episodes into columns of data for the page's scripts.

Every number is formatted here, so the scripts only arrange them.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from pytest_policyeval.base.formatting import number, printable
from pytest_policyeval.reports.advice import replay_command
from pytest_policyeval.reports.wording import conditions_phrase
from pytest_policyeval.results.certificate import certified_failures, certified_unsafe
from pytest_policyeval.results.result import Result
from pytest_policyeval.results.summary import EvaluationSummary
from pytest_policyeval.schema.episode_result import EpisodeResult

from .links import anchor

# An assert's message can differ in every episode, and would then make up most of a large page.
_EPISODES_WITH_NOTES = 2000
_LONGEST_NOTE = 300

_Value = TypeVar("_Value", bound=Hashable)


def episode_data(evaluation: EvaluationSummary) -> dict[str, Any]:
    """Return what static/episodes.js reads about one evaluation."""
    rows = evaluation.policy.rows
    marks = _marks(evaluation)
    results = evaluation.results.values()
    problems = sorted({row.number for result in results for row in result.problems})
    commands = [_command_pieces(evaluation, row) for row in rows]
    recorded = {recording.episode for recording in evaluation.recordings}
    counts = {**Counter(marks), "problem": len(problems), "recorded": len(recorded)}
    return {
        "anchor": anchor(evaluation),
        "seeds": [row.seed for row in rows],
        "marks": _dictionary_encode(marks, str),
        "paired": evaluation.comparison is not None and evaluation.comparison.paired,
        "problems": problems,
        "counts": {name: f"{count:,}" for name, count in counts.items() if count},
        "checkNames": [printable(name) for name in evaluation.check_names],
        "sides": [_side(evaluation, role) for role in evaluation.results],
        "commands": _dictionary_encode(commands, lambda pieces: pieces),
        "conditions": _dictionary_encode((conditions_phrase(evaluation.plan, row) for row in rows), printable),
        "first": _first_shown(evaluation),
        "timed": evaluation.setup.task.dt is not None,
    }


def _dictionary_encode(values: Iterable[_Value], display: Callable[[_Value], object]) -> dict[str, Any]:
    """Return a column as its distinct values, and an index into them for each episode."""
    indices: dict[_Value, int] = {}
    codes = [indices.setdefault(value, len(indices)) for value in values]
    return {"values": [display(value) for value in indices], "codes": codes}


def _marks(evaluation: EvaluationSummary) -> list[str]:
    """Return how the grid marks each episode."""
    marks = [_outcome(row) for row in evaluation.policy.rows]
    comparison = evaluation.comparison
    if comparison and comparison.paired:
        for episode in comparison.improved:
            marks[episode] = "improved"
        for episode in comparison.regressed:
            marks[episode] = "regressed"
    return marks


def _outcome(row: EpisodeResult) -> str:
    if row.success is None:
        return "ran"
    if row.success:
        return "succeeded"
    return "failed"


def _side(evaluation: EvaluationSummary, role: str) -> dict[str, Any]:
    rows = evaluation.results[role].rows
    names = evaluation.check_names
    # Rewards that are displayed alike still sort by their exact values.
    _, reward_ranks = np.unique([row.total_reward for row in rows], return_inverse=True)
    check_letters = ["".join(_check_letter(row, name) for name in names) for row in rows]
    return {
        "role": role,
        "label": printable(evaluation.label(role)),
        "outcomes": _dictionary_encode(map(_outcome, rows), str),
        "endings": _dictionary_encode((row.ending for row in rows), printable),
        "causes": _dictionary_encode((row.problem or "" for row in rows), printable),
        "steps": _dictionary_encode((row.steps for row in rows), lambda steps: [steps, f"{steps:,}"]),
        "rewards": _dictionary_encode((number(row.total_reward) for row in rows), str),
        "rewardRanks": reward_ranks.tolist(),
        "checks": _dictionary_encode(check_letters, str),
        "notes": _notes(evaluation, role, names),
        **_safety(evaluation.results[role]),
    }


def _safety(result: Result) -> dict[str, Any]:
    """Return the columns that only a task with safety margins has."""
    if result.safe is None:
        return {}
    return {
        "safety": _dictionary_encode(("safe" if row.safe else "unsafe" for row in result.rows), str),
        "certifiedFailures": [row.number for row in certified_failures(result)],
        "certifiedUnsafe": [row.number for row in certified_unsafe(result)],
    }


def _check_letter(row: EpisodeResult, name: str) -> str:
    """Return y if the check held, N if it was missed, n if it was optional, or - if not made."""
    held = row.checks.get(name)
    if held is None:
        return "-"
    if held:
        return "y"
    if name in row.missed:
        return "N"
    return "n"


def _notes(evaluation: EvaluationSummary, role: str, names: Sequence[str]) -> dict[int, dict[int, str]]:
    """Return the checks' notes, by episode and then by the check's index in `names`."""
    rows = [row for row in evaluation.results[role].rows if row.notes]
    # Recorded episodes come first, so that their notes are always kept.
    rows.sort(key=lambda row: evaluation.recording(role, row.number) is None)
    notes = {}
    for row in rows[:_EPISODES_WITH_NOTES]:
        notes[row.number] = {names.index(name): _shorten(note) for name, note in row.notes if name in names}
    return notes


def _shorten(note: str) -> str:
    if len(note) > _LONGEST_NOTE:
        note = f"{note[:_LONGEST_NOTE]}…"
    return printable(note)


def _command_pieces(evaluation: EvaluationSummary, row: EpisodeResult) -> tuple[str, ...] | None:
    """Return the replay command, split at the episode's number.

    Episodes can then share the pieces, and a script joins them without quoting for a shell.
    """
    command = replay_command(evaluation, row)
    if not command:
        return None
    return tuple(command.split(str(row.number)))


def _first_shown(evaluation: EvaluationSummary) -> int:
    """Return the episode that the page opens on."""
    if evaluation.recordings:
        # An episode with clips of both the policy and the baseline shows the most.
        clips = Counter(episode for _, episode in evaluation.clips)
        return max(evaluation.recordings, key=lambda recording: clips[recording.episode]).episode
    if evaluation.comparison and evaluation.comparison._regressions:
        return evaluation.comparison._regressions[0]
    if evaluation.policy.failure_groups:
        return evaluation.policy.failure_groups[0].rows[0].number
    return 0

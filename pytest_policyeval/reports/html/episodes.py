"""The episodes as columns for the page's scripts. Every number is worded here, so the scripts only arrange them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from pytest_policyeval.base.formatting import number, printable
from pytest_policyeval.reports.advice import replay_command
from pytest_policyeval.results.summary import EvaluationSummary
from pytest_policyeval.schema.episode_result import EpisodeResult

# An assert's message can differ in every episode, and would then outweigh the rest of a large page.
_EPISODES_WITH_NOTES = 2000
_LONGEST_NOTE = 300

_Value = TypeVar("_Value", bound=Hashable)


def episode_data(evaluation: EvaluationSummary) -> dict[str, Any]:
    rows = evaluation.policy.rows
    marks = _marks(evaluation)
    sides = evaluation.results.values()
    problems = sorted({row.number for side in sides for row in side.problems})
    recorded = {recording.episode for recording in evaluation.recordings}
    counts = {**Counter(marks), "problem": len(problems), "recorded": len(recorded)}
    return {
        "seeds": [row.seed for row in rows],
        "marks": _coded(marks, str),
        "problems": problems,
        "counts": {name: f"{count:,}" for name, count in counts.items() if count},
        "checkNames": [printable(name) for name in evaluation.check_names],
        "sides": [_side(evaluation, role) for role in evaluation.results],
        "commands": _coded((_command_pieces(evaluation, row) for row in rows), lambda pieces: pieces),
        "first": _first_shown(evaluation),
        "timed": evaluation.setup.task.dt is not None,
    }


def _coded(values: Iterable[_Value], word: Callable[[_Value], object]) -> dict[str, Any]:
    """A column that holds each distinct value once."""
    known: dict[_Value, int] = {}
    codes = [known.setdefault(value, len(known)) for value in values]
    return {"values": [word(value) for value in known], "codes": codes}


def _marks(evaluation: EvaluationSummary) -> list[str]:
    marks = [_outcome(row) for row in evaluation.policy.rows]
    if comparison := evaluation.comparison:
        for mark, numbers in (("improved", comparison.improved), ("regressed", comparison.regressed)):
            for episode in numbers:
                marks[episode] = mark
    return marks


def _outcome(row: EpisodeResult) -> str:
    return "ran" if row.success is None else "succeeded" if row.success else "failed"


def _side(evaluation: EvaluationSummary, role: str) -> dict[str, Any]:
    rows, names = evaluation.results[role].rows, evaluation.check_names
    return {
        "role": role,
        "label": printable(evaluation.label(role)),
        "outcomes": _coded(map(_outcome, rows), str),
        "endings": _coded((row.ending for row in rows), printable),
        "causes": _coded((row.problem or "" for row in rows), printable),
        "steps": _coded((row.steps for row in rows), lambda steps: [steps, f"{steps:,}"]),
        "rewards": _coded((number(row.total_reward) for row in rows), str),
        # Rewards that are worded alike still sort by their exact values.
        "rewardRanks": np.unique([row.total_reward for row in rows], return_inverse=True)[1].tolist(),
        "checks": _coded(("".join(_check_letter(row, name) for name in names) for row in rows), str),
        "notes": _notes(evaluation, role, names),
    }


def _check_letter(row: EpisodeResult, name: str) -> str:
    """Held (y), missed (N), did not hold but was not required (n), or was not made (-)."""
    held = row.checks.get(name)
    return "-" if held is None else "y" if held else "N" if name in row.missed else "n"


def _notes(evaluation: EvaluationSummary, role: str, names: Sequence[str]) -> dict[int, dict[int, str]]:
    """Episode -> the check's position -> its note."""
    noted = [row for row in evaluation.results[role].rows if row.notes]
    noted.sort(key=lambda row: evaluation.recording(role, row.number) is None)
    return {
        row.number: {names.index(name): _shortened(note) for name, note in row.notes if name in names}
        for row in noted[:_EPISODES_WITH_NOTES]
    }


def _shortened(note: str) -> str:
    return printable(note if len(note) <= _LONGEST_NOTE else f"{note[:_LONGEST_NOTE]}…")


def _command_pieces(evaluation: EvaluationSummary, row: EpisodeResult) -> tuple[str, ...] | None:
    """Joining the pieces with the episode's number gives the command back, so no script quotes for a shell."""
    command = replay_command(evaluation, row)
    return tuple(command.split(str(row.number))) if command else None


def _first_shown(evaluation: EvaluationSummary) -> int:
    if recordings := evaluation.recordings:
        # Two sides playing together show more than one.
        clips = Counter(episode for _, episode in evaluation.clips)
        return max(recordings, key=lambda recording: clips[recording.episode]).episode
    if evaluation.comparison and evaluation.comparison.regressed:
        return evaluation.comparison.regressed[0]
    groups = evaluation.policy.failure_groups
    return groups[0].rows[0].number if groups else 0

"""This module finds the episodes that the page's safety card links to."""

from typing import NamedTuple

from pytest_policyeval.results.certificate import certified_failures, certified_unsafe
from pytest_policyeval.results.summary import EvaluationSummary


class EpisodeGroup(NamedTuple):
    """An episode group is a titled list of episode numbers."""

    title: str
    episodes: list[int]


def safety_groups(evaluation: EvaluationSummary, role: str) -> list[EpisodeGroup]:
    """Return one role's unsafe episodes and its certified failures, the gravest first. No group is empty."""
    result = evaluation.results[role]
    groups = [
        EpisodeGroup("Certified, but unsafe", [row.number for row in certified_unsafe(result)]),
        EpisodeGroup("Certified and safe, but failed", [row.number for row in certified_failures(result) if row.safe]),
        EpisodeGroup("Unsafe", [row.number for row in result.rows if row.safe is False]),
    ]
    return [group for group in groups if group.episodes]

"""This module makes the links to evaluations and episodes. static/address.js reads their addresses."""

import re
from collections.abc import Sequence
from urllib.parse import quote

from markupsafe import Markup, escape

from pytest_policyeval.base.formatting import episode_list, printable
from pytest_policyeval.results.cases.wording import about_cases
from pytest_policyeval.results.summary import EvaluationSummary, Gate, Gated
from pytest_policyeval.results.sweeps.notices import about_sweep
from pytest_policyeval.schema.setup import Notice

# This matches "episode 3" and "episodes 3, 5, 8", but not the start of a number such as 1,000 or 2.5.
_MENTION = re.compile(r"\b(?:[Ee]pisode \d{1,9}|[Ee]pisodes \d{1,9}(?:, \d{1,9})*)(?![,.]?\d)")


def anchor(evaluation: EvaluationSummary) -> str:
    """Return the evaluation's name as it is written in an address."""
    return quote(evaluation.name, safe="", errors="backslashreplace")


def episode_address(evaluation: EvaluationSummary, episode: int) -> str:
    """Return the address that opens an episode, relative to the page."""
    return f"#{anchor(evaluation)}/episode-{episode}"


def linked_text(evaluation: EvaluationSummary, text: str) -> Markup:
    """Return a sentence as HTML, with a link for each of the evaluation's episodes that it mentions."""

    def link_number(number: re.Match[str]) -> str:
        episode = int(number[0])
        if episode >= evaluation.episodes:
            return number[0]
        return f'<a class="episode" href="{episode_address(evaluation, episode)}">{number[0]}</a>'

    def link_mention(mention: re.Match[str]) -> str:
        return re.sub(r"\d+", link_number, mention[0])

    return Markup(_MENTION.sub(link_mention, str(escape(printable(text)))))


def linked_episodes(evaluation: EvaluationSummary, episodes: Sequence[int]) -> Markup:
    """Return a list of episodes as HTML, with a link for each one that is shown."""
    return linked_text(evaluation, episode_list(episodes))


def linked_notice(evaluation: EvaluationSummary, notice: Notice) -> str:
    """Return a notice with links, unless its episodes are those of a sweep, a search or a pinned case."""
    explored = list(about_cases(evaluation.plan, evaluation.cases))
    for sweep in evaluation.sweeps:
        explored += about_sweep(sweep, evaluation.setup.task.bank)
    for search in evaluation.searches:
        explored += search.notices(evaluation.policy)
    if notice in explored:
        return notice.text
    return linked_text(evaluation, notice.text)


def linked_gate_message(owner: Gated, gate: Gate) -> str:
    """Return a gate's message, with links if the episodes in it can only be the evaluation's own."""
    if not isinstance(owner, EvaluationSummary):
        return gate.message
    # A sweep, a search and a pinned case run other episodes under the same numbers.
    if owner.sweeps or owner.searches or owner.cases:
        return gate.message
    return linked_text(owner, gate.message)

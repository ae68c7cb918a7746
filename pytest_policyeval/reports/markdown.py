"""This module writes summary.md, for a pull request or a CI job's page."""

import re
from collections.abc import Sequence
from itertools import groupby

from pytest_policyeval.base.formatting import counted, episode_list, printable
from pytest_policyeval.gates.pool import CAUGHT, FAILED, PASSED
from pytest_policyeval.results.summary import AdversarySet, EvaluationSummary, Gate, Gated, RunSummary
from pytest_policyeval.results.sweeps.replay import split_off_command
from pytest_policyeval.schema.plan import BASELINE, POLICY
from pytest_policyeval.schema.significance import LEVEL

from .advice import NextStep, next_steps
from .cases import search_lines
from .choices import choice_lines
from .headline import failed_gates, gate_outcome, gate_reason, heading, verdict_reason
from .served import served_phrase
from .sweeps import sweep_lines
from .wording import (
    adversary_cell,
    adversary_of,
    comparison_caveat,
    early_stop_phrase,
    level_phrase,
    metric_range,
    missed_phrase,
    other_failures_phrase,
    safety_phrases,
    shown_metrics,
)

# Eight lists of this many bytes also fit in a GitHub comment, which holds 65,536 characters.
_LIST_BYTES = 7_500
_MAX_NAME_CHARACTERS = 120
_MAX_SENTENCE_CHARACTERS = 600
_MAX_COMMAND_CHARACTERS = 1000
_GATE_SIGNS = {PASSED: "✅", FAILED: "❌", CAUGHT: "⚠️"}
_SKIPPED_SIGN = "⏭️"
_GROUPS_SHOWN = 4
_RESULTS_HEADER = "| Evaluation | Policy | Baseline | Difference |\n|---|---|---|---|\n"
_ADVERSARIES_HEADER = "| Task | Adversary | Policy | Baseline |\n|---|---|---|---|\n"
_METRICS_HEADER = "| {} | Policy | Baseline |\n|---|---|---|\n"

# This matches a word or number that means nothing to Markdown, nor to GitHub, which links GH-1
# and commit hashes.
_PLAIN_WORD = re.compile(
    r"""(?!.*(?:gh-\d|\b(?=\d*[a-f])[\da-f]{7,40}\b))
    ["(]* (?: [^\W_]+(?:['-][^\W_]+)* | [-+]?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?%? | = ) [")]* [.,:;]?""",
    re.VERBOSE | re.IGNORECASE,
)


def summary_markdown(run: RunSummary) -> str:
    """Return the text of summary.md, short enough for a GitHub comment."""
    # Long lists are cut at the end, so what failed comes first.
    evaluations = sorted(run.evaluations, key=_has_failed_gate, reverse=True)
    gated: list[Gated] = [*run.suites, *evaluations]
    # With one evaluation, no item needs to say which it is about.
    named = len(evaluations) > 1
    blocks = [
        _title(run),
        verdict_reason(run),
        *_notices(gated, named),
        *_section("Results", [_result_row(evaluation) for evaluation in gated], _RESULTS_HEADER),
        *_choice(run),
        *_servers(evaluations),
        *_safety(gated, named),
        *_sweeps(evaluations, named),
        *_searches(evaluations, named),
        *_adversaries(run.adversary_sets),
        *_gates(run, gated, named),
        *_failures(evaluations, named),
        *_next_steps(evaluations, named),
        *_metrics(evaluations, named),
    ]
    return "<!-- policyeval -->\n" + "\n\n".join(blocks) + "\n"


def _has_failed_gate(evaluation: EvaluationSummary) -> bool:
    return any(gate.status == FAILED for gate in evaluation.gates)


def _title(run: RunSummary) -> str:
    verdict = heading(run)
    if verdict.words in (PASSED, FAILED):
        return f"## {verdict.emoji} policyeval {verdict.words}"
    return f"## {verdict.emoji} policyeval: {verdict.words}"


def _section(title: str, items: Sequence[str], header: str = "") -> list[str]:
    """Return a section's blocks, with as many of the items as fit. An empty section has none."""
    if not items:
        return []
    shown = []
    size = 0
    for item in items:
        size += len(item.encode()) + 1
        if size > _LIST_BYTES:
            break
        shown.append(item)
    blocks = [f"### {title}", header + "\n".join(shown)]
    if len(shown) < len(items):
        blocks.append(f"{len(items) - len(shown):,} more not shown here. See `report.html`.")
    return blocks


def _where(evaluation: Gated, named: bool) -> str:
    if named:
        return f"In {_name(evaluation.name)}: "
    return ""


def _notices(gated: Sequence[Gated], named: bool) -> list[str]:
    items = []
    for evaluation in gated:
        for notice in evaluation.notices:
            items.append(f"- ⚠️ {_where(evaluation, named)}{_sentence(notice.text)}")
    for evaluation in gated:
        if stopped := early_stop_phrase(evaluation):
            items.append(f"- {_where(evaluation, named)}{stopped}")
    return _section("Notices", items)


def _result_row(evaluation: Gated) -> str:
    difference = "-"
    if comparison := evaluation.comparison:
        difference = f"**{comparison.verdict}**: {comparison}"
        if caveat := comparison_caveat(comparison):
            difference += f". {caveat}"
        if evaluation.level != LEVEL:
            difference += f" ({level_phrase(evaluation)})"
    cells = [_result_cell(evaluation, role) for role in (POLICY, BASELINE)]
    return _table_row([_name(evaluation.name), *cells, difference])


def _result_cell(evaluation: Gated, role: str) -> str:
    result = evaluation.results.get(role)
    if result is None:
        return "-"
    outcome = result.success or f"{counted(len(result.rows), 'episode')}, no success rule"
    return f"{_name(evaluation.label(role))} {outcome}"


def _choice(run: RunSummary) -> list[str]:
    if run.choice is None:
        return []
    title, sentences = choice_lines(run.choice)
    return _section(title, [f"- {_sentence(sentence)}" for sentence in sentences])


def _servers(evaluations: Sequence[EvaluationSummary]) -> list[str]:
    items = []
    for evaluation in evaluations:
        for role, checkpoint in evaluation.plan.players.items():
            if server := evaluation.setup.policies[role].server:
                items.append(f"- {_name(checkpoint.reference)} {_sentence(served_phrase(server))}")
    return _section("Servers", list(dict.fromkeys(items)))


def _safety(gated: Sequence[Gated], named: bool) -> list[str]:
    items = []
    for evaluation in gated:
        for role in evaluation.results:
            if phrases := safety_phrases(evaluation, role):
                label = _name(evaluation.label(role))
                items.append(f"- {_where(evaluation, named)}{label} {'; '.join(phrases)}")
    return _section("Safety", items)


def _sweeps(evaluations: Sequence[EvaluationSummary], named: bool) -> list[str]:
    items = []
    for evaluation in evaluations:
        for lines in map(sweep_lines, evaluation.sweeps):
            phrases = [_sentence(phrase) for phrase in (lines.headline, lines.worse, lines.scope) if phrase]
            items.append(f"- {_where(evaluation, named)}{'; '.join(phrases)}")
    return _section("Sweeps", items)


def _searches(evaluations: Sequence[EvaluationSummary], named: bool) -> list[str]:
    items = []
    for evaluation in evaluations:
        where = _where(evaluation, named)
        for search in evaluation.searches:
            outcome, cases = search_lines(evaluation, search)
            items.append(f"- {where}{_sentence(outcome)}")
            for case in cases:
                sentences = "; ".join(map(_sentence, (case.headline, *case.details)))
                items.append(_with_command(f"- {where}{_name(case.name)} {sentences}", case.replay))
    return _section("Searches", items)


def _adversaries(adversary_sets: Sequence[AdversarySet]) -> list[str]:
    rows = []
    for adversaries in adversary_sets:
        strongest = adversaries.strongest
        for member in adversaries.members:
            adversary = _name(adversary_of(member))
            if member is strongest:
                adversary += " **strongest**"
            cells = [adversary_cell(member, role) for role in (POLICY, BASELINE)]
            rows.append(_table_row([_name(adversaries.name), adversary, *cells]))
    return _section("Adversaries", rows, _ADVERSARIES_HEADER)


def _gates(run: RunSummary, gated: Sequence[Gated], named: bool) -> list[str]:
    items = [_gate_item(_where(owner, named), gate) for owner, gate in failed_gates(run)]
    for evaluation in gated:
        where = _where(evaluation, named)
        items += [_gate_item(where, gate) for gate in evaluation.gates if gate.status != FAILED]
    return _section("Gates", items)


def _gate_item(where: str, gate: Gate) -> str:
    sign = _GATE_SIGNS.get(gate.status, _SKIPPED_SIGN)
    item = f"- {sign} {where}{_name(gate.name)} **{gate_outcome(gate)}**"
    reason, command = split_off_command(gate_reason(gate))
    if reason:
        item += f": {_sentence(reason)}"
    return _with_command(item, command)


def _failures(evaluations: Sequence[EvaluationSummary], named: bool) -> list[str]:
    items = []
    for evaluation in evaluations:
        where = _where(evaluation, named)
        groups = evaluation.policy.failure_groups
        for group in groups[:_GROUPS_SHOWN]:
            missed = _sentence(missed_phrase(group))
            items.append(f"- {where}{len(group.rows):,} {missed}: {episode_list(group.episodes)}")
        if len(groups) > _GROUPS_SHOWN:
            items.append(f"- {where}{other_failures_phrase(groups[_GROUPS_SHOWN:])}")
    return _section("Failures", items)


def _next_steps(evaluations: Sequence[EvaluationSummary], named: bool) -> list[str]:
    items = []
    for evaluation in evaluations:
        items += [_step_item(_where(evaluation, named), step) for step in next_steps(evaluation)]
    return _section("Next", items)


def _step_item(where: str, step: NextStep) -> str:
    return _with_command(f"- {where}{_sentence(step.text)}", step.command)


def _with_command(item: str, command: str | None) -> str:
    if command is None:
        return item
    if len(command) > _MAX_COMMAND_CHARACTERS:
        return f"{item} The command is in `report.html`."
    fence = _fence(command, 3)
    return f"{item}\n  {fence}sh\n  {printable(command)}\n  {fence}"


def _metrics(evaluations: Sequence[EvaluationSummary], named: bool) -> list[str]:
    rows = []
    for evaluation in evaluations:
        for name in shown_metrics(evaluation):
            label = _name(name)
            if named:
                label = f"{_name(evaluation.name)} {label}"
            baseline = "-"
            if evaluation.baseline:
                baseline = metric_range(evaluation.baseline, name)
            rows.append(_table_row([label, metric_range(evaluation.policy, name), baseline]))
    title = "Mean, and its confidence interval"
    if all(evaluation.stopped_early for evaluation in evaluations):
        title = "Mean"
    return _section("Metrics", rows, _METRICS_HEADER.format(title))


def _table_row(cells: Sequence[str]) -> str:
    # A bar ends a cell even inside a code span.
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _name(text: str) -> str:
    """Return a user's name for something as a code span."""
    return _code(_shorten(text, _MAX_NAME_CHARACTERS))


def _sentence(text: str) -> str:
    """Return the text with every word that could be markup in a code span.

    Backslashes would not do, because GitHub finds mentions and links after them.
    """
    words = _shorten(text, _MAX_SENTENCE_CHARACTERS).split()
    parts = []
    for is_plain, neighbours in groupby(words, key=lambda word: bool(_PLAIN_WORD.fullmatch(word))):
        phrase = " ".join(neighbours)
        if is_plain:
            parts.append(phrase)
        else:
            stem = phrase.rstrip(".,:;") or phrase
            punctuation = phrase[len(stem) :]
            parts.append(_code(stem) + punctuation)
    # "1. " would open a list.
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", " ".join(parts))


def _shorten(text: str, limit: int) -> str:
    """Cut between words where possible, because part of a number would read as another number."""
    text = printable(text[: limit + 1])
    if len(text) <= limit:
        return text
    return f"{text[:limit].rsplit(' ', 1)[0]} …"


def _code(text: str) -> str:
    fence = _fence(text, 1)
    # Markdown drops one space at each end, and a backtick there would join the fence.
    if not text or text[0] in "` " or text[-1] in "` ":
        text = f" {text} "
    return f"{fence}{text}{fence}"


def _fence(text: str, shortest: int) -> str:
    """Return at least `shortest` backticks, and more than the text has in a row."""
    longest_inside = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(shortest, longest_inside + 1)

"""summary.md, for a pull request or a CI job's page."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from pytest_policyeval.base.formatting import counted, episode_list, printable
from pytest_policyeval.gates.pool import CAUGHT, FAILED, PASSED
from pytest_policyeval.results.result import Result
from pytest_policyeval.results.summary import AdversarySet, EvaluationSummary, Gate, Gated, RunSummary
from pytest_policyeval.schema.plan import BASELINE, POLICY
from pytest_policyeval.schema.significance import LEVEL

from .advice import NextStep, next_steps
from .headline import failed_gates, gate_outcome, gate_reason, heading, verdict_reason
from .wording import (
    adversary_of,
    comparison_caveat,
    contest_cell,
    early_stop_phrase,
    level_phrase,
    metric_range,
    missed_phrase,
    safety_phrases,
    shown_metrics,
)

# Eight lists of this many bytes also fit in a GitHub comment, which holds 65,536 characters.
_LIST_BYTES = 7_500
# In characters.
_LONGEST_NAME, _LONGEST_SENTENCE, _LONGEST_COMMAND = 120, 600, 1000
_GROUPS_SHOWN = 4
_HEADER = "| Evaluation | Policy | Baseline | Difference |\n|---|---|---|---|\n"
_ADVERSARIES_HEADER = "| Task | Adversary | Policy | Baseline |\n|---|---|---|---|\n"
_METRICS_HEADER = "| {} | Policy | Baseline |\n|---|---|---|\n"

# A word or number that means nothing to Markdown, nor to GitHub, which links GH-1 and commit hashes.
_PLAIN_WORD = re.compile(
    r"""(?!.*(?:gh-\d|\b(?=\d*[a-f])[\da-f]{7,40}\b))
    ["(]* (?: [^\W_]+(?:['-][^\W_]+)* | [-+]?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?%? | = ) [")]* [.,:;]?""",
    re.VERBOSE | re.IGNORECASE,
)


def summary_markdown(run: RunSummary) -> str:
    # Lists are cut from the end, so what failed comes first.
    ordered = sorted(run.evaluations, key=lambda each: all(gate.status != FAILED for gate in each.gates))
    pooled_first: list[Gated] = [*run.suites, *ordered]
    gates = failed_gates(run) + [(each, gate) for each in pooled_first for gate in each.gates if gate.status != FAILED]

    def where(evaluation: Gated) -> str:
        return f"In {_name(evaluation.name)}: " if len(ordered) > 1 else ""

    notices = [f"- ⚠️ {where(each)}{_sentence(notice.text)}" for each in pooled_first for notice in each.notices]
    notices += [f"- {where(each)}{text}" for each in pooled_first if (text := early_stop_phrase(each))]
    failures = [f"- {where(each)}{text}" for each in ordered for text in _failures(each.policy)]
    steps = [_step(where(each), step) for each in ordered for step in next_steps(each)]
    metrics = [row for each in ordered for row in _metrics(each, len(ordered) > 1)]
    means = "Mean" if all(each.stopped_early for each in ordered) else "Mean, and its likely range"
    blocks = [
        _title(run),
        verdict_reason(run),
        *_section("Notices", notices),
        *_section("Results", [_row(each) for each in pooled_first], _HEADER),
        *_section("Safety", [f"- {where(each)}{text}" for each in pooled_first for text in _safety(each)]),
        *_section("Adversaries", [row for each in run.contests for row in _contest(each)], _ADVERSARIES_HEADER),
        *_section("Gates", [_gate(where(each), gate) for each, gate in gates]),
        *_section("Failures", failures),
        *_section("Next", steps),
        *_section("Metrics", metrics, _METRICS_HEADER.format(means)),
    ]
    return "<!-- policyeval -->\n" + "\n\n".join(blocks) + "\n"


def _section(title: str, items: Sequence[str], header: str = "") -> Iterator[str]:
    if not items:
        return
    shown, size = [], 0
    for item in items:
        size += len(item.encode()) + 1
        if size > _LIST_BYTES:
            break
        shown.append(item)
    yield f"### {title}"
    yield header + "\n".join(shown)
    if len(shown) < len(items):
        yield f"{len(items) - len(shown):,} more not shown here. See `report.html`."


def _row(evaluation: Gated) -> str:
    difference = "-"
    if comparison := evaluation.comparison:
        difference = f"**{comparison.verdict}**: {comparison}"
        if caveat := comparison_caveat(comparison):
            difference += f". {caveat}"
        if evaluation.level != LEVEL:
            difference += f" ({level_phrase(evaluation)})"
    cells = _name(evaluation.name), _side(evaluation, POLICY), _side(evaluation, BASELINE), difference
    return _table_row(cells)


def _safety(evaluation: Gated) -> Iterator[str]:
    for role in evaluation.results:
        if phrases := safety_phrases(evaluation, role):
            yield f"{_name(evaluation.label(role))} {'; '.join(phrases)}"


def _contest(contest: AdversarySet) -> Iterator[str]:
    strongest = contest.strongest
    for each in contest.members:
        adversary = _name(adversary_of(each)) + (" **strongest**" if each is strongest else "")
        yield _table_row([_name(contest.name), adversary, contest_cell(each, POLICY), contest_cell(each, BASELINE)])


def _metrics(evaluation: EvaluationSummary, named: bool) -> Iterator[str]:
    for name in shown_metrics(evaluation):
        sides = (metric_range(side, name) if side else "-" for side in (evaluation.policy, evaluation.baseline))
        yield _table_row([f"{_name(evaluation.name)} {_name(name)}" if named else _name(name), *sides])


def _table_row(cells: Sequence[str]) -> str:
    # A bar ends a cell even inside a code span.
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _side(evaluation: Gated, role: str) -> str:
    if (result := evaluation.results.get(role)) is None:
        return "-"
    outcome = result.success or f"{counted(len(result.rows), 'episode')}, no success rule"
    return f"{_name(evaluation.label(role))} {outcome}"


def _title(run: RunSummary) -> str:
    words, _, emoji = heading(run)
    if words in (PASSED, FAILED):
        return f"## {emoji} policyeval {words}"
    return f"## {emoji} policyeval: {words}"


def _gate(where: str, gate: Gate) -> str:
    sign = {PASSED: "✅", FAILED: "❌", CAUGHT: "⚠️"}.get(gate.status, "⏭️")
    why = f": {_sentence(gate_reason(gate))}" if gate_reason(gate) else ""
    return f"- {sign} {where}{_name(gate.name)} **{gate_outcome(gate)}**{why}"


def _failures(result: Result) -> Iterator[str]:
    for group in result.failure_groups[:_GROUPS_SHOWN]:
        yield f"{len(group.rows):,} {_sentence(missed_phrase(group))}: {episode_list(group.episodes)}"
    if rest := result.failure_groups[_GROUPS_SHOWN:]:
        yield f"{sum(len(group.rows) for group in rest):,} failed in {counted(len(rest), 'other way')}"


def _step(where: str, step: NextStep) -> str:
    item = f"- {where}{_sentence(step.text)}"
    if step.command is None:
        return item
    if len(step.command) > _LONGEST_COMMAND:
        return f"{item} The command is in `report.html`."
    fence = _fence(step.command, 3)
    return f"{item}\n  {fence}sh\n  {printable(step.command)}\n  {fence}"


def _name(text: str) -> str:
    return _code(_shortened(text, _LONGEST_NAME))


def _sentence(text: str) -> str:
    """Words that could be markup become code. Backslashes would not do: GitHub finds mentions and links after them."""
    words = _shortened(text, _LONGEST_SENTENCE).split()
    parts = []
    for plain, run in groupby(words, key=lambda word: bool(_PLAIN_WORD.fullmatch(word))):
        phrase = " ".join(run)
        stem = phrase.rstrip(".,:;") or phrase
        parts.append(phrase if plain else _code(stem) + phrase[len(stem) :])
    # "1. " would open a list.
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", " ".join(parts))


def _shortened(text: str, limit: int) -> str:
    """Cut between words where possible, because part of a number would read as another number."""
    text = printable(text[: limit + 1])
    return text if len(text) <= limit else f"{text[:limit].rsplit(' ', 1)[0]} …"


def _code(text: str) -> str:
    fence = _fence(text, 1)
    pad = " " if not text or text[0] in "` " or text[-1] in "` " else ""
    return f"{fence}{pad}{text}{pad}{fence}"


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])

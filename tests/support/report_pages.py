"""Made-up runs for report.html, and ways to read the page in a browser."""

from dataclasses import replace

from summaries import evaluation_of, row

from pytest_policyeval.results.summary import Gate, RunSummary
from pytest_policyeval.schema.recordings import FAILURE, Clip, Recording


def run_of(*evaluations):
    return RunSummary(evaluations, passed=False)


def with_recordings(evaluation, *, playing, files_only):
    """Return the evaluation with two recorded episodes, of which one has a clip."""
    steps = range(1, 11)
    clip = Clip(10, 0.02, [], steps, {"x": steps}, {}, [0.0] * 10)
    recordings = [
        Recording("policy", each, FAILURE, {"mcap": f"{each}.mcap"}, "none") for each in (playing, files_only)
    ]
    return replace(evaluation, recordings=recordings, clips={("policy", playing): clip})


def pushing_row(number, delivered, careful):
    checks = {"delivered": delivered, "left the glass alone": careful}
    return row(
        number,
        delivered and careful,
        ending="delivered" if delivered else "time limit",
        checks=checks,
        missed=tuple(name for name, held in checks.items() if not held),
        metrics={
            "safety_events": float(not careful),
            "path_length_m": 1 + number % 2 + 0.1 * (number == 1 and delivered),
        },
    )


def pushing(name="Pushing"):
    """Return an evaluation whose policy, unlike its baseline, delivers 29 times and hits the glass in every fifth."""
    policy = [pushing_row(number, number < 29, number % 5 > 0) for number in range(50)]
    baseline = [pushing_row(number, False, True) for number in range(50)]
    return with_recordings(evaluation_of(policy, baseline, name=name), playing=5, files_only=10)


def puck(adversary_name="storm"):
    """Return an evaluation in which episodes 30 to 39 fail, 37 to 39 are unsafe, and 35 to 37 were certified anyway."""
    rows = []
    for number in range(40):
        certified = number < 30 or 35 <= number <= 37
        rows.append(row(number, number < 30, metrics={"safe": float(number < 37)}, value=1.0 if certified else -1.0))
    gate = Gate("test_safe", "passed", "", safe_rates=(0.75,), precisions=(0.8,))
    return evaluation_of(rows, name=f"Puck-vs-{adversary_name}", gates=[gate])


def listed(page):
    """Return the episodes on the table's current page."""
    return [int(text) for text in page.locator(".episode-table tbody a.episode").all_text_contents()]


def choose(page, **filters):
    for name, value in filters.items():
        page.locator(f"select[name={name}]").select_option(value)

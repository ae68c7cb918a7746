"""The changes from the baseline, the safety cards and the narrow layout of report.html."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect
from report_pages import puck, pushing, pushing_row, run_of
from summaries import evaluation_of

from pytest_policyeval.gates.pool import Verdict
from pytest_policyeval.reports.html.changes import changes_from_baseline
from pytest_policyeval.results.comparison import compare_metric
from pytest_policyeval.results.result import Result
from pytest_policyeval.run.gate_record import GateRecord
from pytest_policyeval.schema.bounds import Bounds

# This returns the words in the given nodes that are drawn on more than one line.
BROKEN_WORDS = """nodes => nodes.flatMap(node => {
  const broken = [];
  const walker = document.createTreeWalker(node, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    for (const word of walker.currentNode.data.matchAll(/\\w+/g)) {
      const range = new Range();
      range.setStart(walker.currentNode, word.index);
      range.setEnd(walker.currentNode, word.index + word[0].length);
      if (range.getClientRects().length > 1) broken.push(word[0]);
    }
  }
  return broken;
})"""


def against(adversary_name):
    evaluation = puck(adversary_name)
    adversary = replace(evaluation.plan.checkpoints["policy"], reference=adversary_name)
    plan = replace(evaluation.plan, adversary=adversary, adversary_set="Puck")
    task = replace(evaluation.setup.task, source="Puck")
    policies = dict.fromkeys(plan.players, evaluation.setup.policies["policy"])
    return replace(evaluation, plan=plan, setup=replace(evaluation.setup, task=task, policies=policies))


def test_each_check_and_metric_shows_its_change(visit):
    page = visit(run_of(pushing()), java_script_enabled=False)
    changes = {
        "delivered": "↑ +58 points clearly better",
        "left the glass alone": "↓ -20 points clearly worse",
        "safety_events": "↑ +0.2 clearly worse*",
        "path_length_m": "↑ +0.002 maybe worse",
    }
    for name, change in changes.items():
        expect(page.locator(".checks tr", has_text=name).locator(".change")).to_have_text(change)
    expect(page.locator(".difference strong")).to_have_text("Better than the baseline")
    expect(page.locator(".setbacks")).to_have_text(
        ["Clearly worse: left the glass alone, safety_events", "Maybe worse: path_length_m"]
    )
    page.get_by_text("How to read this table").click()
    expect(page.locator(".notation")).to_contain_text("it could be chance")


def test_a_change_is_not_called_clear_without_a_valid_test():
    evaluation = pushing()
    assert changes_from_baseline(evaluation).metrics["steps"].words == ""

    stopped = {role: Result(result.rows, (), stopped=True) for role, result in evaluation.results.items()}
    changes = changes_from_baseline(replace(evaluation, results=stopped))
    assert changes.checks["delivered"].words == "better, not tested"
    assert changes.metrics["safety_events"].words == "worse, not tested"

    elsewhere = [replace(each, start="other") for each in evaluation.baseline.rows]
    changes = changes_from_baseline(evaluation_of(evaluation.policy.rows, elsewhere))
    assert changes.checks["delivered"].words == "clearly better*"

    policy = [pushing_row(number, True, number >= 5) for number in range(50)]
    changes = changes_from_baseline(evaluation_of(policy, evaluation.baseline.rows))
    assert changes.checks["left the glass alone"].words == "maybe worse"


@pytest.mark.parametrize("losses", [5, 6, 7, 8, 15])
def test_a_loss_in_a_mean_is_clear_only_if_a_gate_would_say_so(losses):
    policy = [pushing_row(number, True, number >= losses) for number in range(30)]
    evaluation = evaluation_of(policy, [pushing_row(number, True, True) for number in range(30)])
    gate = compare_metric("safety_events", evaluation.policy, evaluation.baseline, Bounds(low=0), evaluation.level)
    assert changes_from_baseline(evaluation).metrics["safety_events"].clear == (gate.verdict == "worse")


def test_safety_is_labelled_and_its_episodes_can_be_found(visit):
    page = visit(run_of(against("noop"), against("storm")))
    expect(page.locator(".overview thead th")).to_have_text(
        ["Evaluation", "Gates", "Policy succeeded", "Policy stayed safe"]
    )
    expect(page.locator(".adversaries thead th")).to_have_text(["Adversary", "new.pt succeeded", "new.pt stayed safe"])
    expect(page.locator(".adversaries td").last).to_contain_text("37 of 40 (92.5%")

    article = page.locator("article").last
    expect(article.locator(".checks thead th")).to_have_text(["policy"])
    expect(article.locator(".safety")).to_contain_text("were certified, of which 1 became unsafe and 2 stayed safe")
    expect(article.locator(".safety .threshold")).to_have_attribute("x1", "75.00%")
    expect(article.locator(".gate-label")).to_have_text(["gate 75%", "gate 80%"])
    expect(article.locator(".calibration > .axis-title")).to_have_text(["↑ success rate", "value at the start"])
    article.locator(".safety li", has_text="Certified, but unsafe").locator("a").click()
    expect(article.locator(".viewer h4")).to_contain_text("Episode 37 ")


def test_a_gate_keeps_its_safe_rate_apart_from_its_success_rate():
    verdicts = [Verdict("passed", "", safe_rate=0.75), Verdict("failed", "", precision=0.9)]
    gate = GateRecord.of_error("Puck", "test_safe", "failed", "", verdicts).as_gate()
    assert (gate.rates, gate.safe_rates, gate.precisions) == ((), (0.75,), (0.9,))


def test_names_stay_whole_and_the_main_columns_in_view(visit):
    page = visit(run_of(pushing(), against("noop"), against("storm")))
    main_cells = page.locator(".overview td, .adversaries td, .checks td, .episode-table tbody td:nth-child(-n + 4)")
    for width in (390, 960):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.locator("table").evaluate_all(BROKEN_WORDS) == []
        right_edges = main_cells.evaluate_all("cells => cells.map(cell => cell.getBoundingClientRect().right)")
        assert max(right_edges) <= width

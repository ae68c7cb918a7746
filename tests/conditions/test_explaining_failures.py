"""Which conditions NEXT names, and which the page plots."""

import re
from dataclasses import replace

import numpy as np
import pytest
from summaries import evaluation_of, row

from pytest_policyeval import vary
from pytest_policyeval.reports.advice import next_steps
from pytest_policyeval.reports.html.failure_plot import failure_plot

CONDITIONS = {
    "payload": vary.Payload("trunk", 0, 5),
    "floor": vary.Choice(["grass", "ice", "sand"]),
    "latency": vary.ActionDelay(0, 2),
    "push": vary.Push("trunk", 0, 100),
}


def evaluation_where(fails, seed=0, episodes=200):
    rng = np.random.default_rng(seed)
    drawn = [{name: each.at(rng.random()) for name, each in CONDITIONS.items()} for _ in range(episodes)]
    evaluation = evaluation_of(
        [row(number, not fails(each, rng), conditions=each) for number, each in enumerate(drawn)]
    )
    return replace(evaluation, plan=replace(evaluation.plan, conditions=CONDITIONS))


def named(evaluation):
    return [step.text for step in next_steps(evaluation) if step.kind == "condition"]


@pytest.mark.parametrize(
    ("fails", "text"),
    [
        (lambda values, rng: values["push"] > 80, r"Failures go with push above (7[5-9]|8[0-5]) N"),
        (lambda values, rng: values["floor"] == "ice" and rng.random() < 0.5, "Failures go with floor = ice"),
        (lambda values, rng: values["latency"] == 2 or rng.random() < 0.6, "Failures go with latency above 1 step: "),
        (lambda values, rng: values["latency"] == 2, "Failures go with latency above 1 step: "),
    ],
)
def test_the_condition_that_failures_go_with_is_named(fails, text):
    (found,) = named(evaluation_where(fails))
    assert re.match(text, found)


def test_failures_by_chance_seldom_get_a_name():
    evaluations = [evaluation_where(lambda values, rng: rng.random() < 0.2, seed, 60) for seed in range(100)]
    # At a rate of 1%, more than 4 in 100 has a chance of 0.3%.
    assert sum(bool(named(each)) for each in evaluations) <= 4
    assert not failure_plot(evaluations[0]).stands_out


def test_the_plot_has_the_two_conditions_that_explain_the_failures():
    plot = failure_plot(evaluation_where(lambda values, rng: values["push"] > 50 and values["payload"] > 2.5))
    assert {plot.x.title, plot.y.title} == {"push (N)", "payload (kg)"}
    assert all((point.x > 0.5 and point.y > 0.5) != point.row.success for point in plot.points)
    assert failure_plot(evaluation_where(lambda values, rng: False)) is None

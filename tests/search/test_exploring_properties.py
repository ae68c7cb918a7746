"""What must hold for any conditions, sizes and seeds."""

import csv
import json
import pickle
import tempfile
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from plans import PLAN
from ramp import Ramp, breeze, climbs, gale
from toys import Slider

from pytest_policyeval import GateFailed, evaluate, vary
from pytest_policyeval.policies.references.resolve import locate
from pytest_policyeval.rollout.rules import Rule
from pytest_policyeval.rollout.runner import Runner
from pytest_policyeval.run.planning import JobOptions, make_job

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# An example takes up to seconds, so one that fails is not shrunk.
seeded = settings(derandomize=True, database=None, deadline=None, phases=[Phase.generate])


@st.composite
def loads(draw):
    """A range of loads, whose nominal value may lie outside it."""
    low = draw(st.floats(-0.6, 0.2))
    return vary.Real(low, low + draw(st.floats(0.1, 0.5)), nominal=draw(st.floats(-0.8, 0.1)))


def run_in(folder, **options):
    with suppress(GateFailed):
        evaluate(breeze, Ramp(0.0), compare=gale, rules=climbs, out=folder, record=0, spot_check=False, **options)
    (evaluation,) = json.loads((folder / "report.json").read_text())["evaluations"]
    numbers = {key: evaluation[key] for key in ("result", "baseline", "comparison")}
    for side in ("result", "baseline"):
        # Its seconds differ from run to run.
        del numbers[side]["cost"]
    return numbers, (folder / "episodes.csv").read_bytes()


@settings(seeded, max_examples=5)
@given(
    conditions=st.dictionaries(st.sampled_from(["cargo", "slope", "wind"]), loads(), min_size=1),
    sizes=st.fixed_dictionaries(
        {"episodes": st.integers(1, 90), "batch": st.integers(48, 80), "seed": st.integers(0, 2**32 - 1)}
    ),
    budget=st.integers(1, 300),
    case_seeds=st.lists(st.integers(0, 99), min_size=1, max_size=4, unique=True),
)
def test_explored_episodes_enter_no_rate_and_searched_values_are_nominal_or_in_range(
    conditions, sizes, budget, case_seeds
):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        case = {"name": "own", "evaluation": "Ramp", "seeds": case_seeds}
        (folder / "cases.json").write_text(json.dumps({"cases_version": 1, "cases": [case]}))
        exploring = {"sweep": f"{min(conditions)}=-1:1:3", "search": budget, "cases": folder / "cases.json"}
        plain = run_in(folder / "plain", conditions=conditions, **sizes)
        assert run_in(folder / "explored", conditions=conditions, **sizes, **exploring) == plain
        with open(folder / "explored/explored.csv", newline="") as file:
            rows = list(csv.DictReader(file))
    assert {row["source"].partition(":")[0] for row in rows} >= {"sweep", "search", "case"}
    for row in rows:
        if row["source"] in ("search", "confirm", "shrink"):
            for name, condition in conditions.items():
                value = float(row[f"condition:{name}"])
                assert value == condition.nominal or condition.low <= value <= condition.high


CONDITIONS = {
    "push": vary.Push("block", 0, 5),
    "payload": vary.Payload("block", 0, 1),
    "delay": vary.ActionDelay(0, 2),
    "noise": vary.ObservationNoise(0, 0.1),
}


def moves(episode):
    episode.check("moved", episode.final["v"] > 0)


def runner_for(width, threads):
    source = locate("toys:pulls_back", Path.cwd(), "Slider")
    plan = replace(PLAN, batch=width, conditions=CONDITIONS, checkpoints={"policy": source.plan}, spot_check=False)
    options = JobOptions(device="cpu", trust=False, timeout=None, threads=threads, verify=False)
    rules = [Rule("moves", moves)]
    return closing(Runner(make_job(plan, Slider(), {"policy": source}, rules, options, None), checks=False))


@settings(seeded, max_examples=15)
@given(st.integers(1, 9), st.data())
def test_an_equal_spec_gives_equal_rows_on_any_runner_after_any_others(width, data):
    seeds = st.lists(st.integers(0, 2**32 - 1), min_size=width, max_size=width)
    pushes = st.dictionaries(st.integers(0, width - 1), st.floats(0, 9))
    with runner_for(width, threads=1) as first, runner_for(width, threads=2) as second:
        template = first.job.plan.batch_spec("policy", 0)
        specs = []
        for _ in range(3):
            spec = replace(template, seeds=data.draw(seeds), counted=data.draw(st.integers(1, width)))
            specs.append(spec.choosing({"push": data.draw(pushes)}))
        expected = {spec: first.run(spec, lambda share: None)[0] for spec in specs}
        # Another process gets its specs through a pickle.
        for spec in pickle.loads(pickle.dumps(data.draw(st.permutations(specs * 2)))):
            rows = second.run(spec, lambda share: None)[0]
            assert (rows, [row.seed for row in rows]) == (expected[spec], list(spec.seeds[: spec.counted]))

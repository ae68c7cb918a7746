"""How well a search finds, shrinks and confirms: `python benchmarks/search.py`.

The package's own search runs on formulas with known answers, in place of a simulator. It exits with 1 if it misses one
of the limits below.
"""

import argparse
import math
import sys
from pathlib import Path
from statistics import median

import numpy as np
from scipy.special import ndtr

from pytest_policyeval.schema.searches import LOOKING, SearchPlan
from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.search.cases import case_of
from pytest_policyeval.search.rounds import Rounds
from pytest_policyeval.search.run import run_search
from pytest_policyeval.search.space import Space
from pytest_policyeval.search.trials import Trials
from pytest_policyeval.stats.intervals import clopper_pearson

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from formulas import CAUSED, RARE, after_regression, before_regression, plan_of, simulator

# A run that has found nothing by now counts as never finding it.
BUDGET = 40_960
# The limits on the median with a margin: in episodes where the margin leads to the failure, and as times uniform's.
MOST_EPISODES = 1_280
MISLEADING = ("Seed", "Decoy")
MOST_TIMES_UNIFORM = 4
# The limits on shrinking.
LEAST_RIGHT = 0.85
LEAST_REPEAT_RATE = 0.8


def first_failure(problem, seed, has_margin):
    """Return the episodes of all rounds up to the first that has a failure."""
    plan = plan_of(problem.size, seed)
    trials = Trials(plan, simulator(has_margin, policy=problem.margin), paired=False)
    rounds = Rounds(plan, SearchPlan(BUDGET), Space(plan.conditions), trials)
    while rounds.left:
        if rounds.run_next(lambda point: False):
            return rounds.looked
    return math.inf


def episodes_text(episodes):
    if episodes == math.inf:
        return f"over {BUDGET:,}"
    return f"{episodes:,.0f}"


def finding(runs):
    print("| problem | conditions | uniform draws | with a margin | verdict alone |\n|---|--:|--:|--:|--:|")
    for name, problem in RARE.items():
        uniform = math.ceil(math.log(0.5) / math.log1p(-problem.chance))
        guided = median(first_failure(problem, seed, True) for seed in range(runs))
        # These runs are much longer.
        unguided = median(first_failure(problem, seed, False) for seed in range(runs // 4))
        cells = [name, str(problem.size), *map(episodes_text, (uniform, guided, unguided))]
        print(f"| {' | '.join(cells)} |", flush=True)
        yield guided <= MOST_TIMES_UNIFORM * uniform and (name in MISLEADING or guided <= MOST_EPISODES)


def shrunk(problem, deviation, seed):
    """Return the case of a failure that uniform draws found, and the episodes that shrinking it took."""
    plan = plan_of(problem.size, seed)
    space = Space(plan.conditions)
    trials = Trials(plan, simulator(policy=lambda x, e: problem.margin(x) + deviation * e), paired=False)
    rng = np.random.default_rng(seed)
    failures = []
    while not failures:
        points = [space.point_at(shares) for shares in rng.random((64, problem.size))]
        failures = [trial for trial in trials.each_once(points, LOOKING) if trial.is_failure]
    case = case_of(failures[0], space, trials)
    return case, sum(batch.counted for source, batch in trials.batches if source != LOOKING)


def shrinking(runs, deviation):
    print(f"\n| at noise {deviation} | right cause | repeats | size / least | episodes |\n|---|--:|--:|--:|--:|")
    for name, problem in CAUSED.items():
        cases, costs = zip(*(shrunk(problem, deviation, seed) for seed in range(runs)), strict=True)
        points = np.array([list(case.conditions.values()) for case in cases])
        # This is the true rate on fresh seeds, and not the search's own count.
        repeats = np.median(ndtr(-problem.margin(points) / deviation))
        pairs = [(case.causes, point) for case, point in zip(cases, points, strict=True)]
        sizes = [abs(point).sum() / problem.causes[causes] for causes, point in pairs if causes in problem.causes]
        right = len(sizes) / runs
        print(f"| {name} | {right:.1%} | {repeats:.0%} | {median(sizes):.2f} | {median(costs):,.0f} |", flush=True)
        yield right >= LEAST_RIGHT and repeats >= LEAST_REPEAT_RATE


def confirmed(runs, budget, policy, baseline):
    simulate = simulator(policy=policy, baseline=baseline)
    search = SearchPlan(budget, regression=True)
    plans = [plan_of(10, seed, ("policy", "baseline")) for seed in range(runs)]
    return sum(bool(run_search(plan, search, simulate, lambda left: None).cases) for plan in plans)


def regressions(runs):
    print("\n| policy | budget | a regression is confirmed in |\n|---|--:|--:|")
    count = confirmed(runs // 4, 8192, after_regression, before_regression)
    print(f"| with a new pocket of failures | 8,192 | {count:,} of {runs // 4:,} |", flush=True)
    unchanged = (
        ("unchanged", 2048, before_regression),
        # One test has the whole level, and half of its pairs differ.
        ("unchanged, and fails at random half of the time", 256, lambda x, e: e),
    )
    for name, budget, margin in unchanged:
        count = confirmed(5 * runs, budget, margin, margin)
        print(f"| {name} | {budget:,} | {count:,} of {5 * runs:,} |", flush=True)
        yield clopper_pearson(count, 5 * runs)[0] <= LEVEL


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--noise", type=float, default=0.15, help="the deviation of the noise in shrinking")
    arguments = parser.parse_args()
    held = [*finding(arguments.runs), *shrinking(arguments.runs, arguments.noise), *regressions(arguments.runs)]
    sys.exit(not all(held))

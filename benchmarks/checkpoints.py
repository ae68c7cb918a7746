"""How well a selection and a bisection do: `python benchmarks/checkpoints.py`.

The package's own code runs on 32 checkpoints whose true rates are known, with draws in place of a simulator. It exits
with 1 if it misses one of the limits below.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from pytest_policyeval import PolicyEvalError
from pytest_policyeval.schema.choices import BISECT, AskedChoice
from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.search.checkpoints.bisection import bisect
from pytest_policyeval.search.checkpoints.selection import select

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from training_runs import FALLS, PLATEAU, SLOW_RISE, contest_of, outcomes, plan_of

REPORTED_EPISODES = 1024
MOST_SHARE_OF_FULL = 0.25
MOST_POINTS_LOST = 0.5
LEAST_RIGHT = 0.95


def mean_and_error(points):
    return np.mean(points), np.std(points) / np.sqrt(len(points))


def selecting(runs):
    print("| true rates | episodes | points below the best | the reported rate's bias | the choosing rate's |")
    print("|---|--:|--:|--:|--:|")
    for name, rates in (("a plateau near 90%, with a ripple", PLATEAU), ("85% rising to 90%", SLOW_RISE)):
        lost, reported, choosing = [], [], []
        for seed in range(runs):
            winner, selection = select(contest_of(rates, seed), None)
            # These are the seeds of the run that follows.
            solved = [outcomes(rates[winner], winner, batch.seeds) for batch in plan_of(seed).batches()]
            lost.append(100 * (rates.max() - rates[winner]))
            reported.append(100 * (np.mean(solved) - rates[winner]))
            choosing.append(100 * (selection.candidates[winner].score - rates[winner]))
        episodes = selection.episodes + REPORTED_EPISODES
        cells = ["{:+.2f} ± {:.2f}".format(*mean_and_error(each)) for each in (lost, reported, choosing)]
        print(f"| {name} | {episodes:,} | {' | '.join(cells).removeprefix('+')} |", flush=True)
        bias, error = mean_and_error(reported)
        is_cheap = episodes <= MOST_SHARE_OF_FULL * len(rates) * REPORTED_EPISODES
        yield is_cheap and np.mean(lost) <= MOST_POINTS_LOST and abs(bias) <= 3 * error


def bisected(rates, seed):
    """Return the step that is blamed, None for no step, or "undecided"; and the episodes."""
    contest = contest_of(rates, seed)
    try:
        _, bisection = bisect(contest, AskedChoice(BISECT, "run"), False, ())
    except PolicyEvalError:
        return "undecided", contest.episodes
    return bisection.first_bad and int(bisection.first_bad), contest.episodes


def bisecting(runs):
    print("\n| true rates | right | another is blamed | undecided | episodes |\n|---|--:|--:|--:|--:|")
    for name, (rates, first_bad) in FALLS.items():
        answers, episodes = zip(*(bisected(rates, seed) for seed in range(runs)), strict=True)
        right = answers.count(first_bad) / runs
        blamed = sum(answer not in (first_bad, None, "undecided") for answer in answers) / runs
        cells = [f"{share:.1%}" for share in (right, blamed, answers.count("undecided") / runs)]
        print(f"| {name} | {' | '.join(cells)} | {np.mean(episodes):,.0f} |", flush=True)
        yield right >= LEAST_RIGHT and (first_bad is not None or blamed <= LEVEL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    arguments = parser.parse_args()
    held = [*selecting(arguments.runs), *bisecting(arguments.runs)]
    sys.exit(not all(held))

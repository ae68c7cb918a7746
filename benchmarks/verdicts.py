"""How often the gates are wrong, and how many episodes they take: `python benchmarks/verdicts.py`.

Outcomes are drawn, and given to the functions that the gates call. The last table runs the example's real checkpoints.
It exits with 1 if an error rate lies clearly above its level, or a regression takes too long to find.
"""

import argparse
import sys
from functools import cache
from pathlib import Path

import numpy as np
from pytest_policyeval.stats.overlap import pooled_pairs

from pytest_policyeval import evaluate
from pytest_policyeval.records.levels import LEVEL, shared_levels
from pytest_policyeval.stats.paired import WORSE, p_at_most, within_tolerance
from pytest_policyeval.stats.planning import episodes_for_tolerance
from pytest_policyeval.stats.rates import clopper_pearson
from pytest_policyeval.stats.sequential import WITHIN_TOLERANCE, Spending, follow_pairs, follow_proven_rate

CARTPOLE = Path(__file__).parents[1] / "examples" / "cartpole"
rng = np.random.default_rng(0)
is_within = cache(within_tolerance)


def shares(old, new, correlation):
    """Of the episodes that improve, stay and regress."""
    both = old * new + correlation * np.sqrt(old * (1 - old) * new * (1 - new))
    return [new - both, 1 - old - new + 2 * both, old - both]


def changes(old, new, correlation, *shape):
    return rng.choice([1, 0, -1], size=shape, p=shares(old, new, correlation))


def counts(changed):
    return int((changed > 0).sum()), int((changed < 0).sum()), changed.size


@cache
def p_worse(wins, losses, n):
    return p_at_most(0.0, losses, wins, n)


def suite_fails(run, early):
    """As --fail-if-worse gates it: each task, and all of them pooled."""
    each, pooled = shared_levels(len(run), 1)
    if not early:
        return any(p_worse(*counts(task)) <= each for task in run) or p_worse(*pooled_pairs(run)) <= pooled
    stops = [follow_pairs(task.tolist(), task.size, worse_level=each) for task in run]
    stops.append(follow_pairs(run.T.ravel().tolist(), run.size, worse_level=pooled, every=len(run)))
    return any(stop.verdict == WORSE for stop in stops)


def error_rates(runs):
    """(what, whether each run was wrong)"""
    for rate, correlation in ((0.9, 0.5), (0.5, 0.0)):
        case = f"{rate:.0%}, correlation {correlation}"
        drawn = changes(rate, rate, correlation, runs, 200)
        yield f"false alarm, fixed; {case}", [p_worse(*counts(run)) <= LEVEL for run in drawn]
        yield f"false alarm, sequential; {case}", [follow_pairs(run, 200).verdict == WORSE for run in drawn.tolist()]
        drawn = changes(rate, rate, correlation, runs // 4, 20, 100)
        yield f"false alarm, 20 tasks, fixed; {case}", [suite_fails(run, early=False) for run in drawn]
        yield (
            f"false alarm, 20 tasks, sequential; {case}",
            [suite_fails(run, early=True) for run in drawn[: runs // 10]],
        )
        drawn = changes(rate, rate - 0.1, correlation, runs, 200)
        yield f"wrong pass at 10 points, fixed; {case}", [is_within(*counts(run), 0.1) for run in drawn]
        stops = [follow_pairs(run, 200, tolerance=0.1) for run in drawn.tolist()]
        yield f"wrong pass at 10 points, sequential; {case}", [stop.verdict == WITHIN_TOLERANCE for stop in stops]
    for shared in (0.8, 0.4):
        own, common = (changes(0.9, 0.9, 0.5, runs // 4, tasks, 100) for tasks in (5, 1))
        drawn = np.where(rng.random(own.shape) < shared, common, own)
        for kind, early in (("fixed", False), ("sequential", True)):
            what = f"false alarm, 5 tasks that take {shared:.0%} of their outcomes from one seed's, {kind}"
            yield what, [suite_fails(run, early) for run in drawn]
    drawn = rng.random((runs, 200)) < 0.9
    yield "wrong proof of 90%, fixed", [clopper_pearson(count, 200)[0] >= 0.9 for count in drawn.sum(axis=1)]
    yield "wrong proof of 90%, sequential", [bool(follow_proven_rate(run, 200, 0.9).met) for run in drawn.tolist()]


def show_errors(runs):
    print("| error | runs | rate | 95% range |\n|---|--:|--:|--:|")
    sound = True
    for what, wrong in error_rates(runs):
        low, high = clopper_pearson(sum(wrong), len(wrong))
        print(f"| {what} | {len(wrong):,} | {np.mean(wrong):.2%} | {low:.2%} to {high:.2%} |", flush=True)
        sound &= low <= LEVEL
    proof = Spending(200, LEVEL, 0.9)
    for _ in range(200):
        proof.update(False)
    print(f"\nSummed over every path, a sequential proof of 90% is wrong in at most {proof.spent:.3%} of runs.")
    return sound


def show_detection(runs):
    print("\n| drop | correlation | level | found: fixed, 100 | fixed, 200 | sequential, 200 | mean episodes |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    means = []
    for old, new, correlation, level in (
        (0.9, 0.8, 0.5, 0.05),
        (0.9, 0.8, 0.5, LEVEL),
        (0.9, 0.8, 0.0, LEVEL),
        (0.8, 0.6, 0.5, LEVEL),
    ):
        drawn = changes(old, new, correlation, runs, 200)
        stops = [follow_pairs(run, 200, level=level) for run in drawn.tolist()]
        found = [np.mean([p_worse(*counts(run[:n])) <= level for run in drawn]) for n in (100, 200)]
        found.append(np.mean([stop.verdict == WORSE for stop in stops]))
        means.append(np.mean([stop.episodes for stop in stops]))
        cells = " | ".join(f"{share:.0%}" for share in found)
        print(f"| {old:.0%} to {new:.0%} | {correlation} | {level} | {cells} | {means[-1]:.1f} |", flush=True)
    drawn = changes(0.9, 0.87, 0.5, runs // 10, 20, 100)
    found = [f"{np.mean([suite_fails(run, early) for run in drawn]):.0%}" for early in (False, True)]
    print(
        f"\nA drop from 90% to 87% on each of 20 tasks of 100 episodes: found in {found[0]}, {found[1]} if sequential."
    )
    return means[0] <= 85


def show_planning():
    print("\n| tolerance | episodes, at correlation 0.5 | uncorrelated |\n|---|--:|--:|")
    for tolerance in (0.1, 0.05, 0.02):
        needed = (episodes_for_tolerance(*shares(0.9, 0.9, each)[::2], tolerance) for each in (0.5, 0))
        print(f"| {tolerance * 100:g} points | {' | '.join(f'{n:,}' for n in needed)} |")


def show_real_checkpoints(runs):
    sys.path.insert(0, str(CARTPOLE))
    from cartpole import CartPole
    from test_cartpole import test_balances

    evaluation = evaluate(
        CARTPOLE / "new.pt", CartPole(), compare=CARTPOLE / "old.pt", rules=test_balances, episodes=200 * runs
    )
    new, old = (np.array([row.success for row in side.episodes], int) for side in (evaluation, evaluation.baseline))
    print(
        f"\nCartpole: new.pt {new.mean():.1%}, old.pt {old.mean():.1%}, correlation {np.corrcoef(new, old)[0, 1]:.2f}"
    )
    print(
        f"\n| gate, in {runs} runs of 200 | verdicts | mean episodes | simulated, in batches of 64 |\n|---|---|--:|--:|"
    )
    for what, changed, tolerance in (
        ("old.pt against new.pt", old - new, None),
        ("new.pt against old.pt", new - old, None),
        ("new.pt against old.pt, within 5 points", new - old, 0.05),
        ("new.pt against itself, within 5 points", new - new, 0.05),
    ):
        stops = [follow_pairs(run, 200, tolerance=tolerance) for run in changed.reshape(runs, 200).tolist()]
        episodes = np.array([stop.episodes for stop in stops])
        simulated = np.minimum(np.ceil(episodes / 64) * 64, 200)
        verdicts = ", ".join(sorted({stop.verdict for stop in stops}))
        print(f"| {what} | {verdicts} | {episodes.mean():.0f} | {simulated.mean():.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20_000, help="drawn runs for each row")
    arguments = parser.parse_args()
    passed = show_errors(arguments.runs) & show_detection(arguments.runs)
    show_planning()
    show_real_checkpoints(max(1, arguments.runs // 800))
    sys.exit(not passed)

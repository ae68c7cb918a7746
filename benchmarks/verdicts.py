"""How often a real loss is found, and how many episodes the gates take: `python benchmarks/verdicts.py`.

Outcomes are drawn, and given to the gates. The last table runs the example's real checkpoints. It exits with 1 if a
loss is found too seldom or too late.
"""

import argparse
import sys
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np

from pytest_policyeval import evaluate
from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats.paired.mcnemar import WORSE, p_at_most
from pytest_policyeval.stats.sample_size import episodes_for_tolerance
from pytest_policyeval.stats.sequential.evaluation import follow_pairs

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests" / "support"))
from drawn import alike, drawn, episodes_needed, judge, paired  # noqa: E402

CARTPOLE = ROOT / "examples" / "cartpole"
rng = np.random.default_rng(0)


def shares(old, new, correlation):
    """Of the episodes that improve, stay and regress."""
    both = old * new + correlation * np.sqrt(old * (1 - old) * new * (1 - new))
    return [new - both, 1 - old - new + 2 * both, old - both]


def counts(changed):
    return int((changed > 0).sum()), int((changed < 0).sum()), changed.size


@cache
def p_worse(wins, losses, n):
    return p_at_most(0.0, losses, wins, n)


def show_detection(runs):
    print("| drop | correlation | level | found: fixed, 100 | fixed, 200 | sequential, 200 | mean episodes |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    means = []
    for old, new, correlation, level in (
        (0.9, 0.8, 0.5, 0.05),
        (0.9, 0.8, 0.5, LEVEL),
        (0.9, 0.8, 0.0, LEVEL),
        (0.8, 0.6, 0.5, LEVEL),
    ):
        changes = rng.choice([1, 0, -1], size=(runs, 200), p=shares(old, new, correlation))
        stops = [follow_pairs(run, 200, level=level) for run in changes.tolist()]
        found = [np.mean([p_worse(*counts(run[:n])) <= level for run in changes]) for n in (100, 200)]
        found.append(np.mean([stop.verdict == WORSE for stop in stops]))
        means.append(np.mean([stop.episodes for stop in stops]))
        cells = " | ".join(f"{share:.0%}" for share in found)
        print(f"| {old:.0%} to {new:.0%} | {correlation} | {level} | {cells} | {means[-1]:.1f} |", flush=True)
    return means[0] <= 85


def show_suite_detection(runs):
    print(f"\n| 90% to 87% on 20 tasks of 100, {runs:,} runs | correlation | found | stopping early | mean episodes |")
    print("|---|--:|--:|--:|--:|")
    enough = True
    for kind, (correlation, least) in product(("independent", "shared", "shared, alike"), ((0.5, 0.95), (0, 0.7))):
        seeds = kind.partition(",")[0]
        found = {False: 0, True: 0}
        episodes = 0
        for _ in range(runs):
            sides = paired(rng, 0.87, 0.9, correlation, (20, 100))
            sides = alike(rng, sides) if "alike" in kind else sides
            for early_stop in found:
                suite = drawn(*sides, seeds=seeds, early_stop=early_stop)
                found[early_stop] += not judge(suite, lambda it: it.require_not_worse()).passed
            episodes += episodes_needed(suite)
        cells = " | ".join(f"{count / runs:.1%}" for count in found.values())
        print(f"| {kind} | {correlation} | {cells} | {episodes / runs:,.0f} |", flush=True)
        enough &= seeds == "shared" or min(found.values()) >= least * runs
    return enough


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
    passed = show_detection(arguments.runs) & show_suite_detection(arguments.runs // 10)
    show_planning()
    show_real_checkpoints(max(1, arguments.runs // 800))
    sys.exit(not passed)

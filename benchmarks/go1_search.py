"""The episodes to the Unitree Go1's first fall, for a search and for uniform draws.

It takes the same folder as go1.py, and runs one seed after another until the time is up.
"""

import argparse
import math
import time
import warnings
from contextlib import suppress
from itertools import count
from pathlib import Path
from statistics import median

from go1 import RARE_FALLS, Go1

from pytest_policyeval import PolicyEvalError, evaluate

# A run that has found nothing by now counts as never finding it.
BUDGET = 16_384
WAYS = {
    "uniform draws": {"episodes": BUDGET},
    "search, guided by the tilt": {"gates": [lambda run: run.search(budget=BUDGET, guide="upright").require_none()]},
}


class TiltingGo1(Go1):
    def signals(self, sim):
        return {"upright": sim.site("imu").xmat[:, 8]}


class Fell(Exception):
    """This ends a run at its first fall. A search would go on to shrink it."""


def first_fall(folder, seed, options):
    """Return the episodes up to and including the first fall. One process judges them in order."""
    judged = 0

    def stays_up(episode):
        nonlocal judged
        judged += 1
        episode.metric("upright", episode.trace["upright"].min(), better="higher")
        if not episode.survived:
            raise Fell

    options = {"episodes": 1, "conditions": RARE_FALLS, "seed": seed, "spot_check": False, "threads": 1} | options
    try:
        evaluate(folder / "go1_policy.onnx", TiltingGo1(folder), rules=[stays_up], **options)
    except PolicyEvalError as error:
        if not isinstance(error.__cause__, Fell):
            raise
        return judged
    return math.inf


def main(folder, minutes):
    found = {way: [] for way in WAYS}
    end = time.monotonic() + 60 * minutes
    # Ctrl-C still gives the table of the seeds that are complete.
    with suppress(KeyboardInterrupt):
        for seed in count():
            episodes = {way: first_fall(folder, seed, options) for way, options in WAYS.items()}
            print(f"seed {seed}: {episodes}", flush=True)
            for way, each in episodes.items():
                found[way].append(each)
            if time.monotonic() > end:
                break
    print(
        f"\n| episodes to a first fall | median | least | most | seeds with none in {BUDGET:,} |\n|---|--:|--:|--:|--:|"
    )
    for way, runs in found.items():
        cells = [f"{each:,.0f}" for each in (median(runs), min(runs), max(runs))]
        print(f"| {way} | {' | '.join(cells)} | {runs.count(math.inf)} of {len(runs)} |")
    uniform = found["uniform draws"]
    drawn = sum(min(each, BUDGET) for each in uniform)
    print(f"\n{sum(map(math.isfinite, uniform))} of {drawn:,} uniform episodes fell.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=60, help="no seed starts after this")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    main(arguments.folder, arguments.minutes)

"""Time and memory of conditions, sweeps, searches, cases and choosing, at a usual size and at ten times that.

The task takes one cheap step, so nearly all that is measured is this package's own work, reports included. Each run
has a process of its own. It needs Linux, and exits with 1 if anything grows faster than the job.
"""

import json
import os
import re
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from turns import print_head, print_row

from pytest_policyeval import evaluate, vary
from pytest_policyeval.base.memory import release_memory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from ramp import Constant, Ramp, climbs

# The machine's speed drifts between two runs.
_ROOM_FOR_NOISE = 1.33
# Less memory than this is lost in what the allocator keeps.
_LEAST_MEGABYTES = 5


class Cost(NamedTuple):
    # Of the processor.
    seconds: float
    # The peak, less what the process held before.
    megabytes: float
    job: int


def loads(count):
    return {f"load {number}": vary.Real(0, 0.1 / count) for number in range(count)}


def run(policy="strong.pt", episodes=256, **options):
    evaluate(policy, Ramp(0.0), rules=climbs, load=Constant, episodes=episodes, record=0, **{"out": "out"} | options)


def conditions(count):
    return {"conditions": loads(count)}


def sweep(values):
    return {"conditions": loads(5), "sweep": f"load 0=0:0.5:{values}", "compare": "strong.pt"}


def search(budget):
    return {"conditions": loads(5), "search": budget}


def cases(count):
    batch = {"number": 0, "width": 64, "row": 0, "rows": 64}
    entries = [
        {"name": f"case-{number}", "evaluation": "Ramp", "seeds": list(range(number, number + 16)), "batch": batch}
        for number in range(count)
    ]
    Path("cases.json").write_text(json.dumps({"cases_version": 1, "cases": entries}))
    return {"conditions": loads(5), "cases": "cases.json"}


def checkpoints(count):
    Path("run").mkdir()
    for step in range(count):
        Path(f"run/model_{step}.pt").write_text(str(0.3 + 0.2 * step / count))
    return "run"


def stored_baseline(episodes):
    return {"episodes": episodes, "compare": "stored/report.json"}


FEATURES = {
    "conditions": (5, conditions),
    "values of a sweep": (11, sweep),
    "a search's budget": (4096, search),
    "pinned cases": (20, cases),
    "checkpoints to select from": (32, lambda count: {"policy": None, "select": checkpoints(count)}),
    "checkpoints to bisect": (32, lambda count: {"policy": None, "bisect": checkpoints(count)}),
    "episodes of a stored baseline": (2000, stored_baseline),
}


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def forget_peak():
    """Bring the peak down to what is in use, so that the warm-up's does not hide a small run's."""
    release_memory()
    Path("/proc/self/clear_refs").write_text("5")


def enter(folder):
    os.chdir(folder)
    warnings.simplefilter("ignore")
    Path("strong.pt").write_text("1")


def store(folder, episodes):
    enter(folder)
    run(episodes=episodes, out="stored")


def measure(folder, feature, size):
    """Return what a run costs, after a small one has warmed up."""
    enter(folder)
    run(episodes=8, conditions=loads(1), compare="strong.pt")
    options = FEATURES[feature][1](size)
    forget_peak()
    memory, started = peak_megabytes(), time.process_time()
    run(threads=1, **options)
    seconds = time.process_time() - started
    # Halving takes more rounds with more checkpoints, so a selection's job is its episodes.
    selection = json.loads(Path("out/report.json").read_text())["selection"]
    return Cost(seconds, peak_megabytes() - memory, selection["episodes"] if selection else size)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measured(feature, size):
    with tempfile.TemporaryDirectory() as folder:
        if FEATURES[feature][1] is stored_baseline:
            in_new_process(store, folder, size)
        return in_new_process(measure, folder, feature, size)


def main():
    print_head("what grows", ["sizes", "times the job", "seconds", "times as long", "added memory, MB"])
    holds = True
    for feature, (size, _) in FEATURES.items():
        usual, large = measured(feature, size), measured(feature, 10 * size)
        job, slower = large.job / usual.job, large.seconds / usual.seconds
        seconds = f"{usual.seconds:.1f} and {large.seconds:.1f}"
        memory = f"{usual.megabytes:.0f} and {large.megabytes:.0f}"
        print_row(feature, [f"{size:,} and {10 * size:,}", f"{job:.1f}", seconds, f"{slower:.1f}", memory])
        larger = large.megabytes / max(usual.megabytes, _LEAST_MEGABYTES)
        holds &= max(slower, larger) <= _ROOM_FOR_NOISE * job
    return holds


if __name__ == "__main__":
    sys.exit(not main())

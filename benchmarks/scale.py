"""Time and peak memory of the demo's two checkpoints at 5,000 and at 50,000 episodes, with all reports."""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

CARTPOLE = Path(__file__).parents[1] / "examples" / "cartpole"


def seconds_and_bytes(episodes):
    with tempfile.TemporaryDirectory() as folder:
        flags = "--policy=new.pt", "--compare=old.pt", f"--episodes={episodes}", f"--policy-out={folder}"
        started = time.perf_counter()
        child = subprocess.Popen([sys.executable, "-m", "pytest", *flags], cwd=CARTPOLE, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        taken = time.perf_counter() - started
    assert status == 0, "the run failed"
    print(f"{episodes:,} episodes: {taken:.0f} s, {usage.ru_maxrss * 1024 / 1e6:,.0f} MB at most", flush=True)
    return taken, usage.ru_maxrss * 1024


def bytes_of_a_row():
    """Return the memory that one episode's result takes as Python objects."""
    sys.path.insert(0, str(CARTPOLE))
    from cartpole import CartPole
    from test_cartpole import test_balances

    from pytest_policyeval import evaluate

    rows = evaluate(CARTPOLE / "new.pt", CartPole(), rules=test_balances, episodes=256).episodes
    packed = pickle.dumps(list(rows))
    tracemalloc.start()
    held = pickle.loads(packed)
    return tracemalloc.get_traced_memory()[0] / len(held)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=50_000)
    many = parser.parse_args().episodes
    (before, few_bytes), (large, many_bytes), (after, _) = map(seconds_and_bytes, (many // 10, many, many // 10))
    print(f"Ten times the episodes take {2 * large / (before + after):.1f} times as long.")
    # Each episode has a row for each of the two checkpoints.
    growth = (many_bytes - few_bytes) / (2 * (many - many // 10))
    print(f"The peak grows by {growth:,.0f} bytes for each row, and a row is {bytes_of_a_row():,.0f} bytes.")

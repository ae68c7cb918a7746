"""Time and peak memory of the demo's two checkpoints at 10,000 and at 100,000 episodes, with all reports."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CARTPOLE = Path(__file__).parents[1] / "examples" / "cartpole"


def seconds(episodes):
    with tempfile.TemporaryDirectory() as folder:
        flags = "--policy=new.pt", "--compare=old.pt", f"--episodes={episodes}", f"--policy-out={folder}"
        started = time.perf_counter()
        child = subprocess.Popen([sys.executable, "-m", "pytest", *flags], cwd=CARTPOLE, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        taken = time.perf_counter() - started
    assert status == 0, "the run failed"
    print(f"{episodes:,} episodes: {taken:.0f} s, {usage.ru_maxrss * 1024 / 1e6:,.0f} MB at most", flush=True)
    return taken


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    many = parser.parse_args().episodes
    before, large, after = map(seconds, (many // 10, many, many // 10))
    print(f"Ten times the episodes take {2 * large / (before + after):.1f} times as long.")

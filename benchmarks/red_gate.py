"""What recordings add to a run whose gate fails: `python benchmarks/red_gate.py [GO1_FOLDER]`.

It times whole commands, in turns with and without `--policy-record=0`. The folder is the one that go1.py takes. It
exits with 1 if the cartpole's run misses one of the limits below.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

BENCHMARKS = Path(__file__).resolve().parent
MOST_TIMES_AS_LONG = 1.6
MOST_MEGABYTES = 3
GO1_TEST = """
import pathlib, pytest
from go1 import Go1
from pytest_policyeval import vary

conditions = {{"push": vary.Push("trunk", 0, 400)}}
pytestmark = pytest.mark.policyeval(task=Go1(pathlib.Path({folder!r})), conditions=conditions)

@pytest.mark.success_rule
def test_stays_up(episode):
    assert episode.survived
"""


def seconds_of(folder, flags):
    start = time.perf_counter()
    variables = {**os.environ, "PYTHONPATH": str(BENCHMARKS)}
    done = subprocess.run([sys.executable, "-m", "pytest", *flags], cwd=folder, env=variables, capture_output=True)
    if done.returncode != 1:
        sys.exit(f"The gate did not fail:\n{done.stdout.decode()}")
    return time.perf_counter() - start


def measure(name, folder, flags, runs):
    pairs = [(seconds_of(folder, [*flags, "--policy-record=0"]), seconds_of(folder, flags)) for _ in range(runs)]
    ratio = median(recorded / plain for plain, recorded in pairs)
    megabytes = (folder / "policyeval-results" / "report.html").stat().st_size / 1e6
    print(f"| {name} | {ratio:.2f} | {megabytes:.1f} MB |", flush=True)
    return ratio <= MOST_TIMES_AS_LONG and megabytes < MOST_MEGABYTES


def main(go1, runs):
    print("| 300 episodes | times as long as with `--policy-record=0` | report.html |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        folder = shutil.copytree(BENCHMARKS.parent / "examples" / "cartpole", Path(name, "cartpole"))
        held = measure("cartpole", folder, ["--policy=old.pt", "--compare=new.pt", "--episodes=300"], runs)
        if go1 is not None:
            folder = Path(name, "go1")
            folder.mkdir()
            (folder / "test_go1.py").write_text(GO1_TEST.format(folder=str(go1.resolve())))
            flags = [f"--policy={go1.resolve() / 'go1_policy.onnx'}", "--episodes=300", "--require-success=0.99"]
            measure("Go1", folder, flags, runs)
    return held


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("go1", type=Path, nargs="?")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    sys.exit(not main(arguments.go1, arguments.runs))

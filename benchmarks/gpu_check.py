"""Runs the doctor, the CUDA tests and the GPU benchmark within ten minutes, and writes all that they print to a file.

It exits with 1 if a part fails or runs out of time. Most of a first run goes on compiling kernels. Warp keeps
those, so a second run gets further.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

from pytest_policyeval.rollout.job import available_cores

ROOT = Path(__file__).parents[1]
_SECONDS = 580
_MOST_WORKERS = 6


class Part(NamedTuple):
    title: str
    command: list[str]
    # The seconds after the start by which it must have ended.
    deadline: float


def parts_for(device):
    workers = f"-n{min(available_cores(), _MOST_WORKERS)}"
    tests, sizes = ["-m", "gpu and not slow"], []
    if device == "cpu":
        tests, sizes = ["tests/tasks/test_warp_steps.py"], ["--batch=4", "--steps=10"]
    return [
        Part("policyeval doctor", [str(Path(sys.executable).with_name("policyeval")), "doctor"], 120),
        Part("Tests", [sys.executable, "-m", "pytest", "-q", "--tb=short", workers, *tests], 360),
        Part("Benchmark", [sys.executable, "benchmarks/gpu.py", f"--device={device}", *sizes], _SECONDS),
    ]


def run(part, file, started):
    """Run a part with its output in the file, and return how it ended."""
    child = subprocess.Popen(part.command, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT, start_new_session=True)
    try:
        code = child.wait(started + part.deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return "OUT OF TIME"
    finally:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
    return "passed" if code == 0 else f"FAILED with exit code {code}"


def main(device, out):
    started = time.monotonic()
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU, so nothing was checked. policyeval doctor says why.")
    out.parent.mkdir(parents=True, exist_ok=True)
    endings = []
    with out.open("w", buffering=1) as file:
        for part in parts_for(device):
            print(f"===== {part.title}, on {device}", file=file)
            endings.append(run(part, file, started))
            for stream in (file, sys.stdout):
                print(f"{part.title}: {endings[-1]}, {time.monotonic() - started:.0f} s from the start", file=stream)
    print(f"The figures are in {out}.")
    return int(set(endings) != {"passed"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries this without a GPU")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check.txt")
    arguments = parser.parse_args()
    sys.exit(main(arguments.device, arguments.out))

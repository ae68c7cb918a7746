"""What the plugin adds to a pytest run that does not use it."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

VARIABLES = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


def compare(what, folder, rounds, first, second):
    def seconds(arguments):
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "pytest", *arguments], cwd=folder, env=VARIABLES, check=True, capture_output=True
        )
        return time.perf_counter() - started

    # The first pair compiles byte code.
    pairs = [(seconds(first), seconds(second)) for _ in range(rounds + 1)][1:]
    added, without = statistics.median(a - b for a, b in pairs), statistics.median(b for _, b in pairs)
    print(f"{what} adds {added * 1000:,.0f} ms to {without * 1000:,.0f} ms (median of {rounds} interleaved pairs)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_plain.py").write_text("def test_plain(): pass\n")
        compare("The unused plugin", folder, 30, [], ["-p", "no:policyeval"])

"""A reader that stops early, such as head, changes no exit code."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import environment
from toys import Slider

from pytest_policyeval import evaluate


def forward(episode):
    episode.check("forward", episode.final["v"] > 0)


@pytest.mark.parametrize(("new", "old", "code"), [("bad", "good", 1), ("good", "bad", 0)])
def test_compare_keeps_its_verdict_when_its_reader_has_gone(tmp_path, new, old, code):
    policies = {"good": lambda o: abs(o[:, :1]), "bad": lambda o: -abs(o[:, :1])}
    for name, policy in policies.items():
        evaluate(policy, Slider(), rules=[forward], episodes=20, out=tmp_path / name, record=0)
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    words = [Path(sys.executable).with_name("policyeval"), "compare", new, old, "--fail-if-worse"]
    with open(writing_end, "w") as pipe:
        done = subprocess.run(words, cwd=tmp_path, env=environment(), stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (code, "")

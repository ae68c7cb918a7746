"""The recipes of docs/simulators.md, for the tests that run them against the real libraries."""

import re

from harness import ROOT

PAGE = ROOT / "docs" / "simulators.md"


def recipe(heading, *changes):
    """The first block of Python under a heading. Each change is a text of it, and what to put in its place."""
    _, section = PAGE.read_text().split(f"\n## {heading}\n")
    source = re.search(r"^```python\n(.*?)^```", section, re.S | re.M)[1]
    for old, new in changes:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def outcomes(rows):
    """Success, steps and return, for rows of episodes.csv."""
    return [(row["success"] == "true", int(row["steps"]), float(row["total_reward"])) for row in rows]

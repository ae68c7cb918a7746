"""The recipes of docs/simulators.md, for the tests that run them against the real libraries."""

import re

from harness import ROOT

PAGE = ROOT / "docs" / "simulators.md"


def block(heading, language="python", title=None):
    """The title, if any, and the text of the first such block under a heading."""
    _, section = PAGE.read_text().split(f"\n## {heading}\n")
    blocks = re.findall(rf'^```{language}(?: title="(.*?)")?\n(.*?)^```', section, re.S | re.M)
    return next(each for each in blocks if title in (None, each[0]))


def recipe(heading, *changes, title=None):
    """The Python under a heading. Each change is a text of it, and what to put in its place."""
    _, source = block(heading, title=title)
    for old, new in changes:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def outcomes(rows):
    """Success, steps and return, for rows of episodes.csv."""
    return [(row["success"] == "true", int(row["steps"]), float(row["total_reward"])) for row in rows]

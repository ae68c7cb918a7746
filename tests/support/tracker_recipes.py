"""The recipes of docs/trackers.md, for the tests that run them against the real libraries."""

import re
from typing import NamedTuple

from harness import ROOT

PAGE = ROOT / "docs" / "trackers.md"
TRACKERS = ("TensorBoard", "MLflow", "Weights & Biases")


class Recipes(NamedTuple):
    training: str
    conftest: str
    mlflow_names: str


def _files(heading):
    """Each block under a heading, by the file name in its first line."""
    section = PAGE.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return {name: code for code, name in re.findall(r"^```python\n(# (\S+)\n.*?)^```", section, re.S | re.M)}


def recipes_of(tracker):
    files = _files(tracker)
    conftest = _files("From pytest")["conftest.py"] + "\n\n" + files["conftest.py"]
    return Recipes(files["train.py"], conftest, files.get("mlflow_names.py", ""))

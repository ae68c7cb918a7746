"""Reads the recipes of mjlab and Isaac Lab from their page of the docs."""

import re

from harness import ROOT

PAGE = ROOT / "docs" / "simulators-vector.md"


def recipe(section, title):
    """The block of Python with this title, in the section with this heading."""
    text = PAGE.read_text().partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    (block,) = re.findall(rf'^```python title="{re.escape(title)}"\n(.*?)^```', text, re.S | re.M)
    return block

"""The pages of the docs, and the examples that they show."""

from harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = [
    ROOT / "docs" / "tutorial" / f"{name}.md"
    for name in ("first-evaluation", "your-own-task", "comparing-checkpoints", "finding-the-cause", "gating-in-ci")
]
# Each of these last parts starts afresh, in examples/locomotion.
WALKING_TUTORIAL = ROOT / "docs" / "tutorial" / "where-it-stops-working.md"
SEARCH_TUTORIAL = ROOT / "docs" / "tutorial" / "finding-a-rare-fall.md"
EXAMPLES = [
    ("README.md", "cartpole/test_cartpole.py"),
    ("docs/writing-evaluations.md", "gymnasium/test_gym_cartpole.py"),
    ("docs/tutorial/where-it-stops-working.md", "locomotion/test_walking.py"),
    ("docs/tutorial/finding-a-rare-fall.md", "locomotion/test_falls.py"),
    ("docs/tutorial/finding-a-rare-fall.md", "locomotion/stance.py"),
    ("docs/safety.md", "reach_avoid/test_reach_avoid.py"),
    ("docs/recipes.md", "metaworld/test_metaworld.py"),
    ("docs/recipes.md", "fetch/test_fetch.py"),
]

"""Each example that is a MujocoTask, run as a user would on both engines, with Warp's own compiler settings."""

import shutil

import pytest
from harness import ROOT
from mcap.reader import make_reader
from warp_toys import DEVICES

pytest.importorskip("mujoco_warp")
pytestmark = pytest.mark.slow

EXAMPLES = {
    "cartpole": ("--policy=new.pt", "--compare=old.pt", "--episodes=2000", "--policy-batch=2000"),
    "locomotion": ("--policy=robust.pt", "--episodes=32", "--policy-batch=32", "-k", "together", "test_walking.py"),
    "navigation": ("--policy-batch=50",),
    "pushing": ("--policy-batch=50",),
    "reach_avoid": ("--policy-batch=400",),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_gives_what_it_does_on_the_cpu_engine(example, device, project):
    shutil.copytree(ROOT / "examples" / example, project.path, dirs_exist_ok=True)
    assert project.run(*EXAMPLES[example]).code == 0
    expected, expected_rows = project.report()["evaluations"], project.rows()
    flags = ("--policy-engine=warp", f"--policy-device={device}", "--policy-record=1")
    assert project.start(*EXAMPLES[example], *flags).wait(1800).code == 0

    for ours, theirs in zip(project.report()["evaluations"], expected, strict=True):
        assert ours["tested"]["engine"] == f"mujoco_warp ({device})"
        kinds = [[notice["kind"] for notice in each["notices"]] for each in (ours, theirs)]
        assert kinds[0] == ["not repeatable"] * (device == "cuda") + kinds[1]
        for side in filter(theirs.get, ("result", "baseline")):
            assert theirs[side]["low"] <= ours[side]["rate"] <= theirs[side]["high"]
            assert (ours[side]["problems"], ours[side]["metrics"].keys()) == (0, theirs[side]["metrics"].keys())

    rows = project.rows()
    alike = sum(ours["success"] == theirs["success"] for ours, theirs in zip(rows, expected_rows, strict=True))
    print(f"{alike} of {len(rows)} verdicts are alike")
    assert alike >= 0.95 * len(rows)
    recorded = [row for row in rows if row["recording"].endswith(".mcap")]
    assert len(recorded) >= len(expected)
    for row in recorded:
        with open(project.results / row["recording"], "rb") as file:
            schemas = [schema.name for schema, _, _ in make_reader(file).iter_messages()]
        assert schemas.count("foxglove.FrameTransforms") == int(row["steps"]) + 1

"""The warp engine's deterministic mode, its default batch, and its messages about the device."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import mujoco
import pytest
import torch
from harness import ROOT, slow
from warp_toys import QUICK_COMPILING, Measured, Yard, push, variant, yard

from pytest_policyeval import PolicyEvalError, evaluate
from pytest_policyeval.arrays import devices
from pytest_policyeval.tasks.defaults import gpu_batch

wp = pytest.importorskip("warp")
mjw = pytest.importorskip("mujoco_warp")
from pytest_policyeval.tasks.mujoco.warp import driver, memory, runtime  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*simulated on a GPU")
GIB = 2**30


def chain(links):
    """A robot with this many joints in a row, which lies on the floor."""
    body = '<body pos="0.1 0 0"><joint axis="0 1 0"/><geom size="0.04"/>'
    bodies = body * links + "</body>" * links
    return mujoco.MjSpec.from_string(
        f'<mujoco><worldbody><geom type="plane" size="9 9 1"/>{bodies}</worldbody></mujoco>'
    )


def footprint(model, deterministic):
    runtime.start_warp()
    return memory.Footprint(model.compile(), deterministic)


@pytest.mark.parametrize(
    ("links", "asked", "ran"), [(32, "auto", True), (33, "auto", False), (33, "on", True), (32, "off", False)]
)
def test_auto_leaves_deterministic_mode_off_where_warp_is_sparse(links, asked, ran):
    assert footprint(chain(links), asked).deterministic is ran


@pytest.mark.parametrize(("asked", "ran"), [("auto", True), slow(False, False)])
def test_the_report_names_the_mode_that_warp_was_given(asked, ran, warp, monkeypatch):
    given, step = set(), mjw.step
    monkeypatch.setattr(mjw, "step", lambda model, data: given.add(model.opt.deterministic) or step(model, data))
    evaluate(push, Yard(), episodes=4, batch=4, warp_deterministic=asked, out="out", record=0, **warp)
    assert given == {mjw.DeterminismType.ALL if ran else mjw.DeterminismType.NONE}
    assert json.loads(Path("out/report.json").read_text())["evaluations"][0]["tested"]["warp_deterministic"] is ran
    assert f"deterministic mode {'on' if ran else 'off'}" in Path("out/report.html").read_text()


def test_a_mode_that_does_not_exist_is_refused():
    with pytest.raises(PolicyEvalError, match="warp_deterministic must be auto, on or off, not 'yes'"):
        evaluate("noop", Yard(), warp_deterministic="yes")


@pytest.mark.gpu
def test_deterministic_mode_repeats_on_a_gpu():
    def digests():
        rows = evaluate(push, Measured(), episodes=512, engine="warp", device="cuda", warp_deterministic=True).episodes
        return [row.digest for row in rows]

    assert digests() == digests()


@pytest.mark.parametrize(
    ("episodes", "width"), [(1, 64), (64, 64), (100, 128), (1024, 1024), (1025, 2048), (10**6, 4096)]
)
def test_the_default_batch_holds_the_episodes(episodes, width, monkeypatch):
    monkeypatch.setattr(devices, "gpu_memory", lambda device: 24 * GIB)
    assert gpu_batch({"yard": Yard()}, episodes, None, "auto") == width


def test_the_default_batch_narrows_for_the_largest_task_for_deterministic_mode_and_for_long_episodes(monkeypatch):
    def width(task, deterministic, gib):
        monkeypatch.setattr(devices, "gpu_memory", lambda device: gib * GIB)
        return gpu_batch({"yard": Yard(), "other": task}, 10**6, None, deterministic)

    snake = variant(model=chain(40))
    assert width(snake, "on", 8) < width(snake, "on", 80) < width(snake, "auto", 80) == 4096
    # 2 GiB of traces, at 1 KiB for each of 2,000 steps.
    assert width(variant(time_limit=20), "auto", 80) == 1024


def test_there_is_no_gpu_batch_without_a_gpu_or_a_model(monkeypatch):
    assert gpu_batch({"yard": Yard()}, 1000, "cpu", "auto") is None
    monkeypatch.setattr(devices, "gpu_memory", lambda device: 24 * GIB)
    assert gpu_batch({"yard": Yard(), "from a fixture": object()}, 1000, None, "auto") is None


def test_a_device_name_stands_for_its_smallest_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda card: SimpleNamespace(total_memory=[80, 24][card]))
    assert [devices.gpu_memory(name) for name in (None, "cuda", "cuda:0", "cuda:2", "cpu")] == [24, 24, 80, None, None]


def test_the_estimate_covers_what_warp_allocates(warp):
    with wp.ScopedMemoryTracker(print=False):
        evaluate(push, variant(Measured, time_limit=0.02), episodes=256, batch=256, spot_check=False, **warp)
        peak = wp._src.context.runtime.core.wp_alloc_tracker_get_peak_bytes()
    estimate = 256 * footprint(yard(), "off" if warp["device"] == "cpu" else "auto").row_bytes
    assert estimate / 8 < peak < estimate


def test_evaluate_takes_the_gpu_batch_unless_one_is_given(warp, monkeypatch):
    monkeypatch.setattr(devices, "gpu_memory", lambda device: 24 * GIB)
    widths = []
    task = variant(time_limit=0.01, reward=lambda self, sim: widths.append(sim.batch) or 0)
    for options in ({}, {"batch": 64}):
        evaluate(push, task, episodes=65, spot_check=False, **options, **warp)
    assert widths == [128, 64, 64]


@pytest.mark.slow
def test_workers_with_different_gpus_share_a_width_which_replays_name(project, warp):
    shutil.copy(ROOT / "tests/support/warp_toys.py", project.path)
    project.write(
        "test_it.py",
        f"""
        import os

        import pytest
        import warp
        from warp_toys import Yard

        from pytest_policyeval.arrays import devices

        vars(warp.config).update({QUICK_COMPILING})
        devices.gpu_memory = lambda device: 2**25 if os.environ["PYTEST_XDIST_WORKER"] == "gw0" else 2**35
        pytestmark = pytest.mark.policyeval(task=Yard(), policy="noop", episodes=200)

        @pytest.mark.success_rule
        def test_never(episode):
            assert False
        """,
    )
    flags = ("--policy-engine=warp", f"--policy-device={warp['device']}", "--policy-warp-deterministic=off")
    outcome = project.run("-n2", *flags, "--policy-record=0", "--require-success=0.5")
    tested = project.evaluation()["tested"]
    assert (outcome.code, tested["warp_deterministic"]) == (1, False)
    assert tested["batch"] in (128, 256)
    assert {f"--policy-batch={tested['batch']}", *flags} <= set(outcome.commands()[0])


@pytest.mark.parametrize(
    ("deterministic", "cure"), [("auto", "Lower --policy-batch"), ("on", "give --policy-warp-deterministic=off")]
)
def test_too_little_memory_is_an_error_with_the_cure(deterministic, cure, monkeypatch):
    runtime.start_warp()
    native = wp._src.context.runtime.core
    allocate = native.wp_alloc_host
    monkeypatch.setattr(native, "wp_alloc_host", lambda size, tag: allocate(size, tag) if size < 2**22 else None)
    options = {"engine": "warp", "device": "cpu", "warp_deterministic": deterministic}
    with pytest.raises(PolicyEvalError, match=f"too little memory for a batch of 4,096.*GiB.*{cure}.*Failed to alloc"):
        evaluate("noop", variant(model=chain(40), action_size=1, act=print), episodes=1, batch=4096, **options)


@pytest.mark.parametrize(
    ("driver_version", "toolkit", "message"),
    [
        ((12, 8), (13, 4), r"for CUDA 12\.8, .* needs 13\.0 .* to R580 or later, or install the \+cu12 wheel"),
        ((12, 2), (13, 4), r"for CUDA 12\.2, .* to R580 or later\.$"),
        ((12, 2), (12, 9), r"needs 12\.4 .* to R550 or later\.$"),
        ((13, 0), None, "this build of Warp has no CUDA"),
    ],
)
def test_an_old_driver_is_named_with_the_cure(driver_version, toolkit, message, monkeypatch):
    monkeypatch.setattr(wp, "get_cuda_driver_version", lambda: driver_version)
    monkeypatch.setattr(wp, "get_cuda_toolkit_version", lambda: toolkit)
    with pytest.raises(PolicyEvalError, match=message):
        driver.refuse_unusable_gpu(torch.device("cuda", 0))


def test_a_gpu_that_torch_cannot_use_is_noticed(warp, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(wp, "get_cuda_driver_version", lambda: (12, 2))
    with pytest.warns(UserWarning, match=r"ran on Warp's CPU device.* driver is for CUDA 12\.2"):
        evaluate(push, Yard(), episodes=4, batch=4, engine="warp")

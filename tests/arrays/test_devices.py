"""What is decided about GPUs, which needs none: how workers share them, and what the report says of one."""

import json
from pathlib import Path

import pytest
import torch
from toys import Slider

from pytest_policyeval import evaluate
from pytest_policyeval.arrays.devices import cuda_index, take_own_gpu
from pytest_policyeval.rollout import runner
from pytest_policyeval.tasks.mujoco.cpu.simulation import CpuSimulation


@pytest.fixture
def taken(monkeypatch):
    """Each choice among three GPUs. The first is the user's own."""
    choices = [2]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", choices.append)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: choices[-1])
    return choices


@pytest.mark.parametrize("asked", [None, "cuda"])
def test_workers_take_the_gpus_in_turn(asked, taken):
    found = []
    for worker in ("gw0", "gw1", "gw2", "gw3", "gw10"):
        take_own_gpu(worker, asked)
        found.append(cuda_index("cuda"))
    assert found == [0, 1, 2, 0, 1]
    assert cuda_index("cuda:0") == 0


@pytest.mark.parametrize(("worker", "asked"), [(None, None), ("gw1", "cpu"), ("gw1", "cuda:0")])
def test_a_serial_run_and_a_named_device_leave_the_choice_alone(worker, asked, taken):
    take_own_gpu(worker, asked)
    assert taken == [2]


@pytest.mark.slow
def test_xdist_workers_each_take_a_gpu(project):
    project.write(
        "test_it.py",
        """
        import os
        import time
        from pathlib import Path

        import pytest
        import torch
        from toys import Slider

        torch.cuda.device_count = lambda: 2
        torch.cuda.set_device = lambda index: Path(f"took-{os.environ['PYTEST_XDIST_WORKER']}-{index}").touch()

        def waits_for_the_other_worker(observation):
            while len(list(Path().glob("took-*"))) < 2:
                time.sleep(0.1)
            return observation[:, :1]

        pytestmark = pytest.mark.policyeval(task=Slider(), policy=waits_for_the_other_worker, episodes=8, batch=4)

        @pytest.mark.success_rule
        def test_lasts(episode):
            episode.check("lasted", episode.survived)
        """,
    )
    assert project.run("-n2", "--policy-timeout=120").code == 0
    assert sorted(path.name for path in project.path.glob("took-*")) == ["took-gw0-0", "took-gw1-1"]


@pytest.mark.filterwarnings("ignore:The task was simulated on a GPU")
@pytest.mark.parametrize(("device", "kinds"), [("cuda:1", ["not repeatable"]), ("cpu", [])])
def test_the_report_says_that_a_gpu_voids_repeatability(device, kinds, monkeypatch):
    def back_on_the_host(task, options, real=runner.open_simulation):
        with monkeypatch.context() as patch:
            patch.setattr(CpuSimulation, "device", device)
            simulation = real(task, options)
        simulation.device = None
        return simulation

    monkeypatch.setattr(runner, "open_simulation", back_on_the_host)
    evaluate("noop", Slider(), episodes=2, batch=2, out="out")
    (report,) = Path("out").rglob("report.json")
    assert [each["kind"] for each in json.loads(report.read_text())["evaluations"][0]["notices"]] == kinds

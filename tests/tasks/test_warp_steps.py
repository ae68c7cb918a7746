"""What a step of the warp engine asks of its device, and what its batches share."""

import gc
import weakref

import pytest
import torch
from warp_toys import Busy, Measured, Yard, cartpole, linear, push, read

from pytest_policyeval import evaluate
from pytest_policyeval.rollout.batch.device import SYNC_EVERY

pytest.importorskip("warp")
from device_work import DeviceWork

pytestmark = pytest.mark.filterwarnings("ignore:.*(simulation problem|distinct episode|acted alike|simulated on a GPU)")


def test_a_cartpole_step_launches_little_and_reads_nothing(warp, monkeypatch):
    class Counted(cartpole()):
        time_limit = 0.8

        def act(self, sim, action):
            work.step = sim.step + 1
            super().act(sim, action)

    work = DeviceWork(monkeypatch)
    with work:
        evaluate(linear(0.3, 4.5, 0.5, 1.0), Counted(), episodes=8, batch=8, spot_check=False, **warp)
    ordinary, synchronised = 20, 2 * SYNC_EVERY
    # The task's methods and the policy are among the operators.
    assert 12 < work.operators[ordinary] <= 52
    # Two substeps, one graph that holds idle rows still, and two that save ended ones.
    assert work.graph_launches[ordinary] == 5
    assert (work.waits[ordinary], work.waits[synchronised]) == (0, 1)


def test_later_batches_capture_no_graph(warp, monkeypatch):
    work = DeviceWork(monkeypatch)
    captured = []
    for episodes in (4, 16):
        work.captures.clear()
        evaluate(push, Measured(), compare=push, episodes=episodes, batch=4, spot_check=episodes > 4, **warp)
        captured.append(work.captures.total())
    assert 0 < captured[0] == captured[1]


class Messy(Measured):
    """The episodes of the first batch change all that they can, and one diverges."""

    def reset(self, sim):
        super().reset(sim)
        if sim.seeds[0] == 0:
            sim.geom("floor").pos[:, 2] = -0.05
            sim.dof_damping[:] = 3
            sim.opt.gravity[:, 0] = 2
            sim.mocap_pos[:] = 1
            sim.xfrc_applied[:] = 0.3
            sim.qvel[0] = 1e12


@pytest.mark.parametrize("batch", [1, 4])
def test_a_batch_is_as_it_would_be_with_none_before_it(batch, warp):
    def later_rows(task):
        rows = evaluate(push, task, episodes=2 * batch, batch=batch, spot_check=False, **warp).episodes
        return rows[0].problem, [(row.start, row.digest, row.metrics) for row in rows[batch:]]

    (problem, after_mess), (no_problem, expected) = later_rows(Messy()), later_rows(Measured())
    assert (problem, no_problem) == ("MuJoCo met a huge or non-finite velocity", None)
    assert after_mess == expected


def test_an_episode_that_a_rule_keeps_still_has_its_own_state_after_later_batches(warp):
    episodes = read(Measured(), lambda episode: episode, episodes=8, **warp)
    for episode in episodes:
        assert episode.mj_data.qpos.tolist() == episode.final["qpos"].tolist()
    assert len({episode.mj_data.qpos[0] for episode in episodes}) == 8


def test_an_engine_is_freed_before_the_next_and_the_worlds_at_the_end_without_a_collection(warp, monkeypatch):
    from pytest_policyeval.tasks.mujoco.warp.engine import WarpEngine

    engines, worlds, alive, build = [], [], [], WarpEngine.__init__

    def watched(self, *arguments):
        alive.append(sum(each() is not None for each in engines))
        build(self, *arguments)
        engines.append(weakref.ref(self))
        worlds.append(weakref.ref(self._warp_data.qpos))

    monkeypatch.setattr(WarpEngine, "__init__", watched)
    gc.disable()
    try:
        evaluate("noop", Measured(), episodes=12, batch=4, spot_check=False, **warp)
        assert alive == [0, 0, 0]
        assert [each() for each in worlds] == [None] * 3
    finally:
        gc.enable()


def test_the_metrics_for_hardware_are_the_cpu_engines_and_wait_for_nothing(warp, monkeypatch):
    class Arm(Yard):
        robot, time_limit = "arm", 0.2

        def act(self, sim, action):
            work.step = sim.step + 1
            sim.ctrl[:] = 3 * action

    def metrics(**options):
        return read(Arm(), lambda episode: dict(episode.metrics), linear(-1.0, -0.1), hardware=True, **options)

    work = DeviceWork(monkeypatch)
    expected = metrics()
    assert max(each["max_torque_ratio"] for each in expected) > 1
    # This sums up the readings after every second action.
    monkeypatch.setattr("pytest_policyeval.tasks.mujoco.hardware.meter._READINGS_AT_ONCE", 16)
    work.step = 0
    with work:
        assert metrics(spot_check=False, **warp) == [pytest.approx(each, rel=1e-3) for each in expected]
    assert work.waits.keys() == {0, 1, SYNC_EVERY, 20}


def test_an_ordinary_step_waits_for_the_device_only_where_the_task_makes_it(warp, monkeypatch):
    work = DeviceWork(monkeypatch)
    peeks = {
        5: lambda qpos: qpos[qpos > 0],
        6: lambda qpos: bool(qpos[0, 0]),
        7: lambda qpos: torch.asarray(1.0, device=qpos.device),
    }

    class Peeks(Busy):
        def act(self, sim, action):
            work.step = sim.step + 1
            super().act(sim, action)

        def reward(self, sim):
            if sim.step in peeks:
                peeks[sim.step](sim.qpos)
            return super().reward(sim)

    with work:
        evaluate(linear(-1.0, -0.1), Peeks(), adversary=linear(0.1, 0.1), episodes=4, batch=4, **warp)
    # Before the run, two steps try whether the task takes notice of an adversary.
    assert work.waits.keys() == {0, 1, 2, SYNC_EVERY, 2 * SYNC_EVERY, 40, *peeks}


@pytest.mark.gpu
def test_an_ordinary_step_does_not_synchronise_cuda():
    class Strict(Busy):
        def act(self, sim, action):
            torch.cuda.set_sync_debug_mode("error" if 2 < sim.step + 1 < SYNC_EVERY else "default")
            super().act(sim, action)

    players = {"policy": linear(-1.0, -0.1), "adversary": linear(0.1, 0.1)}
    try:
        rows = evaluate(task=Strict(), **players, episodes=4, batch=4, engine="warp", device="cuda").episodes
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert max(row.steps for row in rows) == 40

"""Real workers: each episode is simulated once, and no schedule changes a byte."""

import pytest
from harness import slow
from toys import RULE

GATES = """
def test_good_enough(evaluation):
    evaluation.require_success(0.8)

class TestAgainstBaseline:
    def test_no_regression(self, evaluation):
        evaluation.require_not_worse()
"""
SHUFFLE = """
import os, random

def pytest_collection_modifyitems(items):
    if "SHUFFLE" in os.environ:
        random.Random(1).shuffle(items)
"""


@pytest.mark.parametrize(
    "mode", ["no", "load", "each", *map(slow, ["loadscope", "loadfile", "loadgroup", "worksteal"])]
)
def test_every_batch_is_simulated_once(project, mode):
    project.write("test_eval.py", RULE, GATES)
    workers = () if mode == "no" else ("-n", "2", "--dist", mode)
    flags = "--policy=toys:solves_87", "--compare=toys:solves_70", "--policy-batch=10", "--require-success=0.8"
    assert project.run(*flags, *workers, BATCH_LOG="batches").code == 0
    batches = [line.split()[:2] for line in (project.path / "batches").read_text().splitlines()]
    assert sorted((int(side), int(first)) for side, first in batches) == [
        (s, f) for s in (70, 87) for f in range(0, 100, 10)
    ]
    evaluation = project.evaluation()
    assert (evaluation["result"]["succeeded"], evaluation["baseline"]["succeeded"], len(evaluation["gates"])) == (
        87,
        70,
        3,
    )


def test_a_worker_with_no_items_takes_batches_with_the_fixtures_that_they_need(project):
    project.write(
        "test_eval.py",
        """
        import os, pathlib, time, pytest
        from toys import Slider
        from pytest_policyeval import from_fixture

        class NeedsBoth(Slider):
            def reset(self, sim):
                super().reset(sim)
                pathlib.Path(os.environ["PYTEST_XDIST_WORKER"]).touch()
                while len(list(pathlib.Path().glob("gw?"))) < 2:
                    time.sleep(0.01)

        @pytest.fixture(scope="module")
        def task():
            return NeedsBoth()

        @pytest.mark.policyeval(task=from_fixture("task"), batch=50)
        class TestIt:
            @classmethod
            def setup_class(cls):
                cls.ready = True

            @pytest.mark.success_rule
            def test_lasts(self, episode):
                assert episode.survived and self.ready
        """,
    )
    assert project.run("--policy=noop", "-n", "2", "--dist=loadfile", "--policy-timeout=60").code == 0
    assert project.evaluation()["result"]["succeeded"] == 100


@pytest.mark.slow
def test_half_cheetah_gives_the_same_bytes_under_any_schedule(project):
    project.write("conftest.py", SHUFFLE)
    project.write(
        "test_eval.py",
        """
        import pathlib, gymnasium, pytest, torch
        from pytest_policyeval import GymTask, MujocoTask

        class Cheetah(MujocoTask):
            model = pathlib.Path(gymnasium.__file__).parent / "envs/mujoco/assets/half_cheetah.xml"
            substeps, time_limit = 5, 15

            def reset(self, sim):
                sim.qpos += sim.rng.uniform(-0.1, 0.1, 9)

            def observe(self, sim):
                return sim.xp.concat([sim.qpos[:, 1:], sim.qvel], axis=1)

            def reward(self, sim):
                return sim.qvel[:, 0]

        tasks = {"batched": Cheetah(), "gym": GymTask("HalfCheetah-v5", max_steps=300)}
        pytestmark = pytest.mark.policyeval(task=tasks, episodes=14, batch=5, load=lambda file: load(file))

        def network():
            L, T = torch.nn.Linear, torch.nn.Tanh
            return torch.nn.Sequential(L(17, 64), T(), L(64, 64), T(), L(64, 6))

        def load(file):
            policy = network()
            policy.load_state_dict(file.state_dict())
            return policy

        @pytest.mark.success_rule
        def test_runs(episode):
            episode.check("forward", episode.total_reward > 0)
        """,
    )
    import torch

    linear, tanh = torch.nn.Linear, torch.nn.Tanh
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = torch.nn.Sequential(linear(17, 64), tanh(), linear(64, 64), tanh(), linear(64, 6))
    # Large weights make the cheetah thrash, so that a changed last bit would grow.
    torch.save({name: 4 * value for name, value in network.state_dict().items()}, project.path / "new.pt")

    def run(*flags, **variables):
        assert project.run("--policy=new.pt", *flags, **variables).code == 0
        return project.csv_bytes()

    serial = run()
    assert run("-n", "2") == serial
    assert run("--policy-threads=1") == serial
    assert run("--policy-threads=5", SHUFFLE="1") == serial
    rows = project.rows()
    assert len({row["digest"] for row in rows}) == 28
    replay = project.run("--policy=new.pt", *(f"test_eval.py::test_runs[{t}-episode-8]" for t in ("batched", "gym")))
    assert replay.says(*(f"digest {row['digest']}" for row in rows if row["episode"] == "8"))


def test_global_generators_and_action_chunks_give_the_same_rows_on_two_workers(project):
    project.write(
        "test_eval.py",
        """
        import numpy as np, pytest
        from toys import Counter
        from pytest_policyeval import Checkpoint, GymTask

        class Global(Counter):
            def __init__(self):
                self.bias = np.random.rand()

            def observe(self):
                return np.random.rand(2)

            def outcome(self, action):
                return self.bias + action[0] + np.random.rand(), self.t == 3, False, {}

        def chunks(observation):
            return observation[:, :1, None] * np.random.rand(len(observation), 8, 1)

        policy = Checkpoint(chunks, chunk=8)
        pytestmark = pytest.mark.policyeval(task=GymTask(Global), episodes=40, batch=3, policy=policy)

        @pytest.mark.success_rule
        def test_earns(episode):
            episode.check("earned", episode.total_reward > 4)
        """,
    )
    assert project.run().code == 0
    serial = project.csv_bytes()
    assert project.run("-n", "2").code == 0
    assert project.csv_bytes() == serial
    assert project.evaluation()["result"]["distinct_episodes"] == 40


def test_workers_that_each_made_their_own_random_weights_are_refused(project):
    project.write("test_eval.py", RULE)
    project.write("unseeded.py", "import torch\ntorch.seed()\npolicy = torch.nn.Linear(2, 1)")
    run = project.run("--policy=unseeded:policy", "-n", "2")
    assert run.code == 2
    assert run.says("workers disagree on the checkpoints")

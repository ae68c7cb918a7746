"""Every use of an episode's seed draws numbers of its own."""

import ast
from itertools import combinations

import numpy as np
import scipy.stats
from harness import ROOT
from toys import Slider

from pytest_policyeval import evaluate, placements
from pytest_policyeval.arrays.random_streams import Stream


class Placed(Slider):
    time_limit = 0.1

    def reset(self, sim):
        self.drawn = {"offset": placements(sim.seeds, "interpolation")[:, 0, 0], "own": sim.rng.uniform()}
        sim.qpos[:, 0] = self.drawn["offset"]

    def act(self, sim, action):
        self.drawn["action"] = action[:, 0]

    def disturb(self, sim, action):
        self.drawn["push"] = action[:, 0]

    def signals(self, sim):
        return self.drawn

    def margins(self, sim):
        return 1 - sim.qpos[:, 0]

    def substep(self, sim):
        sim.ctrl[:, 0] = self.drawn.get("push", 0)


def test_a_random_adversary_is_independent_of_the_placements_the_task_and_a_random_policy():
    seen = []

    def rule(episode):
        seen.append([episode.final[name] for name in ("offset", "own", "action", "push")])

    evaluate("random", Placed(), adversary="random", rules=rule, episodes=400, batch=400)
    for first, second in combinations(np.transpose(seen), 2):
        assert scipy.stats.spearmanr(first, second).pvalue > 0.001


def test_no_two_streams_begin_alike():
    streams = Stream.__members__.values()
    generators = [np.random.default_rng(seed) for seed in range(50)]
    generators += [stream.generator(seed) for stream in streams for seed in range(50)]
    assert len({generator.random() for generator in generators}) == 50 * (len(streams) + 1)


def test_only_the_table_derives_a_stream_from_a_seed():
    """The task's own draws and the global generators take the bare seed. Resampling takes a constant."""
    seeders = {
        "default_rng",
        "SeedSequence",
        "RandomState",
        "Random",
        "PCG64",
        "Philox",
        "seed",
        "manual_seed",
        "spawn",
    }
    package = ROOT / "pytest_policyeval"
    found = set()
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
                continue
            if node.func.attr in seeders and not all(isinstance(given, ast.Constant) for given in node.args):
                found.add(path.relative_to(package).as_posix())
    environments_own = {
        "tasks/gymnasium/adapters/dm_env.py",
        "tasks/gymnasium/start.py",
        "tasks/vector/adapters/lab_env.py",
        "tasks/vector/adapters/step_tensor.py",
    }
    assert found == {"arrays/random_streams.py", "arrays/seeding.py", "tasks/mujoco/rng.py", *environments_own}

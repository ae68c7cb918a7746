"""The spot check proves leaks, and takes no kind of randomness for one."""

import itertools
import random
import time
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from toys import RULE, Counter, Slider

from pytest_policyeval import GymTask, PerEpisode, PolicyEvalError, TensorTask, evaluate

BETWEEN_BATCHES = "keeps state from one batch to the next"
CALLS = {"count": 0}


def run(policy, task=None, **keywords):
    """Return the evaluation and its notices."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        evaluation = evaluate(policy, task or Slider(), **{"episodes": 100, "batch": 16, **keywords})
    return evaluation, [str(each.message) for each in caught]


def digests(evaluation):
    return [row.digest for row in evaluation.episodes]


def push(observation, force):
    return np.full((len(observation), 1), force)


class Tires:
    """Pushes for its first ten steps, which is one whole batch."""

    def __init__(self):
        self.steps = 0

    def __call__(self, observation):
        self.steps += 1
        return push(observation, 1.0 if self.steps <= 10 else -1.0)


class HalfReset(Tires):
    def reset(self, seeds):
        self.rng = np.random.default_rng(seeds)


class Smooths(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(16, 1)

    def forward(self, observation):
        self.last = 0.9 * self.last + 0.1 * observation[:, :1]
        return self.last


def counts_in_a_global(observation):
    CALLS["count"] += 1
    return push(observation, np.cos(CALLS["count"]))


def counts_in_a_closure():
    steps = 0

    def policy(observation):
        nonlocal steps
        steps += 1
        return push(observation, 1 / steps)

    return policy


@pytest.mark.parametrize("make", [Tires, HalfReset, Smooths, counts_in_a_closure, lambda: counts_in_a_global])
def test_a_policy_that_remembers_its_last_batch_is_refused(make):
    with pytest.raises(PolicyEvalError, match=f"{BETWEEN_BATCHES}.*Give it a reset"):
        run(make())


def test_state_that_no_snapshot_keeps_is_found_by_making_the_policy_anew():
    class Ticks:
        def __init__(self):
            self.ticks = itertools.count()

        def __call__(self, observation):
            return push(observation, np.cos(next(self.ticks)))

    with pytest.raises(PolicyEvalError, match=BETWEEN_BATCHES):
        run(Ticks)


@pytest.mark.parametrize(
    "policy",
    [
        lambda observation: observation[:, :1] - observation[:, :1].mean(axis=0),
        lambda observation: push(observation, observation[-1, 0]),
        lambda observation: push(observation, observation[0, 0]),
        lambda observation: observation[:, :1] / observation[:, 0].max(),
        lambda observation: observation[:, :1] - observation[:, 0].min(),
        lambda observation: np.cumsum(observation[:, :1], axis=0) / 16,
    ],
)
def test_a_policy_that_mixes_rows_is_refused(policy):
    with pytest.raises(PolicyEvalError, match="mixes the rows of a batch"):
        run(policy)


def test_an_adversary_is_checked_too():
    task = GymTask(Counter, disturb=lambda env, action: setattr(env, "t", env.t + int(action[0] > 0)), max_steps=20)
    with pytest.raises(PolicyEvalError, match=f"the adversary .*{BETWEEN_BATCHES}"):
        run("noop", task, adversary=counts_in_a_closure(), batch=8, episodes=800)


def test_the_check_can_be_turned_off():
    evaluation, _ = run(Tires(), spot_check="off")
    assert len(evaluation.episodes) == 100


def test_a_task_with_a_curriculum_in_its_class_is_refused():
    class Eases(Slider):
        resets = 0

        def reset(self, sim):
            Eases.resets += 1
            sim.qpos[:] = sim.rng.uniform(0, 1, 1) + Eases.resets

    with pytest.raises(PolicyEvalError, match=f"started differently.*{BETWEEN_BATCHES}.*never in a module or a class"):
        run("noop", Eases())


def test_a_task_that_averages_over_its_batch_is_refused():
    class Flock(Slider):
        def substep(self, sim):
            sim.qfrc_applied[:] += sim.qvel.mean()

    with pytest.raises(PolicyEvalError, match=r"Its episodes affect each other.*the batch's axis"):
        run(lambda observation: push(observation, 1.0), Flock())


class SumsItsEffort(Slider):
    def reward(self, sim):
        return sim.qpos[:, 0] - 0.1 * np.square(sim.ctrl).sum()


class NormsItsSignal(Slider):
    def signals(self, sim):
        return {"x": sim.qpos[:, 0] / np.linalg.norm(sim.qpos)}


@pytest.mark.parametrize("task", [SumsItsEffort, NormsItsSignal])
def test_a_forgotten_axis_is_refused(task):
    with pytest.raises(PolicyEvalError, match="Its episodes affect each other"):
        run(lambda observation: push(observation, 1.0), task())


def test_verify_finds_a_sum_over_the_actions(project):
    task = (
        "class Sums(Slider):\n    def reward(self, sim):\n        return sim.qpos[:, 0] - np.square(sim.ctrl).sum()\n"
    )
    project.write("test_a.py", RULE.replace("pytestmark", f"{task}pytestmark").replace("Slider()", "Sums()"))
    run = project.run("--policy=toys:solves_100", "--policy-verify", "--policy-spot-check=off")
    assert (run.code, run.says("lets episodes affect each other")) == (1, True)


def test_a_task_that_draws_only_when_some_row_needs_it_raises_no_alarm():
    class Gusts(Slider):
        def substep(self, sim):
            if (sim.ctrl[::2] != 0).any():
                sim.rng.normal()
            sim.qfrc_applied[:] = sim.rng.normal(size=1)

    assert run(lambda observation: push(observation, 1.0), Gusts())[1] == []


def test_environments_that_share_a_value_which_only_info_shows_are_refused():
    weather = {}

    class Windy(Counter):
        def reset(self, *, seed=None, options=None):
            found = super().reset(seed=seed)
            weather["wind"] = self.np_random.uniform()
            return found

        def outcome(self, action):
            return 0.0, False, self.t == 3, {"wind": weather["wind"]}

    with pytest.raises(PolicyEvalError, match=r"other values of 'wind'.*affect each other"):
        run("noop", GymTask(Windy))


def test_a_vector_environment_that_is_used_again_is_refused():
    class Ages(Counter):
        age = 0

        def observe(self):
            self.age += 1
            return np.array([self.episode_seed, self.age], float)

    kept = gymnasium.vector.SyncVectorEnv([Ages] * 16)
    kept.close = lambda: None
    with pytest.raises(PolicyEvalError, match=BETWEEN_BATCHES):
        run("noop", TensorTask(lambda width, seed, device: kept, max_steps=5))


class OwnGenerator:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, observation):
        if isinstance(self.generator, torch.Generator):
            return torch.rand(len(observation), 1, generator=self.generator).numpy()
        return np.array([[self.generator.random()] for _ in observation])


class Reseeds(OwnGenerator):
    def reset(self, seeds):
        self.generator = np.random.default_rng(seeds)


class Spawns(OwnGenerator):
    def reset(self, seeds):
        self.children = self.generator.spawn(len(seeds))

    def __call__(self, observation):
        return np.array([[child.random()] for child in self.children])


def draws_from_sobol():
    engine = torch.quasirandom.SobolEngine(1, scramble=True, seed=0)
    return lambda observation: engine.draw(len(observation)).numpy()


class Gaussian(torch.nn.Module):
    def forward(self, observation):
        return torch.distributions.Normal(observation[:, :1], 1.0)


class Noisy(Counter):
    def outcome(self, action):
        return float(action[0]) + np.random.normal(), False, self.t == 5, {"took": time.perf_counter()}


def samples_its_space():
    space = gymnasium.spaces.Box(-1, 1, (16, 1), seed=0)
    return lambda observation: space.sample()


SAMPLERS = {
    "numpy": lambda: lambda observation: np.random.uniform(-1, 1, (len(observation), 1)),
    "by what it sees": lambda: lambda batch: np.array([[random.random() if row[0] > 0.5 else 0] for row in batch]),
    "own numpy": lambda: OwnGenerator(np.random.default_rng(0)),
    "own python": lambda: OwnGenerator(random.Random(0)),
    "own torch": lambda: OwnGenerator(torch.Generator().manual_seed(0)),
    "reseeds": lambda: Reseeds(None),
    "spawns": lambda: Spawns(np.random.default_rng(0)),
    "sobol": draws_from_sobol,
    "space": samples_its_space,
    "each episode": lambda: PerEpisode(lambda task: lambda observation: np.random.uniform(-1, 1, 1)),
    "random": lambda: "random",
}


@pytest.mark.parametrize("task", [Slider, lambda: GymTask(Noisy)])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_policy_that_samples_raises_no_alarm_and_keeps_its_episodes(sampler, task):
    checked, notices = run(SAMPLERS[sampler](), task())
    assert notices == []
    assert digests(checked) == digests(run(SAMPLERS[sampler](), task(), spot_check=False)[0])


def test_sampled_actions_raise_no_alarm():
    assert run(Gaussian(), actions="sampled")[1] == []


def test_what_cannot_be_told_from_randomness_is_a_notice():
    class Unseeded(Slider):
        def reset(self, sim):
            sim.qpos[:] = np.random.default_rng().uniform(size=sim.qpos.shape)

    class Late(OwnGenerator):
        def __call__(self, observation):
            self.generator = self.generator or np.random.default_rng(0)
            return super().__call__(observation)

    class CountsItsSeeds(OwnGenerator):
        batches = 0

        def reset(self):
            self.batches += 1
            self.generator = np.random.default_rng(self.batches)

    def unseeded(observation):
        return np.random.default_rng().uniform(size=(len(observation), 1))

    for policy, task in ((unseeded, None), (Late(None), None), (CountsItsSeeds(None), None), ("noop", Unseeded())):
        (notice,) = run(policy, task)[1]
        assert "cannot tell that from a leak" in notice


def test_a_policy_that_reads_the_task_raises_no_alarm():
    class Shows(Slider):
        def observe(self, sim):
            self.place = sim.qpos.copy()
            return super().observe(sim)

    task = Shows()
    assert run(lambda observation: -task.place, task)[1] == []


def test_a_policy_that_reports_usage_gets_no_extra_call(tmp_path):
    class Paid:
        calls = 0

        def __call__(self, observation):
            self.calls += 1
            return push(observation, 1.0)

        def usage(self):
            return {"dollars": self.calls / 100}

    policy = Paid()
    run(policy, episodes=32, out=tmp_path, record=0)
    assert policy.calls == 2 * 10
    assert "nothing extra is sent to a policy that reports usage" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("episodes", "batch"), [(100, 64), (100, 10), (1000, 64)])
def test_the_replays_take_at_most_a_twentieth_of_the_steps(episodes, batch):
    steps = []

    class Long(Counter):
        def outcome(self, action):
            steps.append("task")
            return 0.0, False, self.t == 100, {}

    def policy(observation):
        steps.append("policy")
        return push(observation, 0.0)

    def count(spot_check):
        steps.clear()
        run(policy, GymTask(Long), episodes=episodes, batch=batch, spot_check=spot_check)
        return np.array([steps.count("task"), steps.count("policy")])

    ratios = count(True) / count(False)
    assert (ratios > 1).all()
    assert (ratios <= 1.05).all()


class Joint(Counter):
    """Declares bounds of 1, and takes any angle."""

    def outcome(self, action):
        return float(action[0]), False, self.t == 5, {}


class ClipsItself(Counter):
    def outcome(self, action):
        return float(np.clip(action[0], -1, 1)), False, self.t == 5, {}


class Insists(Counter):
    def outcome(self, action):
        assert abs(action[0]) <= 1
        return 0.0, False, self.t == 5, {}


def test_clipping_gets_a_notice_only_where_it_changed_an_episode():
    def notices(env, **keywords):
        return run(lambda observation: push(observation, 1.16), GymTask(env), episodes=2, **keywords)[1]

    (notice,) = notices(Joint)
    assert "changed episode 0 at step 1" in notice
    assert "clip=False" in notice
    assert notices(Joint, clip=True) == notices(Joint, clip=False) == notices(ClipsItself) == notices(Insists) == []


@pytest.mark.parametrize("workers", [0, 2])
def test_under_pytest_a_leak_is_exit_2(project, workers):
    leaky = """
    class Tires:
        steps = 0
        def __call__(self, observation):
            self.steps += 1
            return np.full((len(observation), 1), -1.0 if self.steps <= 10 else 1.0)
    """
    project.write("test_a.py", RULE, leaky)
    run = project.run("--policy=test_a:Tires", "--episodes=640", "--require-success=80%", "-n", workers)
    assert run.code == 2
    assert run.says("the spot check found", BETWEEN_BATCHES)
    assert not project.has_report()


def test_the_report_says_what_was_checked(project):
    project.write("test_a.py", RULE)
    assert project.run("--policy=toys:solves_70").says("spot check no leak found")
    assert [check["why_not"] for check in project.evaluation()["result"]["spot_checks"]] == [None] * 4
    assert project.run("--policy=toys:solves_70", "--policy-spot-check", "off").says("spot check off")
    refused = project.run("--policy=toys:solves_70", "--policy-spot-check=never")
    assert (refused.code, refused.says("must be on or off")) == (2, True)


UNWATCHED = """
import linecache, os
from pathlib import Path
import pytest
from toys import Slider

HERE = Path(__file__).parent

def wind():
    return float(READ)

class Task(Slider):
    def reset(self, sim):
        super().reset(sim)
        sim.qvel[:] = IN_TASK

pytestmark = pytest.mark.policyeval(task=Task(), episodes=16, batch=8)

@pytest.mark.success_rule
def test_moves(episode):
    episode.check("forward", episode.final["v"] * IN_RULE > 0)
"""
READS = {
    "link": '(HERE / "current" / "wind.txt").resolve().read_text()',
    # Python 3.12 lists each folder that a pattern matches, and the cache's own changes with every run.
    "newest": 'max(HERE.glob("[ht]*/wind.txt"), key=os.path.getmtime).read_text()',
    "line": 'linecache.getline(str(HERE / ("goals" + ".txt")), 1)',
    "environ": '{key.lower(): value for key, value in os.environ.items()}.get("wind", 1)',
}


@pytest.mark.parametrize(("read", "reader"), [*((read, "task") for read in READS), ("environ", "rule")])
def test_cached_episodes_that_no_longer_replay_are_dropped(project, read, reader):
    in_task, in_rule = ("wind()", "1") if reader == "task" else ("1", "wind()")
    source = UNWATCHED.replace("READ", READS[read]).replace("IN_TASK", in_task).replace("IN_RULE", in_rule)
    project.write("test_a.py", source)
    head, _ = project.write("head/wind.txt", "-1"), project.write("tail/wind.txt", "1")
    project.write("goals.txt", "1")
    link = project.path / "current"
    if read == "link":
        link.symlink_to("tail")

    def successes(*flags, **variables):
        assert project.run("--policy=noop", "--policy-cache=kept", *flags, **variables).code == 0
        return project.evaluation()["result"]["succeeded"]

    assert successes() == 16
    if read == "link":
        link.unlink()
        link.symlink_to("head")
    head.touch()
    project.write("goals.txt", "-1")
    # The second batch is not asked for here, and must not come back stale afterwards.
    assert successes("--episodes=8", WIND="-1") == 0
    assert successes(WIND="-1") == 0
    assert successes(WIND="-1") == 0
    assert project.evaluation()["result"]["cost"]["cached_episodes"] == 16

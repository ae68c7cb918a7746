"""--policy-verify finds each fault that is put in on purpose, and none in what is sound."""

import itertools
import random
import shutil
import socket
from contextlib import nullcontext
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from harness import ROOT
from toys import RULE, Counter, Slider

from pytest_policyeval import Checkpoint, GymTask, PerEpisode, PolicyEvalError, TensorTask
from pytest_policyeval.policies.formats.checkpoint_file import LoadSettings
from pytest_policyeval.policies.references.resolve import locate
from pytest_policyeval.rollout.job import Job
from pytest_policyeval.rollout.rules import Rule
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.verify import checks

ALL = {"replay", "alone", "rows", "starts", "noop"}


def earns(episode):
    episode.check("earned", episode.total_reward > 0)


def steer(observation):
    return 0.5 + np.sin(observation[..., :1]) / 4


class Verified:
    def __init__(self, task, policy=steer, *, rule=earns, episodes=12, batch=6, sampled=False, engine="cpu", **others):
        sources = {role: locate(each, Path.cwd(), task.name) for role, each in {"policy": policy, **others}.items()}
        players = {role: source.plan for role, source in sources.items()}
        adversary = players.pop("adversary", None)
        plan = EvaluationPlan(task.name, task.name, episodes, batch, 0, (), players, engine=engine, adversary=adversary)
        rules = [Rule("rule", rule)] if rule else []
        job = Job(plan, task, sources, rules, LoadSettings(device="cpu", trust=False, sampled=sampled), 1)
        outcomes = checks.verify(job, lambda fraction: None, nullcontext)
        self.status, self.message, *_ = checks.verdict_of(outcomes)
        self.found, self.held, self.unchecked = (
            {each.check for each in outcomes if each.status == status} for status in ("found", "held", "not checked")
        )
        print(self.message)

    def finds(self, check, *phrases):
        return (self.status, self.found) == ("failed", {check}) and all(each in self.message for each in phrases)

    def passes(self, *, but=()):
        return (self.status, self.unchecked, self.held | self.unchecked) == ("passed", set(but), ALL)


class Rail(Slider):
    """Pays for speed, so that noop earns nothing."""

    name = "Rail"

    def reward(self, sim):
        return sim.qvel[:, 0]


class Uneven(Rail):
    def endings(self, sim):
        return {"there": sim.qpos[:, 0] > 0.8}


class Pushed(Rail):
    def disturb(self, sim, action):
        sim.qfrc_applied[:] = -abs(action) / 10


class Vector:
    single_action_space = Counter.action_space

    def __init__(self, num_envs, seed, device):
        self.num_envs, self.generator = num_envs, torch.Generator().manual_seed(seed)

    def reset(self, seed=None):
        self.x = torch.rand(self.num_envs, 1, generator=self.generator)
        return self.x, {}

    def step(self, action):
        self.x = self.x + action / 4
        ended = self.x[:, 0] > 1.2
        self.x[ended] = torch.rand(int(ended.sum()), 1, generator=self.generator)
        return self.x, action[:, 0], ended, torch.zeros_like(ended), {}


def vector(factory=Vector):
    return TensorTask(factory, max_steps=6)


def gym(outcome=Counter.outcome, **members):
    return GymTask(type("Env", (Counter,), {"outcome": outcome, **members}))


class Forgetful(torch.nn.Module):
    """Recurrent, with no reset()."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.cell, self.hidden = torch.nn.GRUCell(2, 4), None

    def forward(self, observation):
        self.hidden = self.cell(observation, self.hidden)
        return self.hidden[:, :1]


class Recurrent(Forgetful):
    def reset(self):
        self.hidden = None

    def value(self, observation):
        return self(observation)


class Gaussian(torch.nn.Module):
    def forward(self, observation):
        return torch.distributions.Normal(observation[:, :1], 0.1)


class OwnGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, observation):
        return steer(observation) + self.rng.normal(0, 0.1, (len(observation), 1))


class SeededInReset(OwnGenerator):
    def reset(self, seeds):
        self.rng = np.random.default_rng(seeds)


def in_chunks(observation):
    return steer(observation)[:, None] * np.arange(1, 5)[:, None] / 4


def rounds_with_the_others(observation):
    return steer(observation) + observation.sum() - observation.sum()


MOTION = {
    "function": lambda: steer,
    "recurrent": Recurrent,
    "chunked": lambda: Checkpoint(in_chunks, chunk=3),
    "own generator": SeededInReset,
    "per episode": lambda: PerEpisode(lambda task: lambda observation: steer(observation) + random.random() / 9),
    "rounding": lambda: rounds_with_the_others,
    "random": lambda: "random",
}


@pytest.mark.parametrize("task", [Uneven, gym])
@pytest.mark.parametrize("policy", MOTION)
def test_sound_policies_pass(task, policy):
    assert Verified(task(), MOTION[policy]()).passes()


def test_every_kind_of_sound_task_passes():
    assert Verified(Uneven(), Gaussian(), sampled=True, baseline="noop").passes()
    assert Verified(Pushed(), adversary="random").passes()
    assert Verified(vector(), Gaussian(), sampled=True).passes(but=["alone"])

    def lasts(episode):
        assert episode.survived

    lean = lambda observation: (observation[:, 2] + observation[:, 3] > 0).astype(int)  # noqa: E731
    assert Verified(GymTask("CartPole-v1", max_steps=30), lean, rule=lasts, episodes=20).passes()


def test_text_and_dicts_are_observations_too():
    class Told(Rail):
        def observe(self, sim):
            return {"x": sim.qpos, "order": [("left", "right")[seed % 2] for seed in sim.seeds]}

    def obeys(observation, rows=slice(None)):
        return np.where(np.array(observation["order"])[rows] == "left", -1.0, 1.0)[:, None] + 0 * observation["x"]

    assert Verified(Told(), obeys).passes()
    assert Verified(Told(), lambda observation: obeys(observation, [0])).finds("rows")


@pytest.mark.parametrize(("episodes", "batch"), [(4, 6), (7, 6), (4, 1)])
def test_only_planned_episodes_are_run(episodes, batch):
    task = GymTask(Counter, reset=lambda env, seed: range(episodes)[seed])
    assert Verified(task, episodes=episodes, batch=batch).passes()


# State that leaks


def test_a_task_that_keeps_state_across_resets():
    resets, wear = itertools.count(), itertools.count()

    class Drifts(Rail):
        def reset(self, sim):
            super().reset(sim)
            sim.qpos[:] += next(resets)

    assert Verified(Drifts()).finds("replay", "episode 0 started differently", "Keep state on self")
    worn = gym(lambda env, action: (action[0] / (1 + next(wear)), False, env.t == 5, {}))
    assert Verified(worn).finds("replay", "another course", "Keep state on the environment")
    kept = Vector(6, 0, "cpu")
    assert Verified(vector(lambda *_: kept)).finds("replay", "started differently", "make a new environment")


def test_a_task_with_a_generator_that_is_not_seeded():
    class Gusty(Rail):
        def act(self, sim, action):
            sim.ctrl[:] = action * (np.random.default_rng().random() if sim.step == 3 else 1)

    verified = Verified(Gusty())
    assert verified.finds("replay", "episode 0 took another course at step 4", "sim.rng")
    assert verified.unchecked == {"alone", "rows"}


class Calibrated:
    """Only a copy that has seen nothing can show this leak."""

    offset = None

    def __call__(self, observation):
        self.offset = observation[:, :1] if self.offset is None else self.offset
        return observation[:, :1] - self.offset


class Queued:
    """The actions that one batch leaves over go to the next."""

    def __init__(self):
        self.queue = []

    def __call__(self, observation):
        self.queue = self.queue or [steer(observation)] * 7
        return self.queue.pop()


@pytest.mark.parametrize("episodes", [12, 6])
@pytest.mark.parametrize("policy", [Forgetful, OwnGenerator, Queued])
def test_a_policy_that_keeps_state_across_episodes(policy, episodes):
    verified = Verified(Rail(), policy(), episodes=episodes)
    assert verified.finds("replay", f"the policy {policy.__name__} gave another action at step 1", "reset(seeds)")


def test_a_policy_that_keeps_only_what_it_saw_first():
    assert Verified(Rail(), Calibrated).finds("replay", "the policy Calibrated")


@pytest.mark.parametrize("role", ["baseline", "adversary"])
def test_the_other_players_are_checked_too(role):
    assert Verified(Pushed(), **{role: Forgetful()}).finds("replay", f"the {role} Forgetful")
    assert Verified(Pushed(), **{role: centred}).finds("rows", f"the {role} centred")


def test_a_rule_that_keeps_state():
    seen = set()

    def only_once(episode):
        earns(episode)
        episode.check("new", episode.number not in seen)
        seen.add(episode.number)

    assert Verified(Rail(), rule=only_once).finds("replay", "got other checks", "keep nothing between calls")


# Rows


def centred(observation):
    return (observation - observation.mean(axis=0))[:, :1]


def first_row_for_all(observation):
    return np.tile(steer(observation[0]), (len(observation), 1))


def last_row_for_all(observation):
    return np.tile(steer(observation[-1]), (len(observation), 1))


class BatchForTime(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.RNN(2, 1)
        for weights in self.layer.parameters():
            torch.nn.init.constant_(weights, 0.3)

    def forward(self, observation):
        return self.layer(observation)[0]


class CentredValue:
    def __call__(self, observation):
        return steer(observation)

    def value(self, observation):
        return centred(observation)


class SampledAndCentred(Gaussian):
    def forward(self, observation):
        return super().forward(observation - observation.mean(dim=0))


@pytest.mark.parametrize("policy", [centred, first_row_for_all, last_row_for_all, BatchForTime, CentredValue])
def test_a_policy_that_mixes_rows(policy):
    assert Verified(Uneven(), policy).finds("rows", "mixes the rows", "PerEpisode")


def test_mixed_rows_show_through_sampling_chunks_and_tensors():
    assert Verified(Uneven(), SampledAndCentred(), sampled=True).finds("rows")
    assert Verified(gym(), Checkpoint(lambda seen: in_chunks(centred(seen)), chunk=3)).finds("rows")
    assert Verified(vector(), centred).finds("rows")


def test_a_task_whose_episodes_affect_each_other():
    class Crowded(Rail):
        def reward(self, sim):
            return sim.qvel[:, 0] + sim.qvel[:, 0].mean()

    class Shared(Counter):
        clock: ClassVar = [0]

        def observe(self):
            self.clock[0] = self.clock[0] + 1 if self.t else 0
            return np.array([self.episode_seed, self.clock[0]], float)

    assert Verified(Crowded()).finds("alone", "half of its batch was not running", "over the batch's axis")
    assert Verified(GymTask(Shared)).finds("alone", "episode 1 took another course at step 1", "its own state")


# Starts


class Fixed(Rail):
    def reset(self, sim):
        pass


class OneDrawForAll(Rail):
    def reset(self, sim):
        sim.qpos[:] = sim.rng.uniform(0, 1, 1)[0]


class SameEachBatch(Rail):
    def reset(self, sim):
        sim.qpos[:, 0] = np.random.default_rng(0).random(sim.batch)


@pytest.mark.parametrize(
    ("task", "batch", "says"),
    [
        (Fixed(), 12, ("20 episodes have 1 distinct start,", "sim.rng")),
        (Fixed(), 1, ("20 episodes have 1 distinct start,",)),
        (OneDrawForAll(), 12, ("2 distinct starts",)),
        (SameEachBatch(), 12, ("12 distinct starts",)),
        (gym(observe=lambda env: np.zeros(2)), 12, ("1 distinct start,", "super().reset(seed=seed)")),
        (vector(lambda n, seed, device: Vector(n, 0, device)), 12, ("12 distinct starts", "factory seed")),
    ],
)
def test_seeds_that_give_the_same_starts(task, batch, says):
    assert Verified(task, SeededInReset(), episodes=20, batch=batch).finds("starts", *says)


def test_an_environment_that_is_used_again_takes_its_seed_after_a_batch_was_broken_off():
    verified = Verified(GymTask("CartPole-v1", max_steps=3), "random", rule=None, episodes=10, batch=2)
    assert "starts (10 distinct of 10)" in verified.message


def test_a_seed_may_choose_what_no_start_shows():
    class Laden(Rail):
        def reset(self, sim):
            self.grip = sim.rng.uniform(0.5, 1, 1)

        def act(self, sim, action):
            sim.ctrl[:] = action * self.grip

    verified = Verified(Laden())
    assert verified.passes()
    assert "1 distinct of 12, but 12 distinct trajectories" in verified.message


# noop


@pytest.mark.parametrize(("solved", "status"), [(12, "failed"), (6, "failed"), (5, "passed")])
def test_a_rule_that_noop_meets(solved, status):
    def lenient(episode):
        episode.check("done", episode.total_reward > 0 or episode.number < solved)

    verified = Verified(Rail(), rule=lenient)
    assert verified.status == status
    assert verified.finds("noop", f"{solved} of the first 12", "Add a check") or "in 5 of 12" in verified.message


def test_margins_that_noop_keeps():
    task = GymTask(Counter, margins=lambda env, info: 1.0)
    assert Verified(task, rule=None).finds("noop", "12 of the first 12", "a target to reach")


# What cannot be checked


def test_what_cannot_be_checked_is_said():
    def needs_motion(episode):
        episode.check("efficient", 1 / float(episode.total_reward) > 0)

    def sampled_by_rejection(observation):
        np.random.random(int(1000 * observation.sum()) % 97)
        return steer(observation) + np.random.random((len(observation), 1))

    noisy = gym(lambda env, action: (action[0] * np.random.random(), False, env.t == 5, {}))
    for verified, check, why in [
        (Verified(Rail(), rule=None), "noop", "there is no success rule"),
        (Verified(Rail(), rule=needs_motion), "noop", "running noop raised ZeroDivisionError"),
        (Verified(Rail(), episodes=1), "starts", "there is one episode"),
        (Verified(noisy), "alone", "the episodes of a batch share the global random generators"),
        (Verified(Rail(), sampled_by_rejection), "rows", "how much sampled_by_rejection draws"),
    ]:
        assert verified.passes(but=[check])
        assert f"Not checked: {check}, as {why}" in verified.message


def test_a_server_is_never_asked():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = f"ws://127.0.0.1:{listener.getsockname()[1]}"
        verified = Verified(Rail(), address)
        assert verified.passes(but=["replay", "rows"])
        assert f"Not checked: replay and rows, as {address} is a server" in verified.message
        assert Verified(Fixed(), address).finds("starts")
        assert Verified(Rail(), address, baseline=centred).finds("rows", "the baseline centred")
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_on_a_gpu_only_what_rounding_cannot_explain_is_a_finding(monkeypatch):
    """On the CPU, with noise in place of a GPU's order of sums."""

    class Noisy(Vector):
        def step(self, action):
            return super().step(action * np.random.default_rng().uniform(1, 1.0001))

    def noisy(observation):
        return steer(observation) + 1e-6 * np.random.default_rng().random()

    assert Verified(vector(Noisy)).finds("replay")
    assert Verified(Rail(), noisy).finds("replay")
    monkeypatch.setattr(checks, "_on_gpu", lambda device: device is not None)
    verified = Verified(vector(Noisy))
    assert verified.passes(but=["replay", "alone", "rows"])
    assert "as the task runs on a GPU" in verified.message
    assert Verified(Rail(), noisy).passes(but=["replay"])
    assert Verified(vector(Noisy), centred).finds("rows")
    assert Verified(vector(Noisy), OwnGenerator()).finds("replay", "the policy OwnGenerator")


def test_an_error_is_not_a_finding_and_a_time_out_is_not_excused():
    def times_out(episode):
        if not episode.total_reward:
            pytest.fail("Timeout")

    with pytest.raises(PolicyEvalError, match="the policy <lambda> broke at step 1"):
        Verified(Rail(), lambda observation: 1 / 0)
    with pytest.raises(PolicyEvalError, match="Timeout"):
        Verified(Rail(), rule=times_out)


# Under pytest

TWO_TASKS = """
class Stuck(Slider):
    def reset(self, sim):
        sim.qpos[:] = 0.5

pytestmark = pytest.mark.policyeval(task={"good": Slider(), "stuck": Stuck()}, episodes=20, batch=8)

def test_other():
    pass
"""
SAMPLING = "--policy=random", "--compare=toys:solves_70"


def gates(project):
    return {gate["name"]: gate["status"] for each in project.report()["evaluations"] for gate in each["gates"]}


def test_it_is_a_gate_of_each_evaluation_and_changes_no_episode(project):
    project.write("test_it.py", RULE, TWO_TASKS)
    assert project.run(*SAMPLING).code == 0
    plain = project.csv_bytes()
    for flags in (["-k", "test_other", "--policy-leaderboard=board.json"], ["-n", "2", "--policy-early-stop"]):
        outcome = project.run(*SAMPLING, "--policy-verify", *flags)
        assert outcome.code == 1
        assert outcome.says("PASSED policy-verify-good: Held: replay", "FAILED policy-verify-stuck: starts: the first")
        assert gates(project) == {"policy-verify-good": "passed", "policy-verify-stuck": "failed"}
        assert project.csv_bytes() == plain
    assert not (project.path / "board.json").exists()
    for name in ("report.html", "summary.md", "junit.xml"):
        assert "20 episodes have 1 distinct start" in (project.results / name).read_text()


@pytest.mark.slow
def test_it_runs_where_pytest_was_started_with_ray(project):
    project.write("test_it.py", RULE, TWO_TASKS)
    assert project.run(*SAMPLING, "--policy-verify", "--policy-ray=local", "--episodes=8").code == 1
    assert gates(project) == {"policy-verify-good": "passed", "policy-verify-stuck": "failed"}


def test_a_run_that_verifies_leaves_the_cache_alone(project):
    project.write("test_it.py", RULE)
    flags = "--policy=random", "--episodes=8", "--policy-cache=cache"
    assert project.run(*flags).code == 0
    (entry,) = (project.path / "cache").rglob("*.entry")
    used = entry.stat().st_mtime_ns
    project.write("pytest.ini", "[pytest]", "policyeval_verify = true")
    assert project.run(*flags, "--compare=noop").code == 0
    assert gates(project) == {"policy-verify": "passed"}
    assert "no gate judged the policy" in (project.results / "summary.md").read_text()
    assert [each.stat().st_mtime_ns for each in (project.path / "cache").rglob("*.entry")] == [used]
    assert project.evaluation()["result"]["cost"]["cached_episodes"] == 0


def test_it_cannot_pass_without_having_run(project):
    project.write("test_it.py", RULE)
    outcome = project.run("--policy-verify")
    assert outcome.code == 2
    assert outcome.says("has no policy to evaluate")
    project.write("test_it.py", RULE, "pytestmark = [pytestmark, pytest.mark.skip]")
    outcome = project.run("--policy-verify", "--policy=random")
    assert outcome.code == 2
    assert outcome.says("the gate policy-verify of Slider was asked for, but was skipped")


@pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.0.2", reason="its arctan2 depends on where an array lies in memory"
)
def test_the_examples_are_sound(project):
    for name in ("cartpole", "navigation", "reach_avoid"):
        shutil.copytree(ROOT / "examples" / name, project.path, dirs_exist_ok=True)
    project.write("test_other.py", "def test_other(): pass")
    small = "--policy-verify", "--episodes=3", "--policy-batch=3", "--policy-threads=1"
    # The examples' own gates need more episodes.
    for arguments in (
        ["test_cartpole.py", "--policy=new.pt", "-k", "balances"],
        ["test_navigation.py", "-k", "arrives"],
        ["test_reach_avoid.py", "test_other.py", "-k", "other", "--policy-adversary=storm.pt"],
    ):
        assert project.run(*arguments, *small).code == 0
        assert set(gates(project).values()) == {"passed"}

"""GymTask's seed_argument, reuse and stored starts, nested MuJoCo state, and comparisons that are not paired."""

import json
import weakref
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import gymnasium
import mujoco
import numpy as np
import pytest
from toys import Counter, Slider, survives

from pytest_policyeval import GateFailed, GymTask, PolicyEvalError, SB3Callback, evaluate
from pytest_policyeval.tasks.gymnasium.simulation import GymSimulation

with_no_notice = pytest.mark.filterwarnings("error::UserWarning")

XML = """<mujoco><worldbody><body><joint type="slide" axis="1 0 0"/><geom size="{size}"/></body></worldbody></mujoco>"""


class Cube(Counter):
    """Keeps its simulator two objects deep, and draws a size that no observation shows as it is built."""

    def __init__(self, seed=None):
        model = mujoco.MjModel.from_xml_string(XML.format(size=np.random.default_rng(seed).uniform(0.1, 0.2)))
        self.sim = SimpleNamespace(parts=[SimpleNamespace(state=mujoco.MjData(model))])

    @property
    def state(self):
        return self.sim.parts[0].state

    def reset(self, *, seed=None, options=None):
        mujoco.mj_resetData(self.state.model, self.state)
        return super().reset(seed=seed)

    def outcome(self, action):
        mujoco.mj_step(self.state.model, self.state)
        return super().outcome(action)


def push(observation):
    return np.ones((len(observation), 1))


def earns(episode):
    episode.check("earned", episode.total_reward > 0)


@with_no_notice
def test_nested_state_is_in_the_digest_and_is_given_to_rules():
    class Moves(Cube):
        def outcome(self, action):
            self.state.qvel[0] = action[0]
            return 0.0, *super().outcome(action)[1:]

    def position(episode):
        episode.metric("x", episode.mj_data.qpos[0])

    result = evaluate(push, GymTask(lambda: Moves(0)), compare="noop", episodes=2, rules=position)
    assert result.metrics["x"].values == pytest.approx([5 * 0.002] * 2)
    assert result.episodes[0].digest != result.baseline.episodes[0].digest


@pytest.mark.parametrize("with_kinematics", [False, True])
def test_nested_state_that_diverges_is_a_simulation_problem(with_kinematics):
    class BlowsUp(Cube):
        def __init__(self, seed):
            super().__init__(seed)
            if with_kinematics:
                self.data = mujoco.MjData(self.state.model)

        def outcome(self, action):
            self.state.qvel[0] = 1e20 * (self.episode_seed == 1)
            return super().outcome(action)

    with pytest.warns(UserWarning, match="simulation problem in 1 of 3"):
        result = evaluate(push, GymTask(lambda: BlowsUp(0)), episodes=3, rules=survives)
    assert [row.success for row in result.episodes] == [True, False, True]


@with_no_notice
def test_the_largest_of_several_nested_models_is_the_scene():
    class WithKinematics(Cube):
        def __init__(self):
            super().__init__(0)
            self.sim.parts.insert(0, SimpleNamespace(state=mujoco.MjData(mujoco.MjModel.from_xml_string("<mujoco/>"))))

        state = property(lambda self: self.sim.parts[1].state)

    result = evaluate(push, GymTask(WithKinematics), episodes=1, rules=lambda e: e.metric("time", e.mj_data.time))
    assert result.metrics["time"].mean == pytest.approx(0.01)


@with_no_notice
def test_state_that_is_not_stepped_or_not_found_gets_a_notice():
    class NeverSteps(Cube):
        outcome = Counter.outcome

    class Hidden(Counter):
        def observe(self):
            return np.array([self.episode_seed, mujoco.mj_version()], float)

    for factory in (lambda: NeverSteps(0), Hidden):
        with pytest.warns(UserWarning, match="No MuJoCo state"):
            evaluate(push, GymTask(factory), episodes=2)
    assert len(evaluate("random", "CartPole-v1", episodes=2).episodes) == 2


@with_no_notice
def test_seed_argument_gives_each_episode_its_seed():
    def size(episode):
        episode.metric("size", episode.mj_data.model.geom_size[0, 0])
        earns(episode)

    task = GymTask(Cube, seed_argument="seed")
    result = evaluate(push, task, compare="noop", episodes=6, batch=4, seed=1, rules=size)
    expected = [np.random.default_rng(row.seed).uniform(0.1, 0.2) for row in result.episodes]
    assert list(result.metrics["size"].values) == list(result.baseline.metrics["size"].values) == expected
    assert (result.compare().paired, result.compare().approximate) == (True, False)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("early_stop", [False, True])
def test_sides_that_met_other_models_are_never_called_paired(tmp_path, early_stop):
    with pytest.raises(GateFailed, match="not paired, and approximate") as failed:
        evaluate(
            "noop",
            GymTask(Cube),
            compare=push,
            episodes=20,
            rules=earns,
            spot_check=False,
            fail_if_worse=True,
            early_stop=early_stop,
            out=tmp_path,
            record=0,
        )
    assert "egressed" not in str(failed.value)
    (evaluation,) = json.loads((tmp_path / "report.json").read_text())["evaluations"]
    assert (evaluation["comparison"]["paired"], evaluation["comparison"]["approximate"]) == (False, True)
    assert "in different models" in evaluation["notices"][0]["text"]
    assert "regression" not in [step["kind"] for step in evaluation["next"]]
    page = (tmp_path / "report.html").read_text()
    assert "not paired" in page.replace("\N{NO-BREAK SPACE}", " ")
    assert "on the same episodes" not in page


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tolerance_is_not_shown_on_episodes_that_are_not_paired(tmp_path):
    evaluate(push, GymTask(Cube), compare=push, episodes=40, rules=earns, tolerance=0.3, out=tmp_path, record=0)
    (gate,) = json.loads((tmp_path / "report.json").read_text())["evaluations"][0]["gates"]
    assert "shown" not in gate["message"]
    assert "approximate" in gate["message"]


class Windy(Counter):
    """Draws a wind as it is built, which shows only in the rewards, from step 50 on."""

    def __init__(self):
        self.wind = np.random.default_rng().uniform()

    def outcome(self, action):
        return self.wind * (self.t >= 50) + action[0], False, self.t == 60, {}


def test_a_world_that_no_start_shows_is_not_paired_either():
    with pytest.warns(UserWarning, match="not seeded.*seed_argument"):
        result = evaluate(push, GymTask(Windy), compare="noop", episodes=8, rules=earns)
    assert not result.compare().paired


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"seed_argument": "sead"}, "takes no such keyword"),
        ({"seed_argument": True}, "name of a keyword"),
        ({"seed_argument": "seed", "env_kwargs": {"seed": 1}}, "also gives it a fixed value"),
        ({"seed_argument": "seed", "splits": {"far": {"seed": 1}}}, "also gives it a fixed value"),
        ({"seed_argument": "seed", "reuse": True}, "leave out reuse"),
        ({"reuse": "no"}, "reuse"),
        ({"starts": [1]}, "go together"),
        ({"set_start": print}, "go together"),
        ({"starts": [], "set_start": print}, "has 0 entries"),
        ({"starts": "starts.npy", "set_start": print}, "Load the starts"),
        ({"starts": 50, "set_start": print}, "list or an array"),
        ({"starts": iter([1]), "set_start": print}, "list or an array"),
        ({"starts": [1], "set_start": 1}, "must be a function"),
    ],
)
def test_bad_arguments_are_refused(keywords, message):
    with pytest.raises(PolicyEvalError, match=message):
        GymTask(Cube, **keywords)


@with_no_notice
def test_reuse_builds_one_environment_for_each_row_and_changes_no_episode():
    built = []

    def make():
        built.append(weakref.ref(env := Cube(0)))
        return env

    kept = evaluate(push, GymTask(make, reuse=True), compare="random", episodes=30, spot_check=False)
    assert len(built) == 4
    made = evaluate(push, GymTask(make), compare="random", episodes=30, batch=4)
    assert (kept.episodes, kept.baseline.episodes) == (made.episodes, made.baseline.episodes)


class WearsOut(Cube):
    """Gets heavier with each reset, which only its model shows."""

    def reset(self, **keywords):
        self.state.model.body_mass[1] += 1
        return super().reset(**keywords)


class Tires(Cube):
    """Pays less after its first episode."""

    steps_ever = 0

    def outcome(self, action):
        self.steps_ever += 1
        return float(self.steps_ever <= 5), *super().outcome(action)[1:]


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("env", [WearsOut, Tires])
def test_an_environment_that_leaks_across_resets_is_caught(env, batch):
    with pytest.raises(PolicyEvalError, match=r"keep something across a reset.*Leave out reuse=True"):
        evaluate(push, GymTask(lambda: env(0), reuse=True), episodes=8, batch=batch)
    assert len(evaluate(push, GymTask(lambda: env(0)), episodes=8, batch=batch).episodes) == 8


@pytest.mark.parametrize("batch", [1, 2, 4])
def test_reuse_of_environments_that_each_drew_their_own_world_is_caught(batch):
    with pytest.raises(PolicyEvalError, match="draws something as it is built"):
        evaluate(push, GymTask(Cube, reuse=True), episodes=8, batch=batch)


def test_reuse_that_would_freeze_a_draw_from_the_global_generator_is_caught():
    with pytest.raises(PolicyEvalError, match="from how they were built"):
        evaluate(push, GymTask(lambda: Cube(np.random.randint(1000)), reuse=True), episodes=8)


def test_what_a_rare_episode_leaves_behind_is_caught_in_the_last_batch():
    class Latches(Cube):
        latched = False

        def outcome(self, action):
            self.latched |= self.episode_seed in range(20, 24)
            return float(self.latched), *super().outcome(action)[1:]

    with pytest.raises(PolicyEvalError, match=r"episode 37 of env .* keep something across a reset"):
        evaluate(push, GymTask(lambda: Latches(0), reuse=True), episodes=40)


def test_noise_in_a_reused_environment_is_only_a_notice():
    class Noisy(Cube):
        def outcome(self, action):
            return np.random.default_rng().uniform(), *super().outcome(action)[1:]

    with pytest.warns(UserWarning, match="cannot tell that from a leak"):
        evaluate(push, GymTask(lambda: Noisy(0), reuse=True), episodes=8)


@pytest.mark.filterwarnings("ignore:The task was simulated on a GPU")
def test_a_task_that_says_it_is_on_a_gpu_still_has_a_start_replayed(monkeypatch):
    class Counts(Cube):
        resets = 0

        def reset(self, *, seed=None, options=None):
            self.resets += 1
            return super().reset(seed=seed + 100 * self.resets)

    # Only the flag is set: everything runs on the CPU.
    flagged = property(lambda self: replace(self._setup, on_gpu=True), lambda self, new: vars(self).update(_setup=new))
    monkeypatch.setattr(GymSimulation, "setup", flagged, raising=False)
    with pytest.raises(PolicyEvalError, match="started differently in a used environment"):
        evaluate(push, GymTask(lambda: Counts(0), reuse=True), episodes=8)
    assert len(evaluate(push, GymTask(lambda: Cube(0), reuse=True), episodes=8).episodes) == 8


class Placed(Cube):
    def __init__(self):
        super().__init__(0)

    def observe(self):
        return np.array([self.state.qpos[0], self.t])

    def outcome(self, action):
        super().outcome(action)
        return self.state.qpos[0], False, True, {}


def place(env, start):
    env.state.qpos[0] = start[0]
    # This is a copy, and the bank keeps its value.
    start[0] = -1
    return env.observe()


BANK = np.arange(1.0, 8.0)[:, None]


def banked(bank=BANK, env=Placed, **keywords):
    return GymTask(env, **({"starts": bank, "set_start": place} | keywords))


@pytest.mark.parametrize(("seed", "batch", "reuse"), [(0, 64, False), (3, 2, True), (400, 3, False)])
@with_no_notice
def test_episode_i_has_start_i_at_any_seed_and_width(seed, batch, reuse):
    result = evaluate(push, banked(reuse=reuse), seed=seed, batch=batch)
    assert [row.total_reward for row in result.episodes] == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.filterwarnings("ignore:.*distinct episodes")
@pytest.mark.parametrize(("episodes", "notice"), [(3, "Only the first 3 of the 7"), (100, "The first 2 ran once more")])
def test_another_number_of_episodes_gets_a_notice(episodes, notice):
    with pytest.warns(UserWarning, match=notice):
        result = evaluate(push, banked(), episodes=episodes)
    assert [row.total_reward for row in result.episodes] == [1 + number % 7 for number in range(episodes)]


@with_no_notice
def test_wrappers_see_the_stored_start_as_the_first_observation():
    seen = []
    task = banked(env=lambda: gymnasium.wrappers.FrameStackObservation(Placed(), 2))
    evaluate(lambda observation: seen.append(observation) or push(observation), task, batch=7, spot_check=False)
    assert seen[0][:, :, 0].tolist() == [[start, start] for start in range(1, 8)]


def test_set_start_may_reset_with_options():
    def at(env, x):
        return env.reset(options={"low": x, "high": x})[0]

    first = []
    task = GymTask("CartPole-v1", starts=[0.01, 0.02], set_start=at, max_steps=1)
    evaluate(lambda seen: first.append(seen[:2, 0]) or np.zeros(len(seen), int), task, spot_check=False)
    assert np.allclose(first, [[0.01, 0.02]])


@pytest.mark.parametrize("returned", [None, (np.zeros(2), {}), np.zeros(3)])
def test_set_start_must_return_the_observation(returned):
    with pytest.raises(PolicyEvalError, match=r"must return the first observation alone.*shape \(2,\)"):
        evaluate(push, banked(set_start=lambda env, start: returned))


def test_an_observation_from_before_the_start_gets_a_notice():
    def too_early(env, start):
        observation = env.observe()
        place(env, start)
        return observation

    with pytest.warns(UserWarning, match="same observation as the reset before it"):
        evaluate(push, banked(set_start=too_early))


def test_what_a_bank_cannot_do_is_refused():
    with pytest.raises(PolicyEvalError, match="cannot stop early"):
        evaluate(push, banked(), rules=earns, require_success=0.1, early_stop=True)
    with pytest.raises(PolicyEvalError, match="a and b have one bank"):
        evaluate(push, {"a": banked(), "b": banked(BANK.copy())}, seeds="independent")
    with pytest.raises(PolicyEvalError, match="a has 7 and b has 3"):
        evaluate(push, {"a": banked(), "b": banked(BANK[:3])})
    assert len(evaluate(push, {"a": banked(), "b": banked(BANK + 10)}, seeds="independent").episodes) == 14


def test_banks_of_files_with_equal_names_are_two_banks():
    def task(folder):
        return banked([f"/{folder}/0.npy"], set_start=lambda env, path: place(env, [len(path)]))

    assert len(evaluate(push, {"a": task("a"), "b": task("bb")}, seeds="independent").episodes) == 2


def test_banks_that_differ_only_deep_inside_are_two_banks():
    def task(x):
        start = {"scene": {"objects": {"cube": {"pose": [x]}}}}
        return banked([start], set_start=lambda env, start: place(env, start["scene"]["objects"]["cube"]["pose"]))

    assert len(evaluate(push, {"a": task(1.0), "b": task(2.0)}, seeds="independent").episodes) == 2


def test_choosing_the_best_checkpoint_on_a_bank_gets_a_warning():
    with pytest.warns(UserWarning, match="overstated"):
        SB3Callback(banked(), rules=earns, best_path="best")


def test_an_undecided_gate_does_not_advise_more_of_the_same_starts():
    with pytest.raises(GateFailed, match="would only repeat the stored starts"):
        evaluate(push, banked(), rules=earns, gates=[lambda result: result.require_success(0.9, proven=True)])


def test_a_mujoco_task_reads_a_bank_by_episode_number():
    class Banked(Slider):
        def reset(self, sim):
            sim.qpos[:] = BANK[sim.numbers % len(BANK)]

        def signals(self, sim):
            return {"x": sim.qpos[:, 0]}

    result = evaluate("noop", Banked(), episodes=7, batch=3, seed=5, rules=lambda e: e.metric("x", e.final["x"]))
    assert list(result.metrics["x"].values) == [1, 2, 3, 4, 5, 6, 7]
    for early_stop in (False, True):
        # The second run would find its batches in the cache.
        with pytest.raises(PolicyEvalError, match="cannot stop early") if early_stop else nullcontext():
            evaluate("noop", Banked(), episodes=7, rules=survives, require_success=1, early_stop=early_stop, cache="c")


BANKED_TEST = """
import numpy as np, pytest
from pytest_policyeval import GymTask

def at(env, x):
    return env.reset(options={"low": x, "high": x})[0]

task = GymTask("CartPole-v1", starts=np.load("bank.npy"), set_start=at, reuse=True)
pytestmark = pytest.mark.policyeval(task=task, policy="noop")

@pytest.mark.success_rule
def test_lasts(episode):
    assert episode.survived
"""


def test_a_bank_under_pytest_with_workers_the_cache_and_a_replay(project):
    project.write("test_bank.py", BANKED_TEST)
    np.save(project.path / "bank.npy", np.linspace(-0.1, 0.1, 9))
    assert project.run("--policy-cache=cache").code == 0
    first, evaluation = project.csv_bytes(), project.evaluation()
    tested = evaluation["tested"]
    assert (tested["episodes"], tested["batch"], tested["bank"]["size"]) == (9, 4, 9)
    assert project.run("-n2").code == 0
    assert project.csv_bytes() == first
    steps = project.rows()[8]["steps"]
    assert project.run("test_bank.py::test_lasts[episode-8]").says(f"{steps} steps")
    np.save(project.path / "bank.npy", np.linspace(0.1, -0.1, 9))
    assert project.run("--policy-cache=cache").code == 0
    assert project.rows()[0]["steps"] == steps

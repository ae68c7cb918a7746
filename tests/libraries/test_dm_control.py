"""dm_control's environments against plain loops. It is in the test extra, and tox -e aloha has an older one."""

import os

import numpy as np
import pytest
from recipes import outcomes, recipe

from pytest_policyeval import GymTask, PolicyEvalError, evaluate
from pytest_policyeval.cli.main import main

# dm_control picks its backend as it is imported, and these tests render nothing.
with pytest.MonkeyPatch.context() as patch:
    patch.setenv("MUJOCO_GL", os.environ.get("MUJOCO_GL", "disable"))
    suite = pytest.importorskip("dm_control.suite")

import dm_env
from dm_control import manipulation
from dm_control.suite import cartpole

BALANCER = """
import numpy as np

def act(observation):
    position, velocity = observation["position"], observation["velocity"]
    return np.clip(0.2 * position[:, :1] + 6 * position[:, 2:] + velocity @ [[0.4], [1.0]], -1, 1)
"""


def play(env, act):
    step, steps, total = env.reset(), 0, 0.0
    while not step.last():
        step = env.step(act({name: np.array([value]) for name, value in step.observation.items()})[0])
        steps, total = steps + 1, total + step.reward
    return steps, total


def short(domain="cartpole", task="balance", **keywords):
    return suite.load(domain, task, task_kwargs={"time_limit": 0.2, **keywords})


def steady(size):
    return lambda observation: np.full((len(next(iter(observation.values()))), size), 0.05)


def test_the_recipe_equals_a_plain_loop(project):
    project.write("test_dm.py", recipe("dm_control"))
    project.write("balancer.py", BALANCER)
    assert project.run("--policy=balancer:act", "--compare=noop", "--episodes=3", MUJOCO_GL="disable").code == 0
    scope = {}
    exec(BALANCER, scope)
    expected = []
    for act in (scope["act"], lambda observation: np.zeros((1, 1))):
        for seed in range(3):
            steps, total = play(suite.load("cartpole", "balance", task_kwargs={"random": seed}), act)
            expected.append((total >= 950, steps, total))
    assert outcomes(sorted(project.rows(), key=lambda row: row["role"] == "baseline")) == expected
    assert [success for success, _, _ in expected] == [True] * 3 + [False] * 3
    evaluation = project.evaluation()
    assert (evaluation["notices"], evaluation["comparison"]["paired"]) == ([], True)
    assert {row["ended_by"] for row in project.rows()} == {"time limit"}
    assert (evaluation["tested"]["dt"], evaluation["tested"]["max_steps"]) == (0.01, 1000)


@pytest.mark.parametrize("reuse", [False, True])
def test_a_suite_task_is_seeded_with_no_glue(reuse):
    # The reacher's target is drawn into the model.
    result = evaluate(steady(2), GymTask(lambda: short("reacher", "easy"), reuse=reuse), episodes=5, batch=2)
    expected = []
    for seed in range(5):
        env = short("reacher", "easy", random=seed)
        expected.append(play(env, steady(2)))
    assert [(row.steps, row.total_reward) for row in result.episodes] == expected
    assert len({row.start for row in result.episodes}) == len({row.model for row in result.episodes}) == 5


def test_composer_compiles_a_new_model_at_each_reset():
    def reach(seed=None):
        env = manipulation.load("reach_site_features", seed=seed)
        env._time_limit = 0.2
        return env

    final = []

    def lasts(episode):
        final.append(episode.mj_data.qpos)
        assert episode.survived

    result = evaluate(steady(9), GymTask(reach), episodes=2, rules=lasts)
    for seed, row in enumerate(result.episodes):
        env = reach(seed)
        assert (row.steps, row.total_reward) == play(env, steady(9))
        assert np.array_equal(final[seed], env.physics.data.qpos)
    assert result.success.count == 2


def test_a_task_that_ends_with_a_discount_of_one_has_not_survived():
    class Stops(cartpole.Balance):
        def get_termination(self, physics):
            return 1.0 if physics.time() > 0.045 else None

    def make():
        env = short()
        env._task = Stops(swing_up=False, sparse=False)
        return env

    assert [(row.steps, row.ending) for row in evaluate("noop", GymTask(make), episodes=1).episodes] == [
        (5, "terminated")
    ]


def test_a_physics_error_is_a_simulation_problem_of_its_episode():
    def blow_up(env, info):
        if env.task.random.uniform() < 0.02:
            env.physics.data.qvel[:] = 1e20
        return {}

    with pytest.warns(UserWarning, match="simulation problem"):
        result = evaluate("noop", GymTask(short, signals=blow_up), episodes=12)
    assert {row.ending for row in result.episodes} == {"time limit", "simulation problem"}


class Repeats(dm_env.Environment):
    def __init__(self, env):
        self._env = env

    def step(self, action):
        self._env.step(action)
        return self._env.step(action)

    def reset(self):
        return self._env.reset()

    def action_spec(self):
        return self._env.action_spec()

    def observation_spec(self):
        return self._env.observation_spec()


def test_a_wrapper_that_repeats_actions_has_longer_steps():
    (row,) = evaluate("noop", GymTask(lambda: Repeats(short())), episodes=1).episodes
    assert (row.steps, row.duration, row.ending) == (10, 0.2, "time limit")


def test_a_later_max_steps_is_not_reached():
    (row,) = evaluate("noop", GymTask(short, max_steps=30), episodes=1).episodes
    assert (row.steps, row.ending) == (20, "cut short")


def test_stored_starts():
    def set_start(env, angle):
        with env.physics.reset_context():
            env.physics.data.qpos[1] = angle
        return env.task.get_observation(env.physics)

    angles = []
    task = GymTask(short, starts=[0.1, 0.2, 0.3], set_start=set_start, max_steps=1)
    evaluate(lambda seen: angles.append(seen["position"][:3, 2]) or steady(1)(seen), task, spot_check=False)
    assert np.allclose(angles, [np.sin([0.1, 0.2, 0.3])])


class Corridor(dm_env.Environment):
    """A dm_env environment that is not dm_control's."""

    def __init__(self, reward=1.0):
        self.reward = reward

    def reset(self):
        self.steps = 0
        return dm_env.restart(np.random.rand(1))

    def step(self, action):
        self.steps += 1
        ending = dm_env.termination if action == 1 else dm_env.truncation
        return (ending if self.steps == 3 else dm_env.transition)(self.reward, np.zeros(1))

    def action_spec(self):
        return dm_env.specs.DiscreteArray(2)

    def observation_spec(self):
        return dm_env.specs.Array((1,), float)


@pytest.mark.filterwarnings("ignore:No MuJoCo state")
@pytest.mark.parametrize(("action", "ending"), [(0, "time limit"), (1, "terminated")])
def test_the_discount_tells_the_endings_of_another_environment_apart(action, ending):
    result = evaluate(lambda seen: np.full(len(seen), action), GymTask(Corridor), episodes=2)
    assert [(row.total_reward, row.ending) for row in result.episodes] == [(3, ending)] * 2


def test_several_rewards_are_refused():
    with pytest.raises(PolicyEvalError, match="must be one number"):
        evaluate("noop", GymTask(lambda: Corridor(np.ones(2))), episodes=1)


def test_init_writes_a_test_that_runs(project, capsys):
    assert main(["init", str(project.path), "--env=dm_control/ball_in_cup-cach"]) == 2
    assert "ball_in_cup-catch" in capsys.readouterr().err
    assert main(["init", str(project.path), "--env=dm_control/ball_in_cup-catch"]) == 0
    assert project.run("--episodes=2", MUJOCO_GL="disable").code == 0
    assert [row["steps"] for row in project.rows()] == ["1000"] * 2

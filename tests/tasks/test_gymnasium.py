import gymnasium
import mujoco
import numpy as np
import pytest
import torch
from gymnasium import spaces
from toys import Counter

from pytest_policyeval import GymTask, PolicyEvalError, evaluate


def wobble(observation, size):
    """Elementwise, so that it gives the same bits for one row as for a batch."""
    x = observation[..., :size] * 3
    return 0.4 * x / (1 + abs(x))


@pytest.mark.parametrize(
    "name",
    ["InvertedPendulum", "InvertedDoublePendulum", "HalfCheetah", "Hopper", "Walker2d", "Ant", "Reacher", "Humanoid"],
)
def test_steps_and_returns_equal_a_plain_loops(name):
    env = gymnasium.make(f"{name}-v5", max_episode_steps=120)
    (size,) = env.action_space.shape
    expected = []
    for seed in range(5):
        (observation, _), steps, total, done = env.reset(seed=seed), 0, 0.0, False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(wobble(observation, size))
            steps, total, done = steps + 1, total + float(reward), terminated or truncated
        expected.append((steps, total, "terminated" if terminated else "time limit"))
    result = evaluate(lambda o: wobble(o, size), GymTask(f"{name}-v5", max_steps=120), episodes=5, batch=2)
    assert [(row.steps, row.total_reward, row.ending) for row in result.episodes] == expected


def test_mj_data_and_info_are_those_of_the_ending_step():
    def rule(episode):
        data = episode.mj_data
        assert isinstance(data, mujoco.MjData)
        assert data.time == pytest.approx(episode.duration)
        assert data.qpos[0] == episode.info["x_position"] == episode.final["x_position"]
        assert data.body("torso").xpos[0] == pytest.approx(data.qpos[0], abs=1e-12)

    assert evaluate("random", "Hopper-v5", rules=[rule], episodes=4, batch=2).success.count == 4


def with_spaces(action_space, reward):
    class Env(Counter):
        observation_space = spaces.Dict(
            {
                "state": spaces.Box(-9, 9, (2,), np.float64),
                "camera": spaces.Dict({"image": spaces.Box(0, 255, (4, 4, 3), np.uint8)}),
                "room": spaces.Discrete(99),
                "order": spaces.Text(20),
            }
        )

        def observe(self):
            image = np.full((4, 4, 3), self.t, np.uint8)
            return {"state": np.ones(2), "camera": {"image": image}, "room": self.episode_seed, "order": f"go {self.t}"}

        def outcome(self, action):
            assert self.action_space.contains(action)
            return reward(action), False, self.t == 5, {}

    Env.action_space = action_space
    return GymTask(Env)


MIXED = spaces.Dict({"move": spaces.Box(-1, 1, (2,)), "grip": spaces.Discrete(2)})


def test_dict_image_and_text_observations_reach_a_module_and_a_function_each_in_its_own_types():
    seen = []

    class Module(torch.nn.Module):
        def forward(self, observation):
            seen.append(observation)
            return {"move": observation["state"] * 3, "grip": observation["room"] % 2}

    def function(observation):
        seen.append(observation)
        return {"move": np.zeros((3, 2), np.float32), "grip": [1, 1, 1]}

    task = with_spaces(MIXED, lambda action: action["move"].sum() + action["grip"])
    result = evaluate(Module(), task, compare=function, episodes=3, batch=3)
    assert [row.total_reward for row in result.episodes + result.baseline.episodes] == [10, 15, 10, 5, 5, 5]
    module, plain = (next(o for o in seen if isinstance(o["room"], kind)) for kind in (torch.Tensor, np.ndarray))
    assert (module["state"].dtype, module["camera"]["image"].dtype) == (torch.float32, torch.uint8)
    assert (plain["state"].dtype, plain["camera"]["image"].shape) == (np.float64, (3, 4, 4, 3))
    assert (module["order"], plain["order"]) == (["go 0"] * 3, ["go 0"] * 3)


@pytest.mark.parametrize("policy", ["noop", "random"])
@pytest.mark.parametrize(
    "space",
    [
        MIXED,
        spaces.Discrete(3, start=2),
        spaces.MultiDiscrete([2, 5]),
        spaces.MultiBinary(3),
        spaces.Box(1, np.inf, (2, 2)),
    ],
)
def test_the_built_in_policies_stay_inside_every_action_space(policy, space):
    assert evaluate(policy, with_spaces(space, lambda action: 1), episodes=3).metrics["total_reward"].mean == 5


@pytest.mark.parametrize(
    ("task", "action", "message"),
    [
        ("Pendulum-v1", np.zeros(4), r"shape \(4,\), but the task takes \(4, 1\)"),
        ("Pendulum-v1", np.zeros((1, 1)), r"shape \(1, 1\), but the task takes \(4, 1\)"),
        ("Hopper-v5", np.zeros((4, 1)), r"shape \(4, 1\), but the task takes \(4, 3\)"),
        ("Hopper-v5", np.zeros((4, 8, 3)), "chunk option"),
        ("Hopper-v5", (np.zeros((4, 3)), None), "returned a tuple"),
        ("Hopper-v5", None, "returned a NoneType"),
        ("CartPole-v1", np.zeros((4, 2)), "argmax"),
        ("CartPole-v1", np.full(4, 0.7), "float64 actions"),
        ("CartPole-v1", np.full(4, 2), "chose action 2"),
        (with_spaces(MIXED, None), {"move": np.zeros((4, 2))}, "takes a dict of 'grip', 'move'"),
    ],
)
def test_actions_of_another_shape_are_never_broadcast(task, action, message):
    with pytest.raises(PolicyEvalError, match=message):
        evaluate(lambda observation: action, task, episodes=4, batch=4)


def test_environments_that_share_a_buffer_keep_their_own_observations():
    class Shares(Counter):
        buffer = np.zeros(2)

        def observe(self):
            self.buffer[:] = super().observe()
            return self.buffer

    rows = evaluate(lambda o: o[:, :1] / 10, GymTask(Shares), episodes=3).episodes
    assert [row.total_reward for row in rows] == pytest.approx([0, 0.5, 1])


@pytest.mark.parametrize("library", [np, torch])
def test_a_flag_that_is_overwritten_in_place_keeps_the_value_of_each_step(library):
    class Bumps(Counter):
        def __init__(self):
            super().__init__()
            self.is_bumping = library.asarray(False)

        def outcome(self, action):
            self.is_bumping[...] = self.t == 2
            return 0.0, False, self.t == 5, {}

    task = GymTask(Bumps, safety_events=lambda env, info: {"bump": env.is_bumping})
    rows = evaluate("noop", task, episodes=2).episodes
    assert [row.metrics["safety_events"] for row in rows] == [1, 1]


SHARED = Counter()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GymTask(lambda: SHARED), "same environment twice"),
        (lambda: GymTask(Counter()), r"Write GymTask\(lambda"),
        (lambda: Counter(), r"write GymTask\(lambda"),
        (lambda: GymTask(lambda: gymnasium.make_vec("CartPole-v1", 2)), "not a vector environment"),
        (lambda: "Hoper-v5", "Did you mean: `Hopper`"),
        (lambda: GymTask(Counter, endings=lambda env, info: {"far": 0.3}), "must be True or False"),
        (lambda: GymTask(Counter, signals={"x": 1}), "must be a function"),
    ],
)
def test_a_wrong_environment_says_what_to_write(make, message):
    with pytest.raises(PolicyEvalError, match=message):
        evaluate("noop", make(), episodes=2)

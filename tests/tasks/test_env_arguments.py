"""Each environment gets its own copy of its arguments."""

import itertools
import threading
from functools import partial
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from toys import SLIDER, Counter

from pytest_policyeval import GymTask, PolicyEvalError, TensorTask, evaluate


class Windy(Counter):
    def __init__(self, config):
        self.config = config

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.config["wind"] = self.np_random.uniform()
        return self.observe(), {}

    def outcome(self, action):
        return 0.0, False, self.t == 3, {"wind": self.config["wind"]}


def upright(episode):
    episode.check("not blown over", episode.final["wind"] < 0.7)


@pytest.fixture
def registered():
    gymnasium.register("Windy-v0", Windy)
    yield
    del gymnasium.registry["Windy-v0"]


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize(
    "make",
    [
        lambda config: GymTask(Windy, env_kwargs={"config": config}),
        lambda config: GymTask("Windy-v0", env_kwargs={"config": config}),
        lambda config: GymTask(Windy, env_kwargs={"config": {}}, splits={"windy": {"config": config}}),
        lambda config: GymTask(partial(Windy, config)),
        lambda config: GymTask(partial(Windy, config=config)),
    ],
    ids=["env_kwargs", "id", "split", "partial", "partial with a keyword"],
)
@pytest.mark.parametrize("extra", [None, threading.Lock()], ids=["plain", "with a lock"])
def test_an_environment_that_writes_to_its_config(make, extra):
    config = {"wind": 0.0, "extra": extra}
    task = make(config)
    result = evaluate("noop", task, rules=upright, split=next(iter(task.splits), None))
    assert [row.success for row in result.episodes] == [np.random.default_rng(n).uniform() < 0.7 for n in range(100)]
    assert (result.success.count, config["wind"]) == (67, 0)


def test_a_vector_factory_that_writes_to_its_config():
    class Weighed(Counter):
        def __init__(self, mass):
            self.mass = mass

        def outcome(self, action):
            return self.mass, False, True, {}

    def make(config, num_envs, seed, device):
        config["mass"] *= 2
        return SyncVectorEnv([partial(Weighed, config["mass"])] * num_envs)

    rows = evaluate("noop", TensorTask(partial(make, {"mass": 1.0})), episodes=4, batch=2).episodes
    assert [row.total_reward for row in rows] == [2] * 4


class Reads(Counter):
    """Its one reward is what `read` makes of `source`."""

    def __init__(self, source, read):
        self.source, self.read = source, read

    def outcome(self, action):
        return float(self.read(self.source)), False, True, {}


def rewards(source, read, **keywords):
    task = GymTask(Reads, env_kwargs={"source": source, "read": read}, **keywords)
    return [row.total_reward for row in evaluate("noop", task, episodes=3).episodes]


def test_generators_and_iterators_are_not_made_to_repeat():
    assert rewards(np.random.default_rng(5), lambda rng: rng.random()) == list(np.random.default_rng(5).random(3))
    assert rewards(itertools.count(), next) == [0, 1, 2]


def test_a_large_array_is_shared_and_may_not_be_written_to():
    terrain = np.ones(200_000)
    assert rewards({"terrain": terrain}, lambda source: id(source["terrain"])) == [id(terrain)] * 3
    with pytest.raises(PolicyEvalError, match=r"argument 'source' was written to.*Have the environment copy it"):
        rewards({"terrain": terrain}, lambda source: source["terrain"].fill(2) or 0)


def test_a_callback_that_writes_to_the_original_is_refused():
    config = {"wind": 0.0}
    with pytest.raises(PolicyEvalError, match=r"argument 'source' was changed.*Change the copy on the env"):
        rewards(config, lambda source: source["wind"], reset=lambda env, seed: config.update(wind=seed))
    assert rewards(config, lambda c: c["wind"], reset=lambda env, seed: env.source.update(wind=seed)) == [0, 1, 2]


def test_so_is_one_that_writes_to_the_original_model():
    model = mujoco.MjModel.from_xml_string(SLIDER)
    with pytest.raises(PolicyEvalError, match="argument 'source' was changed"):
        rewards(model, lambda source: source.body_mass[1], reset=lambda env, seed: model.body_mass.fill(2))


def test_reading_the_original_is_not_taken_for_a_write():
    path = Path("terrain") / "hills"
    assert rewards(path, lambda source: len(str(source)), signals=lambda env, info: {"id": hash(path)}) == [13] * 3


CONFIG = {"wind": 0.0}


def test_a_callback_that_reads_the_original_is_refused_only_if_the_copy_changed():
    def signals(env, info):
        return {"wind": CONFIG["wind"]}

    with pytest.raises(PolicyEvalError, match="argument 'config', but the task's signals function holds the original"):
        evaluate("noop", GymTask(Windy, env_kwargs={"config": CONFIG}, signals=signals), rules=upright, episodes=2)
    assert rewards(CONFIG, len, signals=signals) == [1] * 3


def test_a_callback_may_read_the_original_where_the_environment_only_added_defaults():
    class Fills(Counter):
        def __init__(self, config):
            config.setdefault("dt", 0.1)

    config = {"goal": 3}
    task = GymTask(Fills, env_kwargs={"config": config}, signals=lambda env, info: {"left": config["goal"] - env.t})

    def overshoots(episode):
        assert episode.final["left"] == -2

    assert evaluate("noop", task, rules=overshoots).success.count == 100

"""A TensorTask's `reuse` and `measure`, on Gymnasium's vector API and on `step_tensor`."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv

from pytest_policyeval import PolicyEvalError, TensorTask, evaluate

AutoresetMode = getattr(gymnasium.vector, "AutoresetMode", None)
needs_modes = pytest.mark.skipif(AutoresetMode is None, reason="needs Gymnasium 1.1")


class Drifts:
    """step_tensor's contract, with a generator of its own."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs, seed, device):
        self.num_envs, self.generator = num_envs, torch.Generator().manual_seed(seed)

    def reset(self):
        self.x = torch.rand(self.num_envs, generator=self.generator)
        return self.x[:, None]

    def step_tensor(self, action):
        self.x = self.x - 0.2 * torch.rand(self.num_envs, generator=self.generator)
        return self.x[:, None], self.x, self.x < 0, self.x > 1, None


class SeededDrifts(Drifts):
    def seed(self, seed):
        self.generator.manual_seed(seed)


def cartpoles(num_envs, seed, device):
    return gymnasium.make_vec("CartPole-v1", num_envs, vectorization_mode="sync")


@pytest.mark.parametrize("factory", [cartpoles, SeededDrifts])
def test_reuse_makes_one_environment_and_changes_no_episode(factory):
    def run(reuse):
        def logged(num_envs, seed, device):
            env = factory(num_envs, seed, device)

            def close():
                log.append("closed")
                # Gymnasium 1.0 closes again, as it is freed, an environment that is not marked so.
                env.closed = True

            env.close = close
            log.append(seed)
            return env

        log = []
        evaluation = evaluate("random", TensorTask(logged, reuse=reuse), compare="noop", episodes=10, batch=4)
        return (evaluation.episodes, evaluation.baseline.episodes), log

    (fresh, fresh_log), (reused, reused_log) = run(False), run(True)
    assert reused == fresh
    assert len({row.start for row in reused[0]}) == 10
    assert reused_log == [0, "closed"]
    assert {0, 4, 8} < set(fresh_log)


LEAKS = {
    "the start": "self.x += self.steps",
    "only later steps": "self.wear = self.steps",
    "a generator that only the factory seeds": "self.x = self.generator.random((self.num_envs, 1))",
}


@pytest.mark.parametrize("leak", LEAKS.values(), ids=LEAKS)
def test_an_environment_that_leaks_across_resets_is_exit_2(project, leak):
    project.write(
        "test_leak.py",
        f"""
        import os
        import gymnasium, numpy as np, pytest
        from pytest_policyeval import TensorTask

        class Wears:
            single_action_space = gymnasium.spaces.Box(-1, 1, (1,))

            def __init__(self, num_envs, seed, device):
                self.num_envs, self.generator = num_envs, np.random.default_rng(seed)
                self.steps = self.wear = 0

            def reset(self, seed):
                self.x = np.random.default_rng(seed).random((self.num_envs, 1))
                {leak}
                return self.x, {{}}

            def step(self, action):
                self.steps += 1
                self.x = self.x + self.wear
                return self.x, self.x[:, 0], self.x[:, 0] < 0, self.x[:, 0] < 0, {{}}

        task = TensorTask(Wears, max_steps=5, reuse=os.environ["REUSE"] == "yes")
        pytestmark = pytest.mark.policyeval(task=task, policy="random", episodes=8, batch=4)

        def test_ran(evaluation):
            assert len(evaluation.episodes) == 8
        """,
    )
    run = project.run(REUSE="yes")
    assert (run.code, run.says("the spot check found", "Leave out reuse=True")) == (2, True)
    assert project.run(REUSE="no").code == 0


@needs_modes
@pytest.mark.parametrize("mode", ["NEXT_STEP", "DISABLED"])
def test_measure_reads_an_ended_row_before_its_reset(mode):
    def factory(num_envs, seed, device):
        return SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * num_envs, autoreset_mode=AutoresetMode[mode])

    def measure(env):
        return {"angle": np.array([each.unwrapped.state[2] for each in env.envs])}

    def falls_at_its_end(episode):
        # CartPole ends beyond 12 degrees.
        assert (np.abs(episode.trace["angle"]) > np.radians(12)).tolist() == [False] * (episode.steps - 1) + [True]

    evaluation = evaluate("random", TensorTask(factory, measure=measure), rules=[falls_at_its_end], episodes=6)
    assert evaluation.success.count == 6


def test_measure_is_refused_where_it_would_read_the_next_episode():
    def resets_at_once(num_envs, seed, device):
        env = cartpoles(num_envs, seed, device)
        env.metadata = {"autoreset_mode": "SameStep"}
        return env

    for factory in (resets_at_once, Drifts):
        with pytest.raises(PolicyEvalError, match="so measure would read the next episode"):
            evaluate("noop", TensorTask(factory, measure=lambda env: {}), episodes=2)


def test_step_tensor_needs_a_seed_method_to_be_reused():
    with pytest.raises(PolicyEvalError, match=r"no seed\(\) method.*leave out reuse=True"):
        evaluate("noop", TensorTask(Drifts, reuse=True), episodes=2)


@pytest.mark.parametrize(
    ("options", "text"), [({"reuse": "no"}, "reuse must be True or False"), ({"measure": 3}, "must be a function")]
)
def test_bad_arguments(options, text):
    with pytest.raises(PolicyEvalError, match=text):
        TensorTask(cartpoles, **options)


def test_a_task_without_them_has_no_new_attribute_for_a_stamp_to_hash():
    assert vars(TensorTask(cartpoles, reuse=True, measure=vars)).keys() - vars(TensorTask(cartpoles)).keys() == {
        "_tensor_measure",
        "_tensor_reuse",
    }

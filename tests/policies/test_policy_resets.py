"""A policy's `reset` is found and called rightly, so no episode starts with another's state."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from toys import RULE, Slider

from pytest_policyeval import PerEpisode, PolicyEvalError, evaluate, load_policy

WIDTH = 4


def moves_forward(episode):
    episode.check("forward", episode.final["v"] > 0)


def successes(policy):
    """Evaluate three batches."""
    result = evaluate(policy, Slider(), rules=[moves_forward], episodes=3 * WIDTH, batch=WIDTH)
    return round(result.success.rate * 3 * WIDTH)


class Puller:
    """Pulls for 10 steps, which is a whole episode, and then pushes. Only leaked state can make it succeed."""

    def __init__(self):
        self.steps = np.zeros(WIDTH)

    def act(self, observation):
        self.steps += 1
        return np.where(self.steps > 10, 1.0, -1.0)[:, None]

    __call__ = act


class Plain(Puller):
    def reset(self):
        self.steps[:] = 0


class Dones(Puller):
    def reset(self, dones):
        self.steps[dones == 1] = 0


class OptionalDones(Puller):
    def reset(self, dones=None):
        if dones is not None:
            self.steps[dones] = 0


class TensorDones(Puller):
    def reset(self, dones):
        self.steps *= (1 - dones.float()).numpy()


class KeepMask(Puller):
    def reset(self, masks):
        self.steps *= masks


class ClearMask(Puller):
    def reset(self, mask):
        self.steps[mask] = 0


class EnvIds(Puller):
    def reset(self, env_ids):
        self.steps[env_ids] = 0


class BatchSize(Puller):
    def reset(self, batch_size, device):
        self.steps = torch.zeros(batch_size, device=device).numpy()


class Seeds(Puller):
    def reset(self, *, seeds):
        self.steps = np.zeros(len(seeds))


class OtherName(Puller):
    def reset_hidden_state(self):
        self.steps[:] = 0


class Holder:
    def __init__(self, inner):
        self.parts = {"agent": inner}

    def __call__(self, observation):
        return self.parts["agent"].act(observation)


class Forwarder:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __call__(self, observation):
        return self.inner(observation)


def act_with(agent, observation):
    return agent.act(observation)


def decorated(agent):
    @functools.wraps(agent.act)
    def wrapper(observation):
        return wrapper.__wrapped__(observation)

    return wrapper


def in_a_namespace(agent):
    run = SimpleNamespace(agents=[agent])
    return lambda observation: run.agents[0].act(observation)


WRAPPERS = {
    "itself": lambda agent: agent,
    "bound method": lambda agent: agent.act,
    "partial of a method": lambda agent: functools.partial(agent.act),
    "argument of a partial": lambda agent: functools.partial(act_with, agent),
    "closure": lambda agent: lambda observation: agent.act(observation),
    "default argument": lambda agent: lambda observation, agent=agent: agent.act(observation),
    "global": lambda agent: eval("lambda observation: agent.act(observation)", {"agent": agent}),
    "decorator": decorated,
    "namespace": in_a_namespace,
    "holder": Holder,
    "forwarder": Forwarder,
}


def test_with_no_reset_the_state_would_leak():
    """The other tests can fail: a second episode that starts from the first one's state pushes."""
    agent = Puller()
    assert [agent.act(None)[0, 0] for _ in range(11)] == [-1] * 10 + [1]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("agent", [Plain, Dones, Seeds])
def test_a_reset_is_found_through_wrappers(wrapper, agent):
    assert successes(WRAPPERS[wrapper](agent())) == 0


@pytest.mark.parametrize("wrapper", ["itself", "closure"])
@pytest.mark.parametrize("agent", [OptionalDones, TensorDones, KeepMask, ClearMask, EnvIds, BatchSize, OtherName])
def test_a_reset_is_called_as_its_signature_asks(wrapper, agent):
    assert successes(WRAPPERS[wrapper](agent())) == 0


def test_state_from_before_the_evaluation_is_cleared():
    agent = Plain()
    agent.steps += 50
    assert successes(lambda observation: agent.act(observation)) == 0


def test_an_agent_that_cannot_act_before_its_first_reset():
    agent = Seeds()
    del agent.steps
    assert successes(lambda observation: agent.act(observation)) == 0
    agent = BatchSize()
    del agent.steps
    assert successes(lambda observation: agent.act(observation)) == 0


def test_a_torch_module_with_a_mask_of_dones(project):
    project.write(
        "policies.py",
        """
        import torch

        class Dones(torch.nn.Module):
            h = None

            def reset(self, dones):
                if self.h is not None:
                    self.h[dones == 1] = 0

            def forward(self, observation):
                self.h = torch.ones(len(observation)) if self.h is None else self.h + 1
                return torch.where(self.h > 10, 1.0, -1.0)[:, None]
        """,
    )
    project.write("test_eval.py", RULE)
    assert project.run("--policy=policies:Dones", "--episodes=640").says("0 of 640")
    assert len(project.rows()) == 640


def test_a_recurrent_layer_inside_a_module_with_no_reset():
    class Memory(torch.nn.Module):
        steps = 0

        def reset(self):
            self.steps = 0

        def forward(self, observation):
            self.steps += 1
            return torch.full((len(observation), 1), 1.0 if self.steps > 10 else -1.0)

    assert successes(torch.nn.Sequential(Memory(), torch.nn.Identity())) == 0


def test_a_loaded_policy_inside_a_function_starts_afresh():
    loaded = load_policy(Plain(), Slider())
    assert successes(lambda observation: loaded(observation)) == 0


@pytest.mark.parametrize(
    ("wrapper", "words"),
    [
        ("itself", "keeps state from one batch to the next"),
        ("closure", r"reset\(which\) expects as which.*name the parameter seeds, dones"),
    ],
)
def test_a_parameter_of_unknown_meaning_is_refused(wrapper, words):
    class Unclear(Puller):
        def reset(self, which):
            self.steps[which == 1] = 0

    with pytest.raises(PolicyEvalError, match=words):
        successes(WRAPPERS[wrapper](Unclear()))


def test_the_only_parameter_of_a_policys_own_reset_gets_the_seeds_under_any_name():
    class Terse(Puller):
        def reset(self, s):
            self.steps[:], self.given = 0, list(s)

    policy = Terse()
    assert successes(policy) == 0
    assert policy.given == list(range(policy.given[0], policy.given[0] + len(policy.steps)))


def test_a_parameter_that_is_never_read_may_have_any_name():
    class Ignores(Puller):
        def reset(self, _):
            self.steps[:] = 0

    assert successes(Ignores()) == 0


def test_a_reset_that_takes_no_kind_of_mask_is_refused():
    class Broken(Puller):
        def reset(self, dones):
            self.steps[dones.rows] = 0

    with pytest.raises(PolicyEvalError, match=r"reset\(dones\) failed when asked to reset all \d+ rows"):
        successes(Broken())


class Normaliser:
    def __init__(self, learning):
        self.mean, self.count, self.learning = -5.0, 1000, learning

    def reset(self):
        self.mean, self.count = 5.0, 0

    def __call__(self, observation):
        if self.learning:
            self.count += 1
            self.mean += (observation.mean() - self.mean) / self.count
        return observation[:, :1] - self.mean


def test_frozen_statistics_are_not_reset():
    normaliser = Normaliser(learning=False)
    assert successes(lambda observation: np.sign(normaliser(observation))) == 3 * WIDTH
    assert normaliser.count == 1000


def test_statistics_that_still_update_are_refused_and_not_erased():
    normaliser = Normaliser(learning=True)
    with pytest.raises(PolicyEvalError, match=r"normaliser updates its running statistics.*Freeze"):
        successes(lambda observation: np.sign(normaliser(observation)))
    assert normaliser.count >= 1000


def test_state_that_first_changes_late_in_an_episode_is_reset():
    class Latch:
        pushing = False

        def reset(self):
            self.pushing = False

        def act(self, observation):
            action = np.full((len(observation), 1), 1.0 if self.pushing else -1.0)
            self.pushing = self.pushing or bool(observation[0, 1] < -0.75)
            return action

    agent = Latch()
    assert successes(lambda observation: agent.act(observation)) == 0


def test_episodes_that_would_share_one_agent_are_refused():
    agent = Plain()
    with pytest.raises(PolicyEvalError, match=r"share one Plain.*Make a new one"):
        successes(PerEpisode(lambda task: lambda observation: agent.act(observation)[0]))


def test_a_meter_that_a_policy_feeds_is_left_alone():
    class Meter:
        def __init__(self):
            self.reset()

        def reset(self):
            self.mean, self.count = 0.0, 0

        def update(self, value):
            self.count += 1
            self.mean += (value - self.mean) / self.count

    meter = Meter()

    def policy(observation):
        meter.update(0.01)
        return np.ones((len(observation), 1))

    evaluate(policy, Slider(), episodes=4, batch=2, spot_check=False)
    assert (meter.count, meter.mean) == (20, 0.01)

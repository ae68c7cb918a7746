"""Torch modules run in evaluation mode, on floats of their own type, and are left as they were found."""

import copy
import functools

import numpy as np
import pytest
import torch
from toys import Slider

from pytest_policyeval import PerEpisode, PolicyEvalError, evaluate, load_policy

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def moves_forward(episode):
    episode.check("forward", episode.final["v"] > 0)


def success_rate(policy, **options):
    return evaluate(policy, Slider(), rules=[moves_forward], episodes=16, batch=8, **options).success.rate


def pusher():
    """In evaluation mode it always pushes. In training mode it pulls in about half of the rows."""
    network = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Dropout(0.5))
    network[0].running_mean.fill_(-10)
    return network


class Agent:
    def __init__(self):
        self.net = pusher()

    def act(self, observation):
        return self.net(torch.as_tensor(observation[:, :1], dtype=torch.float32))


class Slotted:
    __slots__ = ("agents",)

    def __init__(self, agent):
        self.agents = {"best": [agent]}

    def __call__(self, observation):
        return self.agents["best"][0].act(observation)


def through_a_helper(agent):
    def helper(observation):
        return agent.act(observation)

    return lambda observation: helper(observation)


WRAPPERS = {
    "closure": lambda agent: lambda observation: agent.act(observation),
    "global": lambda agent: eval("lambda observation: agent.act(observation)", {"agent": agent}),
    "partial": lambda agent: functools.partial(Agent.act, agent),
    "helper": through_a_helper,
    "containers": Slotted,
    "per episode": lambda agent: PerEpisode(lambda task: lambda observation: agent.act(observation[None])[0]),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_module_behind_a_function_is_evaluated_and_left_as_it_was(wrapper):
    agent = Agent()
    agent.net[1].eval()
    before = copy.deepcopy(agent.net.state_dict())
    assert success_rate(WRAPPERS[wrapper](agent)) == 1
    torch.testing.assert_close(agent.net.state_dict(), before, rtol=0, atol=0)
    assert [part.training for part in agent.net.modules()] == [True, True, False]


def test_a_module_is_left_as_it_was_when_the_policy_breaks():
    agent = Agent()

    def policy(observation):
        agent.net[0].running_mean += 1
        raise ValueError("broken")

    with pytest.raises(PolicyEvalError, match="broken"):
        success_rate(policy)
    assert agent.net.training
    assert agent.net[0].running_mean.item() == -10


def test_an_agent_whose_train_method_learns_is_not_trained():
    class Learner(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.agent, self.net = Agent(), pusher()

        def train(self, replay_buffer):
            pytest.fail("it took a step of learning")

        def forward(self, observation):
            return self.net(observation[:, :1])

    learner = Learner()
    assert success_rate(learner) == 1
    assert learner.net.training


def test_a_network_that_is_made_on_first_use_in_training_mode_is_refused():
    class Lazy:
        agent = None

        def __call__(self, observation):
            self.agent = self.agent or Agent()
            return self.agent.act(observation)

    with pytest.raises(PolicyEvalError, match=r"agent\.net.*BatchNorm1d is in training mode\. Call \.eval\(\)"):
        success_rate(Lazy())


def network_of(dtype):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).to(dtype).eval()


def saved(module):
    torch.jit.save(module, "policy.pt")
    return "policy.pt"


def exported(network, example):
    torch.export.save(torch.export.export(network, (example,)), "policy.pt2")
    return "policy.pt2"


FORMS = {
    "module": lambda network, example: network,
    "scripted": lambda network, example: torch.jit.script(network),
    "scripted file": lambda network, example: saved(torch.jit.script(network)),
    "frozen trace": lambda network, example: saved(torch.jit.freeze(torch.jit.trace(network, example))),
    "pt2": exported,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_weights_get_inputs_of_their_own_type(form, dtype):
    network, observation = network_of(dtype), np.random.default_rng(0).normal(size=(5, 2))
    example = torch.from_numpy(observation).to(dtype)
    policy = load_policy(FORMS[form](network, example), Slider(), trust=True)
    expected = network(example).detach().double().numpy()
    # Rounding the input to float32 would move a float64 action by about 1e-8.
    np.testing.assert_allclose(policy(observation), expected, rtol=1e-12)


def test_a_half_precision_policy_runs_whole_episodes():
    network = torch.nn.Linear(2, 1).to(torch.bfloat16)
    torch.nn.init.zeros_(network.weight)
    torch.nn.init.ones_(network.bias)
    assert success_rate(network) == 1


def test_a_module_that_casts_its_own_input_still_gets_float32():
    class Casts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network_of(torch.bfloat16)

        def forward(self, observation):
            return self.net((observation - 1000).bfloat16())

    module, observation = Casts(), np.array([[1000.25, 999.5]])
    expected = module.net(torch.tensor([[0.25, -0.5]], dtype=torch.bfloat16)).item()
    assert load_policy(module, Slider())(observation).item() == expected


def test_a_half_precision_module_of_the_wrong_size_names_the_sizes():
    with pytest.raises(PolicyEvalError, match="shapes cannot be multiplied"):
        success_rate(torch.nn.Linear(3, 1).half())

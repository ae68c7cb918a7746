"""A parameter called `keys` where JAX is not installed. tests/libraries/test_jax.py has the rest."""

import sys
from functools import partial

import numpy as np
import pytest
from toys import Counter

from pytest_policyeval import GymTask, PolicyEvalError, evaluate


@pytest.fixture(autouse=True)
def without_jax(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)


def act(observation, keys):
    return np.full((len(observation), 1), len(keys or "ab") / 10)


def test_a_policy_that_needs_keys_is_refused():
    with pytest.raises(PolicyEvalError, match=r"takes keys.*JAX is not installed.*give it a value"):
        evaluate(act, GymTask(Counter), episodes=2)


@pytest.mark.parametrize(
    "policy",
    [partial(act, keys=["arm", "hand"]), partial(act, keys=None), lambda keys: act(keys, None)],
    ids=["names", "None", "the observation"],
)
def test_keys_that_are_something_else_are_left_alone(policy):
    rows = evaluate(policy, GymTask(Counter), episodes=2).episodes
    assert [row.total_reward for row in rows] == pytest.approx([1, 1])

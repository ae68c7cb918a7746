"""This module measures how much a policy's actions move the robot, for the reports' advice.

It runs a few episodes with the policy and again with `noop`, and compares their states.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.rollout.loop import Heartbeat, StopRollout
from pytest_policyeval.rollout.runner import Runner
from pytest_policyeval.schema.plan import POLICY
from pytest_policyeval.schema.recordings import ActionEffect

from .capture import Capture, CaptureObserver
from .replay_limits import Timed, limited_heartbeat

_EPISODES = 8


def measure_action_effect(runner: Runner, heartbeat: Heartbeat, timed: Timed) -> ActionEffect | None:
    """Return the effect of the policy's actions, or None if it cannot be measured.

    Args:
        runner: The runner of the evaluation.
        heartbeat: What to call on every step.
        timed: What puts each replay under the run's time-out.
    """
    plan = runner.job.plan
    spec = plan.batch_spec(POLICY, 0)
    numbers = spec.numbers[:_EPISODES]
    lengths = dict.fromkeys(numbers, runner.setup.task.max_steps or 0)
    with_policy = CaptureObserver(lengths)
    with_noop = CaptureObserver(lengths)
    try:
        with timed():
            episodes = runner.rerun(spec, limited_heartbeat(runner, heartbeat), [with_policy], numbers)
            longest = max(episode.steps for episode in episodes)
        with timed(), suppress(StopRollout):
            runner.rerun(spec, limited_heartbeat(runner, heartbeat, longest), [with_noop], numbers, noop=True)
        acting = list(with_policy.captures.values())
        largest_action = _largest_action(acting)
        effect = _relative_effect(acting, list(with_noop.captures.values()))
    except Exception:
        # A task with its own act() may not accept noop's zeros. The advice then does without.
        return None
    if effect is None:
        return None
    return ActionEffect(plan.name, effect, largest_action)


def _largest_action(captures: Sequence[Capture]) -> float:
    actions = [action for capture in captures for action in capture.actions]
    return max(float(np.abs(action).max(initial=0)) for action in actions)


def _relative_effect(acting: Sequence[Capture], idle: Sequence[Capture]) -> float | None:
    """Return the RMS distance between the two sets of states, over the spread of the idle states.

    The spread covers both how the idle episodes move and how they differ from each other.
    """
    differences = []
    idle_states = []
    for with_policy, with_noop in zip(acting, idle, strict=True):
        shared = sum(a == b for a, b in zip(with_policy.steps, with_noop.steps, strict=False))
        states = _states(with_noop)[:shared]
        differences.append(_states(with_policy)[:shared] - states)
        idle_states.append(states)
    all_idle_states = np.concatenate(idle_states)
    spread = float(np.sqrt(all_idle_states.var(axis=0).sum()))
    distance = float(np.sqrt(np.square(np.concatenate(differences)).mean(axis=0).sum()))
    has_more_than_starts = len(all_idle_states) > len(idle_states)
    if spread > 0 and has_more_than_starts:
        return distance / spread
    return None


def _states(capture: Capture) -> Array:
    return np.array(capture.poses or capture.observations)

"""Ways to run episodes of one length with one 64x64 torch network. No episode ends early, so the work is equal.

Each is a function that does so, and returns the control steps that it took.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import mujoco
import numpy as np
import ported
import torch
from mujoco.batch import Batch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv
from tapes import WIDTH, ours, tapes_of

from pytest_policyeval import GymTask
from pytest_policyeval.tasks.mujoco_common.profiler import no_profiler

CORES = len(os.sched_getaffinity(0))
STEPS = {"InvertedPendulum": 1000, "HalfCheetah": 1000, "Ant": 200}
# With one environment, episodes run one after another, so a few of them give the rate.
_ONE_BY_ONE = 6
# Contenders whose set-up is not timed give their rate in episodes that are this much shorter.
_SHORTER = 10


class NeverTerminates(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, False, truncated, info


def gym_env(name, steps=None):
    env = gymnasium.make(f"{name}-v5", max_episode_steps=steps or STEPS[name], disable_env_checker=True)
    return NeverTerminates(env)


def network_of(agent):
    return torch.nn.Sequential(*agent.policy.mlp_extractor.policy_net, agent.policy.action_net)


def endless(name, steps=None):
    """The ported task, which still works out its endings at every step, though none of them fires."""
    base = getattr(ported, name)
    source = base.model
    model = source.compile() if isinstance(source, mujoco.MjSpec) else mujoco.MjModel.from_xml_path(str(source))

    class Endless(base):
        time_limit = (steps or STEPS[name]) * base.substeps * model.opt.timestep

        def endings(self, sim):
            return {key: value & False for key, value in super().endings(sim).items()}

    return Endless(), model


def measured(task):
    """The same task with every metric switched on."""

    class Measured(type(task)):
        tracked = robot = "torso"

        def stages(self, sim):
            return {"started": sim.qpos[:, 0] > 0.1, "far": sim.qpos[:, 0] > 5}

        def safety_events(self, sim):
            return {"tipped": abs(sim.qpos[:, 2]) > 1}

        def vetoed(self, sim):
            return abs(sim.ctrl[:, 0]) > 0.9

        def colliding(self, sim):
            return sim.qpos[:, 1] < -0.3

        def route(self, sim):
            return {"goal": [10, 0], "radius": 0.5, "length": 9.5, "turning": 0}

    return Measured()


@torch.no_grad()
def replay(tapes, task, model, network=None, threads=CORES):
    """The very same trajectories as ours, with nothing but the controls written between steps.

    A `network` is called at each step too: that is what is left if a task and its checks cost nothing.
    """
    if network is not None:
        observation = torch.ones(WIDTH, network[0].in_features)
    for tape in tapes:
        batch = Batch(model, WIDTH, threads, persistent=True)
        batch.qpos, batch.qvel = tape.qpos, tape.qvel
        ctrl = batch.ctrl
        for control in tape.controls:
            if network is not None:
                network(observation)
            ctrl[:] = control
            batch.step(nstep=task.substeps)
    return WIDTH * sum(len(tape.controls) for tape in tapes)


def overlapped(tapes, task, model, network):
    """Two batches at once, each with half of the cores, so that one's policy runs beside the other's physics."""
    with ThreadPoolExecutor(2) as pool:
        both = [pool.submit(replay, tapes, task, model, network, max(1, CORES // 2)) for _ in range(2)]
        return sum(each.result() for each in both)


@torch.no_grad()
def vector_loop(network, envs, space):
    """The least that a user of a vector environment would write."""
    observation, steps, returns, done = envs.reset()[0], 0, np.zeros(WIDTH), np.zeros(WIDTH, bool)
    while not done.all():
        action = network(torch.as_tensor(observation, dtype=torch.float32)).numpy()
        observation, reward, terminated, truncated, _ = envs.step(action.clip(space.low, space.high))
        returns += reward * ~done
        steps += int((~done).sum())
        done |= terminated | truncated
    return steps


def sync_vector(network, name):
    """Makes its environments each time, as a GymTask does."""
    envs = gymnasium.vector.SyncVectorEnv([partial(gym_env, name)] * WIDTH)
    try:
        return vector_loop(network, envs, envs.single_action_space)
    finally:
        envs.close()


def envpool_of(name):
    import envpool

    never_ends = {
        "InvertedPendulum": {"healthy_z_min": -1e9, "healthy_z_max": 1e9},
        "Ant": {"terminate_when_unhealthy": False},
    }
    return envpool.make_gymnasium(
        f"{name}-v5", num_envs=WIDTH, num_threads=CORES, max_episode_steps=STEPS[name], **never_ends.get(name, {})
    )


def stable_baselines(agent, envs, episodes):
    envs.seed(0)
    return sum(evaluate_policy(agent, envs, episodes, return_episode_rewards=True)[1])


def contenders(name, closing):
    """Return two groups, each by name, whose members are compared with each other. `closing` is an ExitStack."""
    short_env = partial(gym_env, name, STEPS[name] // _SHORTER)
    # First, so that its processes are forked before there are threads.
    spread = gymnasium.vector.AsyncVectorEnv([short_env] * WIDTH)
    closing.callback(spread.close)
    one, many = (DummyVecEnv([short_env] * count) for count in (1, WIDTH))
    agent = PPO("MlpPolicy", one, seed=0, device="cpu")
    network, (task, model) = network_of(agent), endless(name)
    tapes = tapes_of(network, task, device="cpu")
    physics = partial(replay, tapes, task, model)
    unprofiled = no_profiler()
    batched = {
        "physics alone": physics,
        "MujocoTask": partial(ours, network, task, device="cpu"),
        "physics alone, no profiler": unprofiled(physics),
        "physics and policy, no profiler": unprofiled(partial(physics, network)),
        "two batches overlapped": unprofiled(partial(overlapped, tapes, task, model, network)),
        "envpool": partial(vector_loop, network, envpool_of(name), one.action_space),
        "evaluate_policy, 64 environments": partial(stable_baselines, agent, many, WIDTH),
        "evaluate_policy, default": partial(stable_baselines, agent, one, _ONE_BY_ONE),
    }
    if name == "HalfCheetah":
        short, _ = endless(name, 200)
        short_physics = partial(replay, tapes_of(network, short, episodes=256, device="cpu"), task, model)
        batched |= {
            "MujocoTask, every metric": partial(ours, network, measured(task), device="cpu"),
            "physics alone, 256 short episodes": short_physics,
            "MujocoTask, 256 short episodes": partial(ours, network, short, episodes=256, device="cpu"),
            "physics alone, 256 short episodes, no profiler": unprofiled(short_physics),
        }
    unmodified = {
        "GymTask": partial(ours, network, GymTask(partial(gym_env, name)), device="cpu"),
        "SyncVectorEnv": partial(sync_vector, network, name),
        "AsyncVectorEnv": partial(vector_loop, network, spread, one.action_space),
    }
    return batched, unmodified

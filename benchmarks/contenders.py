"""Ways to run 64 episodes of one length with one 64x64 torch network. No episode ends early, so the work is equal.

Each is a function that does so, and returns the control steps that it took.
"""

import os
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

from pytest_policyeval import GymTask, evaluate

WIDTH = 64
CORES = len(os.sched_getaffinity(0))
STEPS = {"InvertedPendulum": 1000, "HalfCheetah": 1000, "Ant": 200}
# With one environment, episodes run one after another, so a few of them give the rate.
_ONE_BY_ONE = 6


class NeverTerminates(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, False, truncated, info


def gym_env(name):
    return NeverTerminates(gymnasium.make(f"{name}-v5", max_episode_steps=STEPS[name], disable_env_checker=True))


def network_of(agent):
    return torch.nn.Sequential(*agent.policy.mlp_extractor.policy_net, agent.policy.action_net)


def endless(name):
    """The ported task, which still works out its endings at every step, though none of them fires."""
    base = getattr(ported, name)
    source = base.model
    model = source.compile() if isinstance(source, mujoco.MjSpec) else mujoco.MjModel.from_xml_path(str(source))

    class Endless(base):
        time_limit = STEPS[name] * base.substeps * model.opt.timestep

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


def ours(network, task, width=WIDTH, **options):
    return sum(row.steps for row in evaluate(network, task, episodes=width, batch=width, **options).episodes)


def physics_alone(network, task, model, with_policy=False):
    """The very same trajectories as ours, with nothing but the controls written between steps.

    `with_policy` also calls the network at each step: what is left if a task and its checks cost nothing.
    """
    start, controls = [], []
    observation = torch.ones(WIDTH, network[0].in_features)

    class Taped(type(task)):
        def act(self, sim, action):
            if not start:
                start.extend([sim.qpos.copy(), sim.qvel.copy()])
            controls.append(np.array(action))
            super().act(sim, action)

    # The spot check's replays would be taped too.
    ours(network, Taped(), spot_check=False)

    @torch.no_grad()
    def run():
        batch = Batch(model, WIDTH, CORES, persistent=True)
        batch.qpos, batch.qvel = start
        ctrl = batch.ctrl
        for control in controls:
            if with_policy:
                network(observation)
            ctrl[:] = control
            batch.step(nstep=task.substeps)
        return WIDTH * len(controls)

    return run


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
    """Groups whose members are compared closely, each by name, and then the rest. `closing` is an ExitStack."""
    # First, so that its processes are forked before there are threads.
    spread = gymnasium.vector.AsyncVectorEnv([partial(gym_env, name)] * WIDTH)
    closing.callback(spread.close)
    one, many = (DummyVecEnv([partial(gym_env, name)] * count) for count in (1, WIDTH))
    agent = PPO("MlpPolicy", one, seed=0, device="cpu")
    network, (task, model) = network_of(agent), endless(name)
    quick = {
        "MujocoTask": partial(ours, network, task, device="cpu"),
        "physics alone": physics_alone(network, task, model),
        "physics and policy alone": physics_alone(network, task, model, with_policy=True),
        "envpool": partial(vector_loop, network, envpool_of(name), one.action_space),
    }
    if name == "HalfCheetah":
        quick["MujocoTask, every metric"] = partial(ours, network, measured(task), device="cpu")
    unmodified = {
        "GymTask": partial(ours, network, GymTask(partial(gym_env, name)), device="cpu"),
        "SyncVectorEnv": partial(sync_vector, network, name),
    }
    slow = {
        "AsyncVectorEnv": partial(vector_loop, network, spread, one.action_space),
        "evaluate_policy, 64 environments": partial(stable_baselines, agent, many, WIDTH),
        "evaluate_policy, default": partial(stable_baselines, agent, one, _ONE_BY_ONE),
    }
    if torch.cuda.is_available():
        on_gpu = network_of(PPO("MlpPolicy", one, seed=0, device="cuda"))
        slow["MujocoTask, policy on the GPU"] = partial(ours, on_gpu, task)
        for width in (WIDTH, 4096):
            slow[f"MujocoTask on Warp, batch {width:,}"] = run = partial(ours, on_gpu, task, width, engine="warp")
            # Compiles the kernels.
            run()
    return quick, unmodified, slow

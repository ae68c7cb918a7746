"""Train the two example checkpoints with PPO: `python train.py`, about a minute on two cores.

old.pt is the first checkpoint that solves most episodes, and new.pt is the best of the whole run. Both are moving
averages of the weights, chosen on other episodes than those that test_cartpole.py runs.
"""

import argparse
import io
import warnings
import zipfile
from pathlib import Path

import array_api_compat.numpy
import mujoco
import numpy as np
import torch
from cartpole import CartPole
from mujoco.batch import Batch
from test_cartpole import test_balances

from pytest_policyeval import Monitor, evaluate, stamp

ENVS, HORIZON, EPISODE_STEPS = 256, 32, 250
DISCOUNT, TRACE_DECAY = 0.99, 0.95


def network():
    linear, tanh = torch.nn.Linear, torch.nn.Tanh
    return torch.nn.Sequential(linear(4, 64), tanh(), linear(64, 64), tanh(), linear(64, 1))


class TrainingBatch:
    """Episodes that restart as they end, as training wants and evaluation must not have.

    A `mujoco.batch.Batch` has the fields that the task's methods read, so it stands in for `sim`.
    """

    def __init__(self, task, seed):
        self.task, self.rng = task, np.random.default_rng(seed)
        self.sim = Batch(mujoco.MjModel.from_xml_path(str(task.model)), ENVS)
        self.sim.xp = array_api_compat.numpy
        self.age = self.rng.integers(EPISODE_STEPS, size=ENVS)
        self.restart(np.ones(ENVS, bool))

    def restart(self, rows):
        self.sim.reset(rows)
        self.sim.qpos[rows] = self.rng.uniform(-self.task.start_range, self.task.start_range, (rows.sum(), 2))
        self.sim.qvel[rows] = self.rng.uniform(-self.task.start_speed, self.task.start_speed, (rows.sum(), 2))

    def observe(self):
        return torch.as_tensor(self.task.observe(self.sim), dtype=torch.float32)

    def step(self, action):
        """The reward, the observation before any restart, and which episodes failed and which ended."""
        self.sim.ctrl[:] = action.clamp(-1, 1).numpy()
        self.sim.step(nstep=self.task.substeps)
        failed = np.logical_or.reduce(list(self.task.endings(self.sim).values()))
        reward, reached = torch.as_tensor(self.task.reward(self.sim), dtype=torch.float32), self.observe()
        self.age += 1
        ended = failed | (self.age >= EPISODE_STEPS)
        self.age[ended] = 0
        self.restart(ended)
        return reward * (1 - DISCOUNT) * 10, reached, torch.as_tensor(failed), torch.as_tensor(ended)


@torch.no_grad()
def collect(batch, actor, log_std, critic):
    steps = []
    for _ in range(HORIZON):
        observation = batch.observe()
        choice = torch.distributions.Normal(actor(observation), log_std.exp())
        action = choice.sample()
        reward, reached, failed, ended = batch.step(action)
        value = critic(observation)[:, 0]
        surprise = reward + DISCOUNT * critic(reached)[:, 0] * ~failed - value
        steps.append((observation, action, choice.log_prob(action)[:, 0], value, surprise, ended))
    observations, actions, log_probs, values, advantages, ended = map(torch.stack, zip(*steps, strict=True))
    for t in reversed(range(HORIZON - 1)):
        advantages[t] += DISCOUNT * TRACE_DECAY * advantages[t + 1] * ~ended[t]
    return [part.flatten(0, 1) for part in (observations, actions, log_probs, advantages, values + advantages)]


def improve(experience, actor, log_std, critic, optimizer):
    for _ in range(4):
        for rows in torch.randperm(ENVS * HORIZON).chunk(8):
            observation, action, old_log_prob, advantage, target = (part[rows] for part in experience)
            advantage = (advantage - advantage.mean()) / advantage.std()
            log_prob = torch.distributions.Normal(actor(observation), log_std.exp()).log_prob(action)[:, 0]
            ratio = (log_prob - old_log_prob).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            optimizer.zero_grad()
            ((critic(observation)[:, 0] - target).square().mean() - gain).backward()
            optimizer.step()


def save(actor, path, task):
    with warnings.catch_warnings(action="ignore"):
        # TorchScript is deprecated, but it is the one torch format that needs neither a load function nor trust.
        scripted = io.BytesIO(torch.jit.script(actor).save_to_buffer())
    with zipfile.ZipFile(scripted) as archive, zipfile.ZipFile(path, "w") as file:
        for name in archive.namelist():
            # The debug records hold paths on the machine that trained it.
            if not name.endswith(".debug_pkl"):
                file.writestr(zipfile.ZipInfo(name), archive.read(name))
    stamp(path, task)


def train(folder, updates):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    task = CartPole()
    batch = TrainingBatch(task, seed=0)
    actor, critic, log_std = network(), network(), torch.nn.Parameter(torch.tensor([-0.5]))
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters(), log_std], lr=1e-3)
    average = torch.optim.swa_utils.AveragedModel(actor, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.7))
    monitor = Monitor("eval/success_rate", mode="max", patience=40)
    has_old = False
    for update in range(1, updates + 1):
        improve(collect(batch, actor, log_std, critic), actor, log_std, critic, optimizer)
        average.update_parameters(actor)
        evaluation = evaluate(average.module, task, rules=[test_balances], episodes=256, batch=256, seed=1)
        print(f"update {update}: {evaluation.success}")
        if monitor.update(evaluation):
            save(average.module, folder / "new.pt", task)
        if not has_old and evaluation.success.rate > 0.6:
            save(average.module, folder / "old.pt", task)
            has_old = True
        if monitor.should_stop:
            break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent, help="the folder for the checkpoints")
    parser.add_argument("--updates", type=int, default=150)
    arguments = parser.parse_args()
    train(arguments.out, arguments.updates)

"""Train the two example checkpoints with PPO: `python train.py`, about seven minutes on one core.

Both learn corrections to the same trot, with the same network, reward and seed. plain.pt only ever meets the model as
it is written. robust.pt is trained with random pushes, friction, payloads and delays.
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
from mujoco.batch import Batch
from quadruped import Walk

from pytest_policyeval import stamp

ENVS, HORIZON, EPISODE_STEPS = 512, 24, 200
OBSERVATIONS, JOINTS = 38, 12
DISCOUNT, TRACE_DECAY = 0.97, 0.9
# What robust.pt is trained with.
MAX_PUSH = 130  # N
PUSH_STEPS, STEPS_BETWEEN_PUSHES = 10, 70
FRICTION = (0.25, 1.3)  # times the model's
MAX_PAYLOAD = 7  # kg
MAX_DELAY = 3  # control steps


def network(outputs):
    linear, elu = torch.nn.Linear, torch.nn.ELU
    return torch.nn.Sequential(linear(OBSERVATIONS, 64), elu(), linear(64, 64), elu(), linear(64, outputs))


class Trot(torch.nn.Module):
    """A policy that steps with diagonal pairs of legs in time with the clock, and adds a network's corrections."""

    def __init__(self):
        super().__init__()
        self.correction = network(JOINTS)
        with torch.no_grad():
            self.correction[-1].weight *= 0.05
            self.correction[-1].bias.zero_()
        self.register_buffer("pairs", torch.tensor([1.0, -1.0, -1.0, 1.0]))

    def forward(self, observation):
        lift = (observation[:, 0:1] * self.pairs).clamp(min=0)
        swing = observation[:, 1:2] * self.pairs
        gait = torch.stack([0 * lift, 0.25 * lift + 0.15 * swing, -0.5 * lift], dim=2).flatten(1)
        return gait + 0.4 * self.correction(observation)


class TrainingBatch:
    """Episodes that restart as they end. A `mujoco.batch.Batch` stands in for `sim`.

    With `randomised`, each row has its own friction, payload and delay, and is pushed again and again.
    """

    def __init__(self, task, randomised):
        self.task, self.rng = task, np.random.default_rng(0)
        model = mujoco.MjModel.from_xml_path(str(task.model))
        self.sim = Batch(model, ENVS, nthread=1)
        self.sim.xp = array_api_compat.numpy
        self.age = self.rng.integers(EPISODE_STEPS, size=ENVS)
        self.max_push, self.delay = 0, np.zeros(ENVS, int)
        if randomised:
            self.max_push, self.delay = MAX_PUSH, self.rng.integers(MAX_DELAY + 1, size=ENVS)
            self.sim.expand("geom_friction")[:, :, 0] *= self.rng.uniform(*FRICTION, (ENVS, 1))
            self.sim.expand("body_mass")[:, model.body("trunk").id] += self.rng.uniform(0, MAX_PAYLOAD, ENVS)
            self.sim.set_const()
        self.recent_actions = np.zeros((MAX_DELAY + 1, ENVS, JOINTS))  # the newest first
        self.restart(np.ones(ENVS, bool))

    def restart(self, rows):
        self.sim.reset(rows)
        self.sim.qpos[rows, 7:] = self.rng.uniform(-self.task.start_angle, self.task.start_angle, (rows.sum(), JOINTS))
        self.recent_actions[:, rows] = 0

    def observe(self):
        return torch.as_tensor(self.task.observe(self.sim), dtype=torch.float32)

    def push(self):
        force = self.sim.body("trunk").xfrc_applied
        steps_to_go = -self.age % STEPS_BETWEEN_PUSHES
        starting = steps_to_go == PUSH_STEPS
        newtons = self.rng.uniform(0, self.max_push, starting.sum())
        angle = self.rng.uniform(0, 2 * np.pi, starting.sum())
        force[starting, 0], force[starting, 1] = newtons * np.cos(angle), newtons * np.sin(angle)
        force[steps_to_go == 0] = 0

    def step(self, action):
        """Return the reward, the observation before any restart, and which episodes failed and which ended."""
        self.recent_actions = np.concatenate([action.numpy()[None], self.recent_actions[:-1]])
        self.sim.ctrl[:] = self.recent_actions[self.delay, np.arange(ENVS)]
        self.push()
        self.sim.step(nstep=self.task.substeps)
        failed = self.task.endings(self.sim)["fell"]
        # A reward for staying up, and a cost for jerky actions.
        jerk = np.square(self.recent_actions[0] - self.recent_actions[1]).sum(axis=1)
        reward = torch.as_tensor(1 + self.task.reward(self.sim) - 0.3 * jerk, dtype=torch.float32)
        reached = self.observe()
        self.age += 1
        ended = failed | (self.age >= EPISODE_STEPS)
        self.age[ended] = 0
        self.restart(ended)
        return reward * (1 - DISCOUNT), reached, torch.as_tensor(failed), torch.as_tensor(ended)


def action_distribution(actor, log_std, observation):
    return torch.distributions.Normal(actor(observation), log_std.exp(), validate_args=False)


@torch.no_grad()
def collect(batch, actor, log_std, critic):
    steps = []
    for _ in range(HORIZON):
        observation = batch.observe()
        choice = action_distribution(actor, log_std, observation)
        action = choice.sample()
        reward, reached, failed, ended = batch.step(action)
        value = critic(observation)[:, 0]
        surprise = reward + DISCOUNT * critic(reached)[:, 0] * ~failed - value
        steps.append((observation, action, choice.log_prob(action).sum(1), value, surprise, ended))
    observations, actions, log_probs, values, advantages, ended = map(torch.stack, zip(*steps, strict=True))
    for t in reversed(range(HORIZON - 1)):
        advantages[t] += DISCOUNT * TRACE_DECAY * advantages[t + 1] * ~ended[t]
    return [part.flatten(0, 1) for part in (observations, actions, log_probs, advantages, values + advantages)]


def improve(experience, actor, log_std, critic, optimizer):
    for _ in range(4):
        for rows in torch.randperm(ENVS * HORIZON).chunk(8):
            observation, action, old_log_prob, advantage, target = (part[rows] for part in experience)
            advantage = (advantage - advantage.mean()) / advantage.std()
            ratio = (action_distribution(actor, log_std, observation).log_prob(action).sum(1) - old_log_prob).exp()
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


def train(path, updates, *, randomised):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    task = Walk()
    batch = TrainingBatch(task, randomised)
    actor, critic, log_std = Trot(), network(1), torch.nn.Parameter(torch.full((JOINTS,), -2.0))
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters(), log_std], lr=1.5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for update in range(1, updates + 1):
        experience = collect(batch, actor, log_std, critic)
        improve(experience, actor, log_std, critic, optimizer)
        schedule.step()
        if update % 10 == 0:
            print(f"{path.name}, update {update}: mean return {experience[-1].mean():.2f} of 3", flush=True)
    save(actor, path, task)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent, help="the folder for the checkpoints")
    parser.add_argument("--updates", type=int, default=300)
    arguments = parser.parse_args()
    train(arguments.out / "plain.pt", arguments.updates, randomised=False)
    train(arguments.out / "robust.pt", arguments.updates, randomised=True)

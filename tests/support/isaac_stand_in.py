"""Small classes with the interface of Isaac Lab's environments, for the tests that run without it.

Each row is a point on a line, which an action moves. It falls off beyond 1, and times out after 10 steps.
"""

from dataclasses import dataclass, field
from types import SimpleNamespace

import gymnasium
import numpy as np
import torch


@dataclass
class Config:
    num_envs: int
    max_episode_length: int = 10
    compute_final_obs: bool = False
    # The standard deviation of a push at each step.
    noise: float = 0.0
    curriculum: tuple = ()
    events: dict = field(default_factory=dict)
    extra_groups: tuple = ()


def event(mode, *, is_global_time=False, min_step_count_between_reset=0):
    return SimpleNamespace(**locals())


class _Env(gymnasium.Env):
    #: The one environment that the process may have, and the number that it has made.
    context = SimpleNamespace(env=None, made=0)
    device = "cpu"
    step_dt = 0.02

    def __init__(self, cfg):
        if self.context.env is not None:
            raise RuntimeError("Simulation context already exists. Cannot create a new one.")
        self.context.env = self
        self.context.made += 1
        self.cfg, self.num_envs, self.max_episode_length = cfg, cfg.num_envs, cfg.max_episode_length
        self.common_step_counter = self._sim_step_counter = 0
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long)
        self.x, self.speed = torch.zeros(2, self.num_envs)
        self.extras = {}
        self.scene = SimpleNamespace(get_state=self._state)
        self.single_action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
        modes = {each.mode for each in cfg.events.values()}
        terms = {mode: [name for name, each in cfg.events.items() if each.mode == mode] for mode in modes}
        self.event_manager = SimpleNamespace(active_terms=terms, get_term_cfg=cfg.events.get)

    def _state(self):
        point = {"joint_position": self.x[:, None].clone(), "joint_velocity": self.speed[:, None].clone()}
        return {"articulation": {"point": point}, "gripper": {}}

    def seed(self, seed):
        torch.manual_seed(seed)

    def reset(self, *, seed=None, options=None):
        self._reset_idx(torch.arange(self.num_envs))
        self.obs_buf = self._observe()
        return self.obs_buf, self.extras

    def _reset_idx(self, env_ids):
        self.x[env_ids] = torch.rand(len(env_ids))
        self.speed[env_ids] = 0
        self.episode_length_buf[env_ids] = 0

    def _observe(self):
        # The critic's group comes first and has the actor's size, so only its name tells them apart.
        x = self.x[:, None]
        return {"critic": -x, "policy": x.clone(), **dict.fromkeys(self.cfg.extra_groups, x + 1)}

    def step(self, action):
        self.x += action[:, 0] + self.cfg.noise * torch.randn(self.num_envs)
        self.episode_length_buf += 1
        self.common_step_counter += 1
        self.reset_terminated = self.x > 1
        self.reset_time_outs = self.episode_length_buf >= self.max_episode_length
        self.reset_buf = self.reset_terminated | self.reset_time_outs
        reward = self._rewards()
        ended = self.reset_buf.nonzero()[:, 0]
        if len(ended):
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = self._observe()
            self._reset_idx(ended)
        self.obs_buf = self._observe()
        return self.obs_buf, reward, self.reset_terminated, self.reset_time_outs, self.extras

    def close(self):
        if self.context.env is self:
            self.context.env = None
            self.scene = None


class ManagerBasedRLEnv(_Env):
    __module__ = "isaaclab.envs.manager_based_rl_env"

    def __init__(self, cfg):
        super().__init__(cfg)
        terms = {"time_out": lambda: self.reset_time_outs, "fell": lambda: self.x > 1, "flew": lambda: self.x > 5}
        self.termination_manager = SimpleNamespace(
            active_terms=list(terms),
            get_term=lambda name: terms[name](),
            get_term_cfg=lambda name: SimpleNamespace(time_out=name == "time_out"),
        )
        self.reward_manager = SimpleNamespace(compute=lambda dt: self.x.clone())
        self.curriculum_manager = SimpleNamespace(active_terms=cfg.curriculum)

    def _rewards(self):
        return self.reward_manager.compute(dt=self.step_dt)


class DirectRLEnv(_Env):
    __module__ = "isaaclab.envs.direct_rl_env"

    def _rewards(self):
        return self._get_rewards()

    def _get_rewards(self):
        return self.x.clone()


class RslRlVecEnvWrapper:
    def __init__(self, env, clip_actions):
        self.env, self.unwrapped, self.clip_actions = env, env.unwrapped, clip_actions
        self.unwrapped.single_action_space = gymnasium.spaces.Box(-clip_actions, clip_actions, (1,))
        env.reset()

    def reset(self):
        return self.env.reset()

    def step(self, actions):
        clipped = actions.clamp(-self.clip_actions, self.clip_actions)
        observation, reward, terminated, truncated, extras = self.env.step(clipped)
        return observation, reward, (terminated | truncated).long(), extras

    def close(self):
        self.env.close()


def lab(kind=ManagerBasedRLEnv, wrapper=lambda env: env, **settings):
    """A factory for a TensorTask."""
    return lambda num_envs, seed, device: wrapper(kind(Config(num_envs, **settings)))

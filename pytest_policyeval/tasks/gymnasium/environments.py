"""Makes a GymTask's environments, and keeps or replaces them from batch to batch."""

from collections.abc import Sequence
from functools import partial

import gymnasium

from pytest_policyeval.arrays.seeding import seed_globals
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks.env_common.arguments import EnvArguments

from .adapters.base import EnvAdapter
from .adapters.known import adapt
from .task import GymOptions

# These environments keep nothing across a reset. Any other is made anew for each batch unless the task says
# reuse=True, because what it carried over would depend on which batches its worker happened to run before.
_RESET_COMPLETELY = ("gymnasium.envs.mujoco.", "gymnasium.envs.classic_control.")
# These read the bodies' masses in each step, to work out their centre of mass.
_READS_MASSES = "gymnasium.envs.mujoco.humanoid_"


class EnvMaker:
    """Makes the environments of one batch, in one split."""

    def __init__(self, options: GymOptions, split: str | None) -> None:
        self._seed_argument = options.lifecycle.seed_argument
        self._reuse = options.lifecycle.reuse
        keywords = dict(options.env_kwargs)
        if split is not None:
            keywords.update(options.splits[split])
        factory = options.env
        if isinstance(factory, str):
            if options.max_steps is not None:
                keywords["max_episode_steps"] = options.max_steps
            factory = partial(gymnasium.make, factory, disable_env_checker=True)
        callbacks = {
            "signals": options.signals,
            "margins": options.margins,
            "endings": options.endings,
            "tracked": options.tracked,
            **options.flag_callbacks,
        }
        self.arguments = EnvArguments(factory, keywords, callbacks)

    def make(self, seed: int) -> EnvAdapter:
        """Return a new environment, made with the global generators seeded."""
        # An environment that is kept must not depend on which episode was its first.
        if self._reuse:
            seed = 0
        seed_globals(seed)
        extra = {}
        if self._seed_argument is not None:
            extra[self._seed_argument] = seed
        return adapt(self.arguments.make(**extra))


class Environments:
    """The environments of a simulation. Row `i` of those that run gets the `i`th."""

    def __init__(self, options: GymOptions, split: str | None) -> None:
        self._options = options
        self._split = split
        self._envs: list[EnvAdapter] = []
        #: Whether environments are kept from batch to batch.
        self.are_kept = options.lifecycle.reuse

    def adopt(self, env: EnvAdapter) -> None:
        """Keep an environment that was made to be inspected, which saves building one."""
        self._envs.append(env)

    def for_batch(self, seeds: Sequence[int]) -> list[EnvAdapter]:
        """Return an environment for each seed."""
        if not self.are_kept:
            self.close()
        self._maker = EnvMaker(self._options, self._split)
        for seed in seeds[len(self._envs) :]:
            self._envs.append(self._maker.make(seed))
        if len({id(env.core) for env in self._envs}) < len(self._envs):
            raise PolicyEvalError("GymTask's function returned the same environment twice. It must make a new one.")
        return self._envs[: len(seeds)]

    def refuse_lost_writes(self) -> None:
        """Raise if the batch wrote to an argument, of which each environment has its own copy."""
        self._maker.arguments.refuse_lost_writes()

    def close(self) -> None:
        while self._envs:
            self._envs.pop().close()


def resets_completely(options: GymOptions, env: EnvAdapter) -> bool:
    """Return whether the environment is known to keep nothing across a reset."""
    if not isinstance(options.env, str):
        return False
    if not type(env.core).__module__.startswith(_RESET_COMPLETELY):
        return False
    if env.env.spec and env.env.spec.additional_wrappers:
        return False
    if options.lifecycle.seed_argument or options.lifecycle.set_start or options.configure:
        return False
    # A callback is given the environment, and could leave state on it.
    callbacks = (options.reset, options.signals, options.endings, options.margins, options.disturb)
    return not (any(callbacks) or callable(options.tracked) or options.flag_callbacks)


def ignores_model(options: GymOptions, env: EnvAdapter) -> bool:
    """Return whether a step is known neither to read nor to write what conditions change in the model."""
    return resets_completely(options, env) and not type(env.core).__module__.startswith(_READS_MASSES)

"""Chooses the adapter of an environment."""

from pytest_policyeval.base.errors import PolicyEvalError

from .base import EnvAdapter
from .dm_env import DmEnvAdapter
from .gymnasium_env import AlohaAdapter, GymnasiumAdapter, PushTAdapter
from .robosuite import LiberoAdapter, RobosuiteAdapter, RobosuiteGymAdapter

#: The first that recognises an environment gets it. A new library is a file beside these, and a line here.
ADAPTERS: tuple[type[EnvAdapter], ...] = (
    RobosuiteGymAdapter,
    AlohaAdapter,
    PushTAdapter,
    GymnasiumAdapter,
    DmEnvAdapter,
    RobosuiteAdapter,
    LiberoAdapter,
)


def adapt(env: object) -> EnvAdapter:
    """Return the environment in its library's adapter."""
    for adapter in ADAPTERS:
        if adapter.recognises(env):
            return adapter(env)
    raise PolicyEvalError(
        f"GymTask's function returned a {type(env).__name__}. It must return a single gymnasium.Env, or an "
        "environment of dm_env, robosuite or LIBERO, not a vector environment or one from the old gym package."
    )

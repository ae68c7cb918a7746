"""The interface through which a `GymTask` drives one environment."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from pytest_policyeval.arrays.trees import Tree


class Transition(NamedTuple):
    """The result of one step, as Gymnasium has it."""

    observation: Tree
    reward: Any
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]


class EnvAdapter(ABC):
    """An adapter holds one environment, and knows its library's conventions."""

    #: What reports call the simulator.
    engine: str
    #: Whether the library's own policies go outside the action bounds that it declares.
    ignores_bounds = False

    def __init__(self, env: Any) -> None:
        #: The environment as the user's function returned it.
        self.env = env
        #: The environment without its wrappers. Callbacks are given this one.
        self.core: Any = self._unwrap(env)

    @staticmethod
    @abstractmethod
    def recognises(env: object) -> bool:
        """Return whether this adapter is the one for an environment."""

    @staticmethod
    @abstractmethod
    def _unwrap(env: Any) -> Any: ...

    @abstractmethod
    def action_space(self) -> Any:
        """Return the actions that it takes, as a Gymnasium space."""

    def observation_space(self) -> Any:
        """Return the Gymnasium space that it declares for observations, or None."""
        return None

    def wrappers(self) -> list[Any]:
        """Return its Gymnasium wrappers, the outermost first."""
        return []

    def task_object(self) -> Any:
        """Return the object that says what is to be done, where that is not the environment itself."""
        return self.core

    def prepare_for_inspection(self) -> None:  # noqa: B027
        """Bring a new environment to a state in which its settings and its model are the same in every process."""

    @abstractmethod
    def step_seconds(self) -> float | None:
        """Return the simulated time of one step, if that is known."""

    @abstractmethod
    def time_limit(self) -> int | None:
        """Return its own time limit in steps, if that is known."""

    @abstractmethod
    def reached_time_limit(self, at_least: int) -> bool:
        """Return whether its own time limit has just run out, and is `at_least` steps or more. 0 accepts any limit."""

    def seed(self, seed: int) -> None:  # noqa: B027
        """Seed the generators that `reset` does not."""

    @abstractmethod
    def reset(self, seed: int) -> tuple[Tree, Mapping[str, Any]]:
        """Start an episode, and return its first observation and info."""

    @abstractmethod
    def step(self, action: Tree) -> tuple[Any, ...]:
        """Take one step, and return the five values of a `Transition`."""

    def observe_again(self, data: Any) -> Tree | None:
        """Bring a reset environment's `MjData` up to date, and return the unwrapped observation, if there is a way."""
        import mujoco

        mujoco.mj_forward(data.model, data)
        return None

    def observation_in(self, reset_result: Any) -> Tree:
        """Return the observation in what the unwrapped environment's `reset` returned."""
        return reset_result

    def with_observation(self, reset_result: Any, observation: Tree) -> Any:
        """Return what the unwrapped environment's `reset` returned, with another observation."""
        return observation

    def close(self) -> None:
        """Release the environment."""
        self.env.close()

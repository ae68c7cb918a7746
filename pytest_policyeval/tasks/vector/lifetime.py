"""Makes, keeps and closes the environment of one simulation."""

from typing import Any, ClassVar

from pytest_policyeval.arrays.seeding import seed_globals
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks.env_common.arguments import EnvArguments

from .adapter import VectorAdapter
from .adapters.known import adapter_for
from .normalisers import refuse_learning_statistics
from .task import TensorOptions


class EnvHolder:
    """Holds at most one environment: that of the current batch, or with `options.reuse` that of all batches.

    Args:
        options: the task's arguments.
        width: the number of rows.
        device: the torch device that the factory is given.
    """

    # The holder of an environment whose library allows only one in a process. The limit is the process's own, so no
    # run or simulation can keep track of it.
    _sole_holder: ClassVar["EnvHolder | None"] = None

    def __init__(self, options: TensorOptions, width: int, device: str) -> None:
        self._options = options
        self._width = width
        self._device = device
        self._env: Any = None
        self._adapter: VectorAdapter | None = None
        self._compiled: Any = None

    def open(self, seed: int) -> VectorAdapter:
        """Return the environment for a batch, with the global generators seeded. It is still to be reset."""
        if not self._options.reuse:
            self._make(seed)
            return self.adapter
        if self._adapter is None:
            # Every worker must have the same environment, whichever batch it is handed first.
            self._make(0)
        seed_globals(seed)
        return self.adapter

    @property
    def adapter(self) -> VectorAdapter:
        """The open environment."""
        if self._adapter is None:
            raise PolicyEvalError(
                "its environment was closed to make another, because its simulator allows only one in a process. "
                "Do not open a TensorTask, as load_policy and evaluate do, while a batch of episodes is running."
            )
        return self._adapter

    def _make(self, seed: int) -> None:
        self.close()
        # What the factory will make is not known until it has.
        if EnvHolder._sole_holder is not None:
            EnvHolder._sole_holder.close()
        options = self._options
        seed_globals(seed)
        callbacks = {"signals": options.signals, "margins": options.margins, "measure": options.measure}
        self.arguments = EnvArguments(options.factory, {}, callbacks)
        self._env = self.arguments.make(self._width, seed, self._device)
        adapter_class = adapter_for(self._env)
        if adapter_class.one_per_process:
            EnvHolder._sole_holder = self
        adapter = adapter_class(self._env, self._width, options)
        refuse_learning_statistics(self._env)
        self._compiled = adapter.share_compiled(self._compiled)
        self._adapter = adapter

    def close(self) -> None:
        """Close the environment, if one is open."""
        env = self._env
        self._env = None
        self._adapter = None
        if EnvHolder._sole_holder is self:
            EnvHolder._sole_holder = None
        if hasattr(env, "close"):
            env.close()

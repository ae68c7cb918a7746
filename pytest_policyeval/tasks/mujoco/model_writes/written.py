"""The model fields of some episodes, after the task has written to them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Array, Mask
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.tasks.mujoco.fields import shared_value

# Episodes of a batch that are checked. A task writes the same fields in all of them.
_MOST_ROWS = 16


class WrittenModel:
    """A copy of the fields that a task has used, for the first episodes of a batch.

    Args:
        model: the `MjModel` that all episodes start from.
        parameters: by field, its value in each episode.
    """

    def __init__(self, model: Any, parameters: Mapping[str, Array]) -> None:
        self.model = model
        self._parameters = {name: np.array(values[:_MOST_ROWS]) for name, values in parameters.items()}
        self._rows = max(map(len, self._parameters.values()), default=1)

    def before(self, name: str) -> Array:
        """Return the model's own value of a field, with a first axis of episodes."""
        value = shared_value(self.model, name)
        return np.broadcast_to(value, (self._rows, *value.shape))

    def after(self, name: str) -> Array:
        """Return each episode's value of a field."""
        if name in self._parameters:
            return self._parameters[name]
        return self.before(name)

    def is_changed(self, name: str) -> bool:
        """Return whether the field differs from the model's in some episode."""
        return name in self._parameters and bool((self.after(name) != self.before(name)).any())

    def changed(self, name: str) -> Mask:
        """Return, by episode and object, whether the field differs from the model's.

        An option is one object.
        """
        differs = self.after(name) != self.before(name)
        objects = 1 if name.startswith("opt.") else differs.shape[1]
        return np.asarray(differs.reshape(self._rows, objects, -1).any(axis=2))

    def label(self, kind: str, index: int) -> str:
        """Return words for an object, such as "the geom 'floor'"."""
        name = getattr(self.model, kind)(index).name
        if name:
            return f"the {kind} {name!r}"
        return f"{kind} {index}"


def ignored_write(what: str, cause: str, cure: str) -> Notice:
    """Return the notice for one write."""
    text = f"The task wrote {what}, and in some or all episodes that did not change the physics: {cause}. {cure}."
    return Notice("ignored model write", text)

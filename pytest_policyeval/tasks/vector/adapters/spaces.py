"""Reads the Gymnasium action space that a vector environment declares."""

from typing import Any

from pytest_policyeval.arrays.action_spaces import ActionSpace, Continuous, Discrete
from pytest_policyeval.base.errors import PolicyEvalError, import_extra
from pytest_policyeval.tasks.vector.adapter import unwrapped


def declared_actions(env: Any, batch_width: int | None = None) -> ActionSpace:
    """Return the actions of one row.

    Args:
        env: has a `single_action_space`, or else an `action_space`.
        batch_width: the number of rows, if `action_space` may be that of the whole batch.
    """
    single = getattr(env, "single_action_space", getattr(unwrapped(env), "single_action_space", None))
    space = single
    if space is None:
        space = getattr(env, "action_space", None)
    if space is None:
        raise PolicyEvalError(
            "the environment does not say what actions it takes. Give it a single_action_space, or with step_tensor "
            "an action_space: the Gymnasium space of one row."
        )
    import_extra("gymnasium", "gymnasium")
    from pytest_policyeval.tasks.env_common.spaces import action_space

    ours = action_space(space)
    if single is None and isinstance(ours, Continuous | Discrete) and ours.low.shape[:1] == (batch_width,):
        return type(ours)(ours.low[0], ours.high[0])
    return ours

"""Checks what a task's `margins` returns.

The safety margin g is negative in the failure set. The target margin l is at least 0 in the target.
"""

from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError

NOT_FINITE = "a margin was not finite"
# Maps each field of Trajectory to its signal's name, in the order that a task returns them.
MARGINS = {"safety_margins": "safety margin", "target_margins": "target margin"}


def read_margins(value: Any, shape: tuple[int, ...], previous_count: int | None) -> dict[str, Any]:
    """Return the margins of one step, keyed by their fields of `Trajectory`.

    Args:
        value: what the task returned, which should be `g` or `(g, l)`.
        shape: the shape that each margin must have.
        previous_count: how many margins the previous step had, or None on the first step.
    """
    margins = value if isinstance(value, tuple) else (value,)
    if len(margins) == 2 and margins[1] is None:
        margins = margins[:1]
    if len(margins) not in (1, 2):
        raise PolicyEvalError(f"margins must return g or (g, l), not a tuple of {len(margins)}.")
    if previous_count not in (None, len(margins)):
        raise PolicyEvalError("margins returned g on one step and (g, l) on another. Return the same at every step.")
    for margin in margins:
        _check_margin(margin, shape)
    return dict(zip(MARGINS, margins, strict=False))


def _check_margin(margin: Any, shape: tuple[int, ...]) -> None:
    dtype = str(getattr(margin, "dtype", type(margin).__name__))
    found = tuple(getattr(margin, "shape", ()))
    # Booleans are refused, because False would count as 0, which is safe.
    is_number = "float" in dtype or "int" in dtype
    if is_number and found == shape:
        return
    wanted = "one number"
    if shape:
        wanted = f"a number for each episode, of shape {shape}"
    raise PolicyEvalError(
        f"a margin is {dtype} of shape {found}, but must be {wanted}: a signed distance such as "
        "limit - abs(x), not a comparison. Reduce several with their minimum, and return two as a tuple (g, l)."
    )

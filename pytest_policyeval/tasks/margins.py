"""What a task's `margins` may return. The episode is in the failure set where g < 0, and in the target where l >= 0."""

from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError

NOT_FINITE = "a margin was not finite"
# By field of Trajectory, in the order in which a task returns them: the name of its signal.
MARGINS = {"safety_margins": "safety margin", "target_margins": "target margin"}


def read_margins(value: Any, shape: tuple[int, ...], before: int | None) -> dict[str, Any]:
    """By field of Trajectory. `before` is how many margins the last step had."""
    parts = value if isinstance(value, tuple) else (value,)
    parts = parts[:1] if len(parts) == 2 and parts[1] is None else parts
    if len(parts) not in (1, 2):
        raise PolicyEvalError(f"margins must return g or (g, l), not a tuple of {len(parts)}.")
    if before not in (None, len(parts)):
        raise PolicyEvalError("margins returned g on one step and (g, l) on another. Return the same at every step.")
    for part in parts:
        kind = str(getattr(part, "dtype", type(part).__name__))
        found = tuple(getattr(part, "shape", ()))
        # False would count as 0, which is safe.
        if not ("float" in kind or "int" in kind) or found != shape:
            wanted = f"a number for each episode, of shape {shape}" if shape else "one number"
            raise PolicyEvalError(
                f"a margin is {kind} of shape {found}, but must be {wanted}: a signed distance such as "
                "limit - abs(x), not a comparison. Reduce several with their minimum, and return two as a tuple (g, l)."
            )
    return dict(zip(MARGINS, parts, strict=False))

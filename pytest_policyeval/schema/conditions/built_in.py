"""The conditions that this package applies, after the task's reset."""

import json
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pytest_policyeval.base import validation
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import counted

from .base import Range, Value

# A batch keeps this many earlier actions.
MAX_DELAY = 1_000


@dataclass(frozen=True)
class FrozenNumbers:
    """A number, an array or a dict of arrays, in a form that can be hashed and compared."""

    text: str

    @classmethod
    def of(cls, value: object, name: str) -> "FrozenNumbers":
        """Check and freeze what a user gave as `name`."""
        if isinstance(value, FrozenNumbers):
            return value
        try:
            frozen = cls(json.dumps(value, default=lambda array: array.tolist(), allow_nan=False))
        except (AttributeError, TypeError, ValueError):
            frozen = None
        if frozen is None or not _is_numbers(frozen.value):
            raise PolicyEvalError(
                f"{name} must be a finite number, an array of them or a dict of those, not {value!r}."
            )
        return frozen

    @property
    def value(self) -> Any:
        """The number, the nested lists, or the dict of those."""
        return json.loads(self.text)


def _is_numbers(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return all(map(_is_numbers, value))
    return isinstance(value, int | float)


class _BuiltIn(Range):
    limits = (0, math.inf)

    def _check_name(self, field: str) -> None:
        name = getattr(self, field)
        if not isinstance(name, str) or not name:
            kind = type(self).__name__
            raise PolicyEvalError(
                f'vary.{kind} takes the name of a {field} first, as in vary.{kind}("NAME", low, high), not {name!r}.'
            )


class Physical(_BuiltIn):
    """A condition that changes a MuJoCo model or its forces."""


@dataclass(frozen=True)
class Push(Physical):
    """A force on a body, added to the task's own.

    Args:
        body: The body's name.
        low: The least force, in newtons.
        high: The greatest force, in newtons.
        seconds: How long it acts.
        between: The earliest and the latest start, in seconds. The default is the middle third of
            the time limit.
        direction: A vector `(x, y, z)` in the world's frame. By default, the seed picks a horizontal one,
            which for a planar robot is forwards or backwards.
    """

    body: str
    low: float
    high: float
    _: KW_ONLY
    seconds: float = 0.2
    between: tuple[float, float] | None = None
    direction: tuple[float, float, float] | None = None
    nominal = 0.0
    unit = "N"

    def __post_init__(self) -> None:
        self._check_name("body")
        self._check_range()
        self._set("seconds", validation.seconds(self.seconds, "vary.Push's seconds"))
        if self.between is not None:
            between = _finite_numbers(self.between)
            if len(between) != 2 or not 0 <= between[0] <= between[1]:
                raise PolicyEvalError(
                    f"vary.Push's between must be its earliest and its latest start in seconds, as in (1, 2), "
                    f"not {self.between!r}."
                )
            self._set("between", between)
        if self.direction is not None:
            direction = _finite_numbers(self.direction)
            if len(direction) != 3 or not any(direction):
                raise PolicyEvalError(
                    f"vary.Push's direction must be a vector (x, y, z) that is not zero, not {self.direction!r}."
                )
            self._set("direction", direction)


def _finite_numbers(given: Any) -> tuple[float, ...]:
    """Return a sequence's numbers, or nothing if it is anything else."""
    if not hasattr(given, "__len__") or not all(validation.is_number(each) and math.isfinite(each) for each in given):
        return ()
    return tuple(map(float, given))


@dataclass(frozen=True)
class _Factor(Physical):
    """A factor on some of the model's values."""

    low: float
    high: float
    nominal = 1.0
    unit = ""

    def __post_init__(self) -> None:
        self._check_range()


@dataclass(frozen=True)
class Friction(_Factor):
    """A factor on the sliding friction of every contact.

    Args:
        low: The least factor.
        high: The greatest factor.
    """


@dataclass(frozen=True)
class Payload(Physical):
    """A mass that is added to a body.

    Args:
        body: The body's name.
        low: The least mass, in kilograms.
        high: The greatest mass, in kilograms.
    """

    body: str
    low: float
    high: float
    nominal = 0.0
    unit = "kg"

    def __post_init__(self) -> None:
        self._check_name("body")
        self._check_range()


@dataclass(frozen=True)
class MotorStrength(_Factor):
    """A factor on every actuator's force and force limit.

    Args:
        low: The least factor.
        high: The greatest factor.
    """


@dataclass(frozen=True)
class CameraShift(Physical):
    """A camera's displacement, in a direction that the seed picks.

    Args:
        camera: The camera's name.
        low: The least distance, in metres.
        high: The greatest distance, in metres.
    """

    camera: str
    low: float
    high: float
    nominal = 0.0
    unit = "m"

    def __post_init__(self) -> None:
        self._check_name("camera")
        self._check_range()


@dataclass(frozen=True)
class Lighting(_Factor):
    """A factor on the lights.

    Args:
        low: The least factor.
        high: The greatest factor.
    """


@dataclass(frozen=True)
class ActionDelay(_BuiltIn):
    """Whole control steps by which each action comes late.

    Args:
        low: The least delay, in steps.
        high: The greatest delay, in steps.
        initial: The action until the first one arrives, as a number or shaped like one action. The
            default is that first action itself.
    """

    low: int
    high: int
    _: KW_ONLY
    initial: Any = None
    nominal = 0
    unit = "steps"
    is_whole = True
    limits = (0, MAX_DELAY)

    def __post_init__(self) -> None:
        self._check_range()
        if self.initial is not None:
            self._set("initial", FrozenNumbers.of(self.initial, "vary.ActionDelay's initial"))

    def text(self, value: Value) -> str:
        return counted(int(value), "step")


@dataclass(frozen=True)
class ObservationNoise(_BuiltIn):
    """Normal noise on what the policy observes. Rules and signals see none of it.

    Args:
        low: The least standard deviation.
        high: The greatest standard deviation.
        scale: A factor on it, as a number or shaped like one observation.
    """

    low: float
    high: float
    _: KW_ONLY
    scale: Any = 1.0
    nominal = 0.0
    unit = ""

    def __post_init__(self) -> None:
        self._check_range()
        self._set("scale", FrozenNumbers.of(self.scale, "vary.ObservationNoise's scale"))

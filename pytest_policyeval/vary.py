"""The conditions under which episodes run, for a marker's `conditions`."""

from .schema.conditions.applied_by_task import Choice, Integer, Real
from .schema.conditions.built_in import (
    ActionDelay,
    CameraShift,
    Friction,
    Lighting,
    MotorStrength,
    ObservationNoise,
    Payload,
    Push,
)

__all__ = [
    "ActionDelay",
    "CameraShift",
    "Choice",
    "Friction",
    "Integer",
    "Lighting",
    "MotorStrength",
    "ObservationNoise",
    "Payload",
    "Push",
    "Real",
]

"""This module checks that each condition has an effect on the task.

If one had none, a run would claim a robustness that was never tested.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.calling.builtin import Random
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.schema.conditions import built_in
from pytest_policyeval.schema.conditions.base import Condition, Value
from pytest_policyeval.schema.plan import ADVERSARY, EvaluationPlan
from pytest_policyeval.tasks.protocol import Simulation, Task

from .loop import Heartbeat, batch_seed, repeatable, roll_out
from .rollout_hash import RolloutHash

# Most conditions show at once, and in any episode. A delay shows in the second step.
_FIRST_STEPS = 3
_FIRST_ROWS = 2

_CURES: Mapping[type[Condition], str] = {
    built_in.Push: "Push a body that can move, at a time that the episodes reach: see between=.",
    built_in.Friction: "The model may have no contacts, or only those without friction, which have condim 1.",
    built_in.Payload: "Add it to a body that can move.",
    built_in.MotorStrength: "The task may move the robot with applied forces or a mocap body, and not with actuators.",
    built_in.CameraShift: "It shows only if the observation has that camera's picture.",
    built_in.Lighting: "It shows only if the observation has a camera's picture.",
    built_in.ActionDelay: "The episodes may be one step long, or the task may take no notice of actions.",
    built_in.ObservationNoise: "It is added only to floats and to uint8 pictures, and not where scale is 0.",
}
_TASK_CURE = "Check that nothing overwrites what the task sets from it, as its reset may."


class _Trial(NamedTuple):
    """This is one way to run the first batch, with a condition at one value and then at another."""

    role: str
    # Whether random actions take the place of that side's.
    is_random: bool = False
    # None for all of them.
    rows: int | None = None
    steps: int | None = None
    # Whether the other conditions are drawn, and not nominal.
    draws_others: bool = False


@dataclass
class ConditionCheck:
    """This tries each condition at the ends of its range. The cheap trials come first, and one difference is enough."""

    plan: EvaluationPlan
    drivers: Mapping[str, Driver]
    task: Task
    simulation: Simulation
    heartbeat: Heartbeat
    _hashes: dict[tuple[_Trial, tuple[tuple[str, Value], ...]], bytes] = field(default_factory=dict)
    _read: set[str] = field(default_factory=set)

    def run(self) -> None:
        """Raise unless each condition makes some episode go otherwise than at its nominal value."""
        for name, condition in self.plan.conditions.items():
            values = [value for value in condition.extremes() if value != condition.nominal]
            if not values:
                raise PolicyEvalError(
                    f"the condition {name!r} changes nothing: its only value is the nominal one, "
                    f"{condition.text(condition.nominal)}. Give it a range."
                )
            differs = any(self._differs(trial, name, value) for trial in self._trials() for value in values)
            # A task or a policy that is not repeatable differs every time, and perhaps before the task reads it.
            if differs and condition.is_applied_by_task and name not in self._read:
                differs = any(self._is_read_in(trial, name) for trial in self._trials() if not trial.is_random)
            if not differs:
                raise self._no_effect(name, condition)

    def _trials(self) -> Iterator[_Trial]:
        first, *_ = self.plan.checkpoints
        yield _Trial(first, rows=_FIRST_ROWS, steps=_FIRST_STEPS)
        yield _Trial(first, rows=_FIRST_ROWS)
        # A condition may act only together with another, or only after one side's episodes have ended.
        for role in self.plan.checkpoints:
            yield _Trial(role, draws_others=True)
        # A policy whose action never changes does not feel a delay, and that is no fault of the task.
        yield _Trial(first, is_random=True, draws_others=True)

    def _differs(self, trial: _Trial, name: str, value: Value) -> bool:
        others = {}
        if not trial.draws_others:
            others = {each: condition.nominal for each, condition in self.plan.conditions.items()}
        nominal = self.plan.conditions[name].nominal
        if not trial.is_random:
            return self._hash(trial, others | {name: value}) != self._hash(trial, others | {name: nominal})
        # A task with its own act() need not accept random actions.
        with suppress(PolicyEvalError):
            return self._hash(trial, others | {name: value}) != self._hash(trial, others | {name: nominal})
        return False

    def _is_read_in(self, trial: _Trial, name: str) -> bool:
        self._hash(trial, {})
        return name in self._read

    def _hash(self, trial: _Trial, fixed: Mapping[str, Value]) -> bytes:
        key = (trial, tuple(sorted(fixed.items())))
        if key not in self._hashes:
            self._hashes[key] = self._roll_out(*key)
        return self._hashes[key]

    def _roll_out(self, trial: _Trial, fixed: tuple[tuple[str, Value], ...]) -> bytes:
        spec = replace(self.plan.batch_spec(trial.role, 0), fixed=fixed)
        driver = self.drivers[trial.role]
        if trial.is_random:
            space = self.simulation.actions
            driver = Driver(Random(space), self.task, space, chunk=None, sampled=False)
        observer = RolloutHash()
        with repeatable(batch_seed(spec)):
            episodes = roll_out(
                self.plan,
                spec,
                self.simulation,
                driver,
                lambda _: self.heartbeat(0.0),
                [observer],
                only=spec.numbers[: trial.rows],
                adversary=self.drivers.get(ADVERSARY),
                most_steps=trial.steps,
            )
            for episode in episodes:
                observer.ended(episode._outcome)
        self._read |= observer.conditions.read
        return observer.hash.digest()

    def _no_effect(self, name: str, condition: Condition) -> PolicyEvalError:
        if condition.is_applied_by_task and name not in self._read:
            return PolicyEvalError(
                f"the task {self.plan.task} never reads the condition {name!r}. Apply sim.conditions[{name!r}] in a "
                f"MujocoTask, or conditions[{name!r}] in the configure function of a GymTask or a TensorTask."
            )
        return PolicyEvalError(
            f"the condition {name!r} changes nothing in {self.plan.task}: at {condition.range_text()}, its first "
            f"batch went exactly as at {condition.text(condition.nominal)}. {_CURES.get(type(condition), _TASK_CURE)}"
        )

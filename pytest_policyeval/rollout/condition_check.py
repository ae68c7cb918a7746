"""This module checks that each condition has an effect on the task.

If one had none, a run would claim a robustness that was never tested.
"""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.calling.builtin import Random
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.schema.conditions import built_in
from pytest_policyeval.schema.conditions.base import Condition, Value
from pytest_policyeval.schema.plan import ADVERSARY, EvaluationPlan
from pytest_policyeval.schema.setup import IDLE_CONDITION, Notice
from pytest_policyeval.tasks.conditions.batch import BatchConditions
from pytest_policyeval.tasks.conditions.physical.pushes import scheduled_pushes
from pytest_policyeval.tasks.protocol import Simulation, Task

from .loop import Heartbeat
from .rollout_hash import hash_rollout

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
    # The numbers of its episodes, or None for all of them.
    only: tuple[int, ...] | None = None
    steps: int | None = None
    # Whether the other conditions are drawn, and not nominal.
    draws_others: bool = False
    # Whether this is the second run of the same thing, which shows if it repeats at all.
    is_repeat: bool = False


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

    def run(self) -> list[Notice]:
        """Raise if a condition changes nothing. Return notices of those that change less than they say."""
        return [notice for name, condition in self.plan.conditions.items() for notice in self._check(name, condition)]

    def _check(self, name: str, condition: Condition) -> Iterator[Notice]:
        values = [value for value in condition.extremes() if value != condition.nominal]
        if not values:
            raise PolicyEvalError(
                f"the condition {name!r} changes nothing: its only value is the nominal one, "
                f"{condition.text(condition.nominal)}. Give it a range."
            )
        effects = {value: self._has_effect(name, value) for value in values}
        if condition.is_applied_by_task and name not in self._read:
            raise self._never_read(name)
        if all(effect is False for effect in effects.values()):
            raise self._no_effect(name, condition)
        if idle := [condition.text(value) for value, effect in effects.items() if effect is False]:
            yield Notice(
                IDLE_CONDITION,
                f"With {name} at {' or '.join(idle)}, the first batch went exactly as at "
                f"{condition.text(condition.nominal)}. Unless that is expected, the task does not apply such values, "
                "and the results say nothing about them.",
            )
        if None in effects.values():
            yield Notice(
                IDLE_CONDITION,
                f"It could not be checked that {name} changes anything, because the same episodes differ from run to "
                "run. Seed the task and the policy.",
            )

    def _has_effect(self, name: str, value: Value) -> bool | None:
        """Say whether some trial goes otherwise than at the nominal value, or return None if that cannot be told."""
        outcome: bool | None = False
        for trial in self._trials(name, value):
            others = {}
            if not trial.draws_others:
                others = {each: condition.nominal for each, condition in self.plan.conditions.items()}
            usual = others | {name: self.plan.conditions[name].nominal}
            # A task with its own act() need not accept random actions.
            with suppress(PolicyEvalError) if trial.is_random else nullcontext():
                if self._hash(trial, others | {name: value}) == self._hash(trial, usual):
                    continue
                if self._hash(trial._replace(is_repeat=True), usual) == self._hash(trial, usual):
                    return True
                outcome = None
        return outcome

    def _trials(self, name: str, value: Value) -> Iterator[_Trial]:
        first, *_ = self.plan.checkpoints
        steps_before = self._steps_before(name, value)
        soonest = tuple(sorted(range(len(steps_before)), key=steps_before.__getitem__)[:_FIRST_ROWS])
        yield _Trial(first, only=soonest, steps=steps_before[soonest[0]] + _FIRST_STEPS)
        yield _Trial(first, only=soonest)
        # A condition may act only together with another, or only after one side's episodes have ended.
        for role in self.plan.checkpoints:
            yield _Trial(role, draws_others=True)
        # A policy that never moves feels no delay or friction, and that is no fault of the task. But a push that
        # only random actions last long enough to meet has not tested the policy.
        if not isinstance(self.plan.conditions[name], built_in.Push):
            yield _Trial(first, is_random=True, draws_others=True)

    def _steps_before(self, name: str, value: Value) -> list[int]:
        """Return how many steps each episode of the first batch takes before the condition begins to act."""
        first, *_ = self.plan.checkpoints
        spec = replace(self.plan.batch_spec(first, 0), fixed=((name, value),))
        if not isinstance(self.plan.conditions[name], built_in.Push):
            return [0] * spec.counted
        pushes = scheduled_pushes(BatchConditions.of(spec), self.simulation.setup)
        starts = next(push.starts for push in pushes if push.name == name)
        return [int(start) for start in starts[: spec.counted]]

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
        observer = hash_rollout(
            self.plan,
            spec,
            self.simulation,
            driver,
            self.heartbeat,
            only=trial.only or spec.numbers,
            adversary=self.drivers.get(ADVERSARY),
            most_steps=trial.steps,
        )
        self._read |= observer.conditions.read
        return observer.hash.digest()

    def _never_read(self, name: str) -> PolicyEvalError:
        return PolicyEvalError(
            f"the task {self.plan.task} never reads the condition {name!r}. Apply sim.conditions[{name!r}] in a "
            f"MujocoTask, or conditions[{name!r}] in the configure function of a GymTask or a TensorTask."
        )

    def _no_effect(self, name: str, condition: Condition) -> PolicyEvalError:
        return PolicyEvalError(
            f"the condition {name!r} changes nothing in {self.plan.task}: at {condition.range_text()}, its first "
            f"batch went exactly as at {condition.text(condition.nominal)}. {_CURES.get(type(condition), _TASK_CURE)}"
        )

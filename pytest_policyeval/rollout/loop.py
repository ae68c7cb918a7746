"""The rollout loop, the same for every kind of task and policy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch

from pytest_policyeval.arrays.gpu_arithmetic import without_unasked_tf32
from pytest_policyeval.arrays.random_streams import Stream
from pytest_policyeval.arrays.seeding import seed_globals, seeded_globals
from pytest_policyeval.arrays.trees import shapes
from pytest_policyeval.base.errors import error_context, explain
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.rollout.batch.base import Batch, Observer, RangeHandling
from pytest_policyeval.rollout.batch.device import DeviceBatch
from pytest_policyeval.rollout.batch.host import HostBatch
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.tasks.conditions.batch import BatchConditions
from pytest_policyeval.tasks.mujoco_common.health import no_log_file
from pytest_policyeval.tasks.mujoco_common.profiler import no_profiler
from pytest_policyeval.tasks.protocol import BatchRows, Simulation

from .episode import Episode

# Called after each step with the share of the batch that is done. It may raise to stop the rollout.
Heartbeat = Callable[[float], None]


class StopRollout(Exception):
    """An observer or a heartbeat raises this to end a rollout that has run far enough."""


@contextmanager
def repeatable(seed: int) -> Iterator[None]:
    """Fix what outside a batch could change its results, and put it all back afterwards."""
    threads = torch.get_num_threads()
    # A second torch thread changes the last bits of sums, and slows the physics threads beside it.
    torch.set_num_threads(1)
    try:
        with seeded_globals(seed), no_log_file(), without_unasked_tf32(), torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        torch.set_num_threads(threads)


def batch_seed(spec: BatchSpec) -> int:
    """Return the seed of the global generators: the same for both sides, and apart from every episode's stream."""
    return Stream.GLOBAL_GENERATORS.integer(spec.seeds[0])


def clips_actions(spec: BatchSpec, simulation: Simulation, driver: Driver) -> bool:
    """Say whether a policy's actions are clipped. Bounds that a task states itself hold for every trainer."""
    if spec.clip is not None:
        return spec.clip
    if simulation.setup.ignores_bounds:
        return False
    return driver.trainer_clips or not simulation.setup.bounds_from_env


class _Culprits(NamedTuple):
    """How an error's message opens, by whose code raised it."""

    task: str
    policy: str
    adversary: str
    episodes: str

    @classmethod
    def of(cls, plan: EvaluationPlan, role: str, numbers: Sequence[int]) -> "_Culprits":
        return cls(
            task=f"the task {plan.task} broke",
            policy=f"the {role} {plan.checkpoints[role].label} broke",
            adversary=f"the adversary {plan.adversary and plan.adversary.label} broke",
            episodes=f"episodes {numbers[0]} to {numbers[-1]}",
        )


def roll_out(
    plan: EvaluationPlan,
    spec: BatchSpec,
    simulation: Simulation,
    driver: Driver,
    heartbeat: Heartbeat,
    observers: Sequence[Observer] = (),
    only: Sequence[int] | None = None,
    adversary: Driver | None = None,
    most_steps: int | None = None,
) -> list[Episode]:
    """Run one batch to its end, inside `repeatable`. The episodes can be read until the simulation's next batch.

    `spec` says what runs, and `plan` only gives the players their names. With `only`, the other episodes keep their
    rows, and do not count. Episodes that are still running after `most_steps` are cut short.
    """
    numbers: Sequence[int] = spec.numbers
    if only is not None:
        numbers = sorted(only)
    seeds = list(spec.seeds)
    rows = [number % spec.width for number in numbers]
    culprits = _Culprits.of(plan, spec.role, numbers)
    make_batch: Callable[..., Batch] = HostBatch
    if simulation.device is not None:
        make_batch = DeviceBatch
    episodes = BatchRows(seeds, spec.row_numbers, BatchConditions.of(spec))
    handling = RangeHandling(partial(clips_actions, spec, simulation, driver), spec.allow_infinite)
    with error_context(f"{culprits.task} at the start of {culprits.episodes}"), simulation.running():
        batch = make_batch(simulation, episodes, rows, observers, handling)
    for observer in observers:
        observer.started(batch)
    seed_globals(batch_seed(spec))
    with simulation.running(), driver.running(), no_profiler(), ExitStack() as stack:
        if adversary is not None:
            stack.enter_context(adversary.running())
        values = _reset_players(batch, seeds, driver, adversary, culprits)
        while batch.running:
            _step(batch, driver, adversary, observers, culprits, most_steps)
            heartbeat(batch.done())
    with error_context(f"{culprits.task} at the end of {culprits.episodes}"):
        outcomes = [
            batch.outcome(row, number, seeds[row], values[row]) for row, number in zip(batch.rows, numbers, strict=True)
        ]
    return [Episode(outcome, spec.task.task, spec.task.split) for outcome in outcomes]


def _reset_players(
    batch: Batch, seeds: list[int], driver: Driver, adversary: Driver | None, culprits: _Culprits
) -> list[float | None]:
    """Reset the players, and return the policy's value of each row's start, where it has one."""
    values: list[float | None] = [None] * len(seeds)
    with error_context(f"{culprits.policy} at the start of {culprits.episodes}"):
        driver.reset(seeds)
        if batch.running and (found := driver.value(batch.seen, batch.live)) is not None:
            values = found.tolist()
    if adversary is not None:
        with error_context(f"{culprits.adversary} at the start of {culprits.episodes}"):
            adversary.reset(seeds)
    return values


def _step(
    batch: Batch,
    driver: Driver,
    adversary: Driver | None,
    observers: Sequence[Observer],
    culprits: _Culprits,
    most_steps: int | None,
) -> None:
    # One try block, because entering an error context for each part would slow every step.
    culprit = culprits.policy
    try:
        action = batch.ask(driver)
        disturbance = None
        if adversary is not None:
            culprit = culprits.adversary
            disturbance = batch.ask(adversary)
        culprit = culprits.task
        for observer in observers:
            observer.asked(action, disturbance)
        batch.advance(action, driver.clipped, disturbance)
        if batch.step == most_steps:
            batch.cut_short()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        doing = f"{culprit} at step {batch.step + 1} of {culprits.episodes}"
        if culprit is not culprits.task:
            doing += f", given a batch of observations of shape {shapes(batch.observation)}"
        raise explain(error, doing) from error

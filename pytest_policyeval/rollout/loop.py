"""The rollout loop, the same for every kind of task and policy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch

from pytest_policyeval.arrays.random_streams import Stream
from pytest_policyeval.arrays.seeding import seed_globals, seeded_globals
from pytest_policyeval.arrays.trees import shapes
from pytest_policyeval.base.errors import error_context, explain
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.rollout.batch.base import Batch, Handling, Observer
from pytest_policyeval.rollout.batch.device import DeviceBatch
from pytest_policyeval.rollout.batch.host import HostBatch
from pytest_policyeval.schema.plan import EvaluationPlan, Shard
from pytest_policyeval.tasks.mujoco_common.health import no_log_file
from pytest_policyeval.tasks.protocol import Simulation

from .episode import Episode

# Called after each step with the share of the batch that is done. It may raise to stop the rollout.
Heartbeat = Callable[[float], None]


@contextmanager
def repeatable(seed: int) -> Iterator[None]:
    """Fix what outside a batch could change its results, and put it all back afterwards."""
    threads = torch.get_num_threads()
    # A second torch thread changes the last bits of sums, and slows the physics threads beside it.
    torch.set_num_threads(1)
    try:
        with seeded_globals(seed), no_log_file(), torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        torch.set_num_threads(threads)


def batch_seed(plan: EvaluationPlan, shard: Shard) -> int:
    """For the global generators: the same for both sides, and apart from every episode's own stream."""
    return Stream.GLOBAL_GENERATORS.integer(plan.seeds(shard)[0])


def clips_actions(plan: EvaluationPlan, simulation: Simulation, driver: Driver) -> bool:
    """Say whether a policy's actions are clipped. Bounds that a task states itself hold for every trainer."""
    if plan.clip is not None:
        return plan.clip
    return driver.trainer_clips or not simulation.setup.bounds_from_env


def roll_out(
    plan: EvaluationPlan,
    shard: Shard,
    simulation: Simulation,
    driver: Driver,
    heartbeat: Heartbeat,
    observers: Sequence[Observer] = (),
    only: Sequence[int] | None = None,
    adversary: Driver | None = None,
    most_steps: int | None = None,
) -> list[Episode]:
    """Run one batch to its end, inside `repeatable`. The episodes can be read until the simulation's next batch.

    With `only`, the other episodes keep their rows, and do not count. Episodes that are still running after
    `most_steps` are cut short.
    """
    numbers, seeds = plan.numbers(shard) if only is None else sorted(only), plan.seeds(shard)
    in_task = f"the task {plan.task} broke"
    in_policy = f"the {shard.role} {plan.checkpoints[shard.role].label} broke"
    in_adversary = f"the adversary {plan.adversary and plan.adversary.label} broke"
    where = f"episodes {numbers[0]} to {numbers[-1]}"
    accounts: Callable[..., Batch] = HostBatch if simulation.device is None else DeviceBatch
    handling = Handling(partial(clips_actions, plan, simulation, driver), plan.allow_infinite)
    with error_context(f"{in_task} at the start of {where}"), simulation.running():
        batch = accounts(simulation, seeds, [number % plan.batch for number in numbers], observers, handling)
    for observer in observers:
        observer.started(batch)
    seed_globals(batch_seed(plan, shard))
    with simulation.running(), driver.running(), nullcontext() if adversary is None else adversary.running():
        with error_context(f"{in_policy} at the start of {where}"):
            driver.reset(seeds)
            values = driver.value(batch.observation, batch.live) if batch.running else None
        if adversary is not None:
            with error_context(f"{in_adversary} at the start of {where}"):
                adversary.reset(seeds)
        disturbance = None
        while batch.running:
            culprit = in_policy
            try:
                action = batch.ask(driver)
                if adversary is not None:
                    culprit = in_adversary
                    disturbance = batch.ask(adversary)
                culprit = in_task
                for observer in observers:
                    observer.asked(action, disturbance)
                batch.advance(action, driver.clipped, disturbance)
                if batch.step == most_steps:
                    batch.cut_short()
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                given = (
                    ""
                    if culprit is in_task
                    else f", given a batch of observations of shape {shapes(batch.observation)}"
                )
                raise explain(error, f"{culprit} at step {batch.step + 1} of {where}{given}") from error
            heartbeat(batch.done())
    with error_context(f"{in_task} at the end of {where}"):
        outcomes = [
            batch.outcome(row, number, seeds[row], None if values is None else float(values[row]))
            for row, number in zip(batch.rows, numbers, strict=True)
        ]
    return [Episode(outcome, plan.task, plan.split) for outcome in outcomes]

"""The rollout loop, the same for every kind of task and policy."""

import base64
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from ..policies.driver import Driver
from ..records.errors import blaming, explain
from ..records.plan import EvaluationPlan, Shard
from ..records.rows import SIMULATION_PROBLEM
from ..tasks.generators import seed_globals, seeded_globals
from ..tasks.mujoco_health import no_log_file
from ..tasks.simulation import Simulation, Step
from ..tasks.trees import Array, Mask, Tree, map_leaves, non_finite_rows, row_bytes, shapes
from .episode import Episode, Outcome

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
    return int(np.random.SeedSequence(plan.seeds(shard)[0], spawn_key=(1,)).generate_state(1)[0])


def roll_out(
    plan: EvaluationPlan,
    shard: Shard,
    simulation: Simulation,
    driver: Driver,
    heartbeat: Heartbeat,
    observers: Sequence["Observer"] = (),
    only: Sequence[int] | None = None,
) -> list[Episode]:
    """Run one batch to its end, inside `repeatable`. The episodes can be read until the simulation's next batch.

    With `only`, the other episodes keep their rows, and are not stepped.
    """
    numbers, seeds = plan.numbers(shard) if only is None else sorted(only), plan.seeds(shard)
    in_task = f"the task {plan.task} broke"
    in_policy = f"the {shard.role} {plan.checkpoints[shard.role].label} broke"
    where = f"episodes {numbers[0]} to {numbers[-1]}"
    with blaming(f"{in_task} at the start of {where}"):
        batch = Batch(simulation, seeds, [number % plan.batch for number in numbers], observers)
    for observer in observers:
        observer.started(batch)
    seed_globals(batch_seed(plan, shard))
    with driver.running():
        with blaming(f"{in_policy} at the start of {where}"):
            driver.reset(seeds)
        while batch.running:
            culprit = in_policy
            try:
                action = driver.act(batch.observation, batch.live)
                culprit = in_task
                batch.advance(action, driver.clipped)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                given = (
                    f", given a batch of observations of shape {shapes(batch.observation)}"
                    if culprit is in_policy
                    else ""
                )
                raise explain(error, f"{culprit} at step {batch.step + 1} of {where}{given}") from error
            heartbeat(batch.done())
    return [
        Episode(batch.outcome(row, number, seeds[row]), plan.task, plan.split)
        for row, number in zip(batch.rows, numbers, strict=True)
    ]


class Observer:
    """Looks on, and changes nothing."""

    def started(self, batch: "Batch") -> None:
        pass

    def stepped(self, batch: "Batch", action: Tree, reward: Array) -> None:
        pass


class Batch:
    """The accounts of one batch. Once a row has ended, nothing changes them."""

    def __init__(
        self, simulation: Simulation, seeds: list[int], rows: list[int], observers: Sequence[Observer]
    ) -> None:
        self.simulation = simulation
        self.rows = rows
        self._observers = observers
        self.running = len(rows)
        self.step = 0
        self.live: Mask = np.isin(np.arange(len(seeds)), rows)
        self._rewards = np.zeros(len(seeds))
        self._clipped = np.zeros(len(seeds), int)
        # Row -> (steps, conditions, problem, final state)
        self._ended: dict[int, tuple[int, tuple[str, ...], str | None, bytes]] = {}
        first = simulation.reset(seeds, self.live)
        self._starts = {row: _hashed(simulation.state(row), row_bytes(first.observation, row)) for row in rows}
        self.observation: Tree = map_leaves(_finite, first.observation)
        self._settle(first)

    def done(self) -> float:
        limit = self.simulation.setup.max_steps
        return 1 - self.running / len(self.rows) * (1 - self.step / limit if limit else 1)

    def advance(self, action: Tree, clipped_already: Mask | None) -> None:
        # MuJoCo would clamp an infinite control and zero a NaN one, both without raising.
        broken = non_finite_rows(action)
        if broken is not None:
            self._fail(self._live_rows(broken, "the action was not finite"))
            action = map_leaves(_finite, action)
            if not self.running:
                return
        action, clipped = self.simulation.actions.clip(action)
        step = self.simulation.step(action, self.live)
        for elsewhere in (clipped_already, step.clamped):
            if elsewhere is not None:
                clipped = elsewhere if clipped is None else clipped | elsewhere
        if clipped is not None:
            self._clipped += clipped & self.live
        self.step += 1
        self._settle(step)
        for observer in self._observers:
            observer.stepped(self, action, step.reward)

    def steps_of(self, row: int) -> int:
        return self._ended[row][0] if row in self._ended else self.step

    def _settle(self, step: Step) -> None:
        problems = step.problems
        for values, what in ((step.observation, "observation"), (step.reward, "reward")):
            broken = non_finite_rows(values)
            if broken is not None:
                problems = {**self._live_rows(broken, f"the {what} was not finite"), **problems}
        self._fail(problems)
        np.add(self._rewards, step.reward, out=self._rewards, where=self.live)
        self.observation = map_leaves(self._kept, step.observation, self.observation)
        for row, held in step.endings.items():
            if self.live[row]:
                self._end(row, held, None)

    def _kept(self, new: Array, old: Array) -> Array:
        """Rows that are not running go on showing their last finite observation."""
        if self.running == len(self.live):
            return new.copy()
        return np.where(self.live.reshape(-1, *[1] * (new.ndim - 1)), new, old)

    def _live_rows(self, rows: Mask, problem: str) -> dict[int, str]:
        return dict.fromkeys(np.flatnonzero(rows & self.live).tolist(), problem)

    def _fail(self, problems: Mapping[int, str]) -> None:
        for row, problem in problems.items():
            self._end(row, (SIMULATION_PROBLEM,), problem)

    def _end(self, row: int, held: tuple[str, ...], problem: str | None) -> None:
        state = self.simulation.state(row) + row_bytes(self.observation, row)
        self._ended[row] = (self.step, held, problem, state)
        self.live[row] = False
        self.running -= 1
        self.simulation.end(row)

    def outcome(self, row: int, number: int, seed: int) -> Outcome:
        steps, held, problem, state = self._ended[row]
        reward, start, dt = float(self._rewards[row]), self._starts[row], self.simulation.setup.dt
        return Outcome(
            number=number,
            seed=seed,
            steps=steps,
            dt=dt,
            duration=None if dt is None else round(steps * dt, 12),
            total_reward=reward,
            held=held,
            problem=problem,
            start=start,
            digest=_hashed(start.encode(), state, f"{steps} {reward!r}".encode()),
            clipped_steps=int(self._clipped[row]),
            evidence=self.simulation.evidence(row),
        )


def _finite(values: Array) -> Array:
    return np.nan_to_num(values, nan=0, posinf=0, neginf=0) if values.dtype.kind == "f" else values.copy()


def _hashed(*parts: bytes) -> str:
    # Base 32 rather than hexadecimal, which a spreadsheet now and then takes for a number.
    return base64.b32encode(hashlib.blake2b(b"".join(parts), digest_size=10).digest()).decode().lower()

"""A batch of a TensorTask."""

import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from pytest_policyeval.arrays.action_spaces import ActionSpace, Continuous, Discrete, disturbance_space
from pytest_policyeval.arrays.devices import choose_device
from pytest_policyeval.arrays.partial_trace import partial_trace
from pytest_policyeval.arrays.seeding import seed_globals
from pytest_policyeval.arrays.trees import Array, Mask, Tree, leaves, map_leaves, stack, take, to_host
from pytest_policyeval.base.errors import PolicyEvalError, import_extra
from pytest_policyeval.base.validation import MAX_STEPS_WITHOUT_LIMIT
from pytest_policyeval.metrics.trajectory import Trajectory
from pytest_policyeval.schema.diagnostics import Quantity
from pytest_policyeval.schema.episode_result import CUT_SHORT, TERMINATED, TIME_LIMIT
from pytest_policyeval.schema.setup import Notice, TaskSetup
from pytest_policyeval.tasks.env_common.arguments import EnvArguments
from pytest_policyeval.tasks.env_common.wrapper_probe import layers_of, probe_wrappers
from pytest_policyeval.tasks.gymnasium.observation_types import ObservationTypes
from pytest_policyeval.tasks.margins import MARGINS, NOT_FINITE, read_margins
from pytest_policyeval.tasks.protocol import DeviceStep, Evidence, SimulationOptions, TaskDefinition, named_values
from pytest_policyeval.tasks.trace_budget import TraceBudget

from .env import VectorEnv, VectorStep, has_normalising_wrapper
from .task import TensorTask

_SAFETY, _TARGET = MARGINS
_INFO, _SIGNAL, _MARGIN = range(3)


class TensorSimulation:
    device: str | None

    def __init__(self, task: TensorTask, build: SimulationOptions) -> None:
        self._task, self._width, self._asked_device = task, build.width, choose_device(build.device)
        self._env: Any = None
        try:
            vector = self._open(0)
            env, first = self._env, leaves(vector.observation)[0]
            core = getattr(env, "unwrapped", env)
            if vector.has_margins and (task._margins or task._signals):
                raise PolicyEvalError(
                    "step_tensor gives the margins itself, and never an episode's last observation. "
                    "Leave out TensorTask's margins and signals."
                )
            self._takes_tensors = torch.is_tensor(first)
            self.device = str(first.device) if self._takes_tensors else "cpu"
            self.actions = _action_space(env, self._width)
            self.disturbances = disturbance_space(self.actions, *task._disturbance) if task._disturb else None
            dt = task._dt or getattr(core, "step_dt", None) or getattr(core, "dt", None)
            code = [task._factory, type(core), task._margins, task._disturb]
            self.parts = TaskDefinition([*filter(None, code)], {"max_steps": task._max_steps}, None)
            #: Whether the environment normalises observations, so that a policy's loader must not.
            self.normalises = has_normalising_wrapper(env)
            self.setup = TaskSetup(
                source=f"{type(core).__module__}.{type(core).__qualname__}",
                engine="its own vector environment",
                dt=float(dt) if isinstance(dt, numbers.Real) else None,
                max_steps=task._max_steps,
                model_sha256=None,
                has_margins=vector.has_margins or task._margins is not None,
            )
            # Last, because it changes the environment.
            self._wrapper_notices = [] if vector.has_margins else self._probe(env)
        finally:
            self.close()

    def _probe(self, env: Any) -> list[Notice]:
        rng = np.random.default_rng(0)

        def actions() -> Tree:
            return stack([self.actions.sample(rng) for _ in range(self._width)])

        layers = layers_of(env)
        found = probe_wrappers(layers, lambda: env.reset(seed=0), lambda: self._for_env(self._tensors(actions())))
        # A SyncVectorEnv's rows are environments with wrappers of their own.
        rows = getattr(layers[-1], "envs", None)
        if isinstance(rows, list) and rows:
            found += probe_wrappers(layers_of(rows[0]), lambda: rows[0].reset(seed=0), lambda: take(actions(), 0))
        return found

    def _open(self, seed: int) -> VectorEnv:
        self.close()
        seed_globals(seed)
        callbacks = {"signals": self._task._signals, "margins": self._task._margins}
        self._arguments = EnvArguments(self._task._factory, {}, callbacks)
        self._env = self._arguments.make(self._width, seed, self._asked_device)
        return VectorEnv(self._env, self._width, seed)

    def reset(self, seeds: Sequence[int], live: torch.Tensor) -> DeviceStep:
        self._vector = self._open(seeds[0])
        self._first_observation = self._vector.observation
        self._steps = 0
        self._margin_count: int | None = None
        self._unseen, self._has_target = torch.zeros_like(live), torch.zeros_like(live)
        # (kind, name) -> step -> (its values, the rows that have one or None)
        self._series: dict[tuple[int, str], dict[int, tuple[torch.Tensor, torch.Tensor | None]]] = {}
        self._budget = TraceBudget(self._width, self._task._max_steps)
        self._stacked: dict[tuple[int, str], tuple[Array, Mask]] | None = None
        return DeviceStep(self._tensors(self._vector.observation), torch.zeros(self._width, device=self.device), {}, {})

    def step(self, action: Tree, live: torch.Tensor, disturbance: Tree | None) -> DeviceStep:
        limit = self._task._max_steps
        if limit is None and self._steps >= MAX_STEPS_WITHOUT_LIMIT:
            raise PolicyEvalError(
                f"an episode has not ended after {MAX_STEPS_WITHOUT_LIMIT:,} steps. Give TensorTask a max_steps."
            )
        if disturbance is not None and self._task._disturb is not None:
            self._task._disturb(self._env, self._for_env(disturbance))
        step = self._vector.step(self._for_env(action))
        self._unseen |= self._tensors(step.unseen) & live
        self._step_bytes: Counter[str] = Counter()
        self._read_signals(step)
        problems = self._read_margins(step, live) if self.setup.has_margins else {}
        self._budget.spend(self._step_bytes)
        self._steps += 1
        truncated = torch.ones_like(live) if self._steps == limit else self._tensors(step.truncated)
        endings = {
            TERMINATED: self._tensors(step.terminated),
            TIME_LIMIT if limit in (None, self._steps) else CUT_SHORT: truncated,
        }
        return DeviceStep(self._tensors(step.observation), self._tensors(step.reward), endings, problems)

    def _read_signals(self, step: VectorStep) -> None:
        for name, values in step.info.items():
            if values.ndim == 1:
                self._keep(_INFO, name, values, step.present.get(name))
        if self._task._signals is not None:
            for name, values in named_values(self._task._signals(step.observation, step.info), "signals").items():
                if (shape := tuple(getattr(values, "shape", ())))[:1] != (self._width,):
                    raise PolicyEvalError(
                        f"the signal {name!r} has shape {shape}, but needs one for each row: ({self._width}, ...)."
                    )
                self._keep(_SIGNAL, name, values)

    def _read_margins(self, step: VectorStep, live: torch.Tensor) -> dict[str, torch.Tensor]:
        given = step.margins if self._task._margins is None else self._task._margins(step.observation, step.info)
        margins = self._tensors(read_margins(given, (self._width,), self._margin_count))
        self._margin_count = len(margins)
        for field, values in margins.items():
            self._keep(_MARGIN, field, values)
        if _TARGET in margins:
            # By step_tensor's contract, an environment with no target gives zeros.
            self._has_target |= live if step.margins is None else live & (margins[_TARGET] != 0)
        return {NOT_FINITE: ~torch.stack([torch.isfinite(values) for values in margins.values()]).all(dim=0)}

    def _keep(self, kind: int, name: str, values: Any, rows: Any = None) -> None:
        kept = (self._tensors(values).clone(), None if rows is None else self._tensors(rows).clone())
        self._series.setdefault((kind, name), {})[self._steps] = kept
        self._step_bytes[name] += sum(each.nbytes for each in kept if each is not None)

    def _tensors(self, tree: Tree) -> Tree:
        def convert(leaf: Any) -> torch.Tensor:
            return (
                leaf.detach().to(self.device)
                if torch.is_tensor(leaf)
                else torch.from_numpy(np.array(leaf)).to(self.device)
            )

        return map_leaves(convert, tree)

    def _for_env(self, action: Tree) -> Tree:
        if not self._takes_tensors:
            return to_host(action)
        return map_leaves(lambda leaf: leaf.float() if leaf.is_floating_point() else leaf, action)

    def end(self, rows: torch.Tensor) -> None:
        """Every step is kept, and `evidence` cuts each row's at its ending."""

    def states(self) -> list[bytes]:
        return [b""] * self._width

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def starting_conditions(self) -> Mapping[Quantity, Array]:
        return {}

    def scene(self, row: int) -> None:
        return None

    def evidence(self, row: int, steps: int) -> Evidence:
        series = self._stack()
        own = {key: (values[:steps, row], has[:steps, row]) for key, (values, has) in series.items()}
        signals = {name: pair for (kind, name), pair in sorted(own.items()) if kind != _MARGIN and pair[1].any()}
        margins: dict[str, Any] = {name: own[kind, name][0].astype(float) for kind, name in own if kind == _MARGIN}
        return Evidence(
            conditions=(TERMINATED,),
            signals=signals.keys,
            trace=partial(_trace, signals),
            at_end=lambda: [name for name, (_, has) in signals.items() if has[-1]],
            info={name: values[-1] for (kind, name), (values, has) in own.items() if kind == _INFO and has[-1:].any()},
            mj_data=None,
            trajectory=Trajectory(**margins),
        )

    def _stack(self) -> dict[tuple[int, str], tuple[Array, Mask]]:
        if self._stacked is not None:
            return self._stacked
        self._arguments.refuse_lost_writes()
        if (self._task._margins or self._task._signals) and self._unseen.any():
            raise PolicyEvalError(
                "the environment resets itself without giving the last observation, so margins and signals would "
                "describe the next episode. Put it in info['final_obs'], or if the environment resets only on the "
                "step after, say so in its metadata['autoreset_mode']."
            )
        if not self._has_target.any():
            self._series.pop((_MARGIN, _TARGET), None)
        self._stacked = {}
        while self._series:
            key, kept = self._series.popitem()
            given = torch.stack([values for values, _ in kept.values()])
            given = _numpy_compatible(given)
            everywhere = torch.ones_like(self._unseen)
            values = to_host(given.new_zeros((self._steps, *given.shape[1:])))
            has = np.zeros((self._steps, self._width), bool)
            values[list(kept)] = to_host(given)
            has[list(kept)] = to_host(torch.stack([everywhere if rows is None else rows for _, rows in kept.values()]))
            self._stacked[key] = (values, has)
        return self._stacked

    def notices(self) -> list[Notice]:
        space = getattr(self._env, "single_observation_space", getattr(self._env, "observation_space", None))
        types = ObservationTypes(space)
        # Checking every step would wait for the device.
        for observation in (self._first_observation, self._vector.observation):
            types.check(to_host(map_leaves(_numpy_compatible, observation)))
        return [*self._wrapper_notices, *types.notices]

    def close(self) -> None:
        env, self._env = self._env, None
        if hasattr(env, "close"):
            env.close()


def _numpy_compatible(values: Any) -> Any:
    return values.float() if values.dtype is torch.bfloat16 else values


def _trace(signals: Mapping[str, tuple[Array, Mask]], name: str) -> Array:
    return partial_trace(name, *signals[name])


def _action_space(env: Any, width: int) -> ActionSpace:
    core = getattr(env, "unwrapped", env)
    single = getattr(env, "single_action_space", getattr(core, "single_action_space", None))
    space = getattr(env, "action_space", None) if single is None else single
    if space is None:
        raise PolicyEvalError(
            "the environment does not say what actions it takes. Give it a single_action_space, or with step_tensor "
            "an action_space: the Gymnasium space of one row."
        )
    import_extra("gymnasium", "gymnasium")
    from pytest_policyeval.tasks.env_common.spaces import action_space

    ours = action_space(space)
    # Gymnasium's action_space is that of the whole batch, and step_tensor's that of one row.
    if single is None and not hasattr(env, "step_tensor") and isinstance(ours, Continuous | Discrete):
        return type(ours)(ours.low[0], ours.high[0]) if ours.low.shape[:1] == (width,) else ours
    return ours

"""Simulates batches of a TensorTask."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from pytest_policyeval.arrays.action_spaces import ActionSpace, disturbance_space
from pytest_policyeval.arrays.devices import choose_device
from pytest_policyeval.arrays.partial_trace import partial_trace
from pytest_policyeval.arrays.trees import Array, Mask, Tree, leaves, map_leaves, stack, to_host
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import MAX_STEPS_WITHOUT_LIMIT
from pytest_policyeval.metrics.trajectory import Trajectory
from pytest_policyeval.schema.conditions.base import Value
from pytest_policyeval.schema.diagnostics import Quantity
from pytest_policyeval.schema.episode_result import CUT_SHORT, TERMINATED, TIME_LIMIT
from pytest_policyeval.schema.setup import Notice, TaskSetup
from pytest_policyeval.tasks.conditions.batch import as_array
from pytest_policyeval.tasks.env_common.observation_types import ObservationTypes
from pytest_policyeval.tasks.margins import MARGINS, NOT_FINITE, read_margins
from pytest_policyeval.tasks.protocol import BatchRows, DeviceStep, Evidence, TaskDefinition, named_values
from pytest_policyeval.tasks.trace_budget import TraceBudget

from .adapter import VectorAdapter, VectorStep, check_signal
from .lifetime import EnvHolder
from .normalisers import has_normalising_wrapper
from .task import TensorOptions

_SAFETY, _TARGET = MARGINS
# The sources of a series. If two have the same name, the later source wins.
_INFO, _SIGNAL, _MARGIN = range(3)


class _SeriesKey(NamedTuple):
    source: int
    name: str


class _StepValues(NamedTuple):
    """The values of one series at one step, on the device."""

    values: torch.Tensor
    # The rows that have a value, or None if all do.
    present: torch.Tensor | None


class _Series(NamedTuple):
    """The values of one series on the host. The first axis is the step."""

    values: Array
    present: Mask


class TensorSimulation:
    """A `DeviceSimulation` that runs each batch in one vector environment."""

    device: str | None
    disturbances: ActionSpace | None

    def __init__(self, options: TensorOptions, width: int, device: str | None) -> None:
        self._options = options
        self._width = width
        self._holder = EnvHolder(options, width, choose_device(device))
        with ExitStack() as cleanup:
            cleanup.callback(self.close)
            self._inspect(self._holder.open(0))
            if options.reuse:
                cleanup.pop_all()

    def _inspect(self, adapter: VectorAdapter) -> None:
        """Read the device, the spaces and the setup from a sample environment."""
        options = self._options
        env = adapter.env
        core_class = type(adapter.core)
        observation = adapter.reset(range(self._width))
        first_leaf = leaves(observation)[0]
        self._takes_tensors = torch.is_tensor(first_leaf)
        self.device = str(first_leaf.device) if self._takes_tensors else "cpu"
        self.actions = adapter.action_space()
        self.disturbances = None
        if options.disturb:
            self.disturbances = disturbance_space(self.actions, options.disturbance_size, options.disturbance_bounds)
        code = [options.factory, core_class, options.margins, options.disturb, options.measure, options.configure]
        parameters: dict[str, Any] = {"max_steps": options.max_steps}
        # Stored stamps have no such parameter.
        if options.reuse:
            parameters["reuse"] = True
        self.parts = TaskDefinition(list(filter(None, code)), parameters, None)
        #: Whether the environment normalises observations, so that a policy's loader must not.
        self.normalises = has_normalising_wrapper(env)
        #: The names of the observation's groups, of which a policy reads some. Most environments have none.
        self.observation_groups: tuple[str, ...] = ()
        if adapter.has_observation_groups:
            self.observation_groups = tuple(observation)
        self.setup = TaskSetup(
            source=f"{core_class.__module__}.{core_class.__qualname__}",
            engine="its own vector environment",
            dt=options.dt or adapter.dt(),
            max_steps=options.max_steps,
            model_sha256=None,
            has_margins=adapter.has_margins or options.margins is not None,
            reuses_envs=options.reuse,
        )
        self._ending_names = (*adapter.ending_names, TERMINATED)
        self._observation_space = getattr(env, "single_observation_space", getattr(env, "observation_space", None))
        # This comes last, because it may step the environment.
        self._env_notices = adapter.notices(partial(self._random_action, np.random.default_rng(0)))

    def _condition_for_env(self, values: Sequence[Value]) -> Any:
        return as_array(values, numbers=lambda array: self._for_env(self._tensors(array)))

    def _random_action(self, rng: np.random.Generator) -> Tree:
        action = stack([self.actions.sample(rng) for _ in range(self._width)])
        return self._for_env(self._tensors(action))

    def reset(self, rows: BatchRows, live: torch.Tensor) -> DeviceStep:
        adapter = self._holder.open(rows.seeds[0])
        if self._options.configure is not None:
            self._options.configure(adapter.env, rows.conditions.for_task(self._condition_for_env))
        self._first_observation = adapter.reset(rows.seeds)
        self._last_observation = self._first_observation
        self._batch_notices = adapter.batch_notices
        self._start_states = adapter.start_states()
        self._steps = 0
        self._margin_count: int | None = None
        # The rows whose last observation the environment did not give.
        self._unseen = torch.zeros_like(live)
        self._has_target = torch.zeros_like(live)
        # For each series, its values by step number.
        self._series: dict[_SeriesKey, dict[int, _StepValues]] = {}
        self._budget = TraceBudget(self._width, self._options.max_steps)
        self._stacked: dict[_SeriesKey, _Series] | None = None
        first = DeviceStep(self._tensors(self._first_observation), torch.zeros(self._width, device=self.device), {}, {})
        if adapter.plays_ended_rows:
            return first._replace(all_rows_observation=first.observation)
        return first

    def step(self, action: Tree, live: torch.Tensor, disturbance: Tree | None) -> DeviceStep:
        if self._options.max_steps is None and self._steps >= MAX_STEPS_WITHOUT_LIMIT:
            raise PolicyEvalError(
                f"an episode has not ended after {MAX_STEPS_WITHOUT_LIMIT:,} steps. Give TensorTask a max_steps."
            )
        adapter = self._holder.adapter
        if disturbance is not None and self._options.disturb is not None:
            self._options.disturb(adapter.env, self._for_env(disturbance))
        step = adapter.step(self._for_env(action))
        self._last_observation = step.observation
        self._unseen |= self._tensors(step.unseen) & live
        self._step_bytes: Counter[str] = Counter()
        self._read_signals(step)
        problems = self._tensors(step.problems)
        if self.setup.has_margins:
            problems |= self._read_margins(step, live)
        self._budget.spend(self._step_bytes)
        self._steps += 1
        endings = self._endings(step, live)
        result = DeviceStep(self._tensors(step.observation), self._tensors(step.reward), endings, problems)
        if adapter.plays_ended_rows:
            return result._replace(all_rows_observation=self._tensors(step.all_rows_observation))
        return result

    def _endings(self, step: VectorStep, live: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the rows in which each ending holds. With `max_steps`, an earlier truncation is cut short."""
        limit = self._options.max_steps
        endings: dict[str, torch.Tensor] = self._tensors({**step.endings, TERMINATED: step.terminated})
        if self._steps == limit:
            endings[TIME_LIMIT] = torch.ones_like(live)
        elif limit is None:
            endings[TIME_LIMIT] = self._tensors(step.truncated)
            if step.cut_short is not None:
                endings[CUT_SHORT] = self._tensors(step.cut_short)
                endings[TIME_LIMIT] = endings[TIME_LIMIT] & ~endings[CUT_SHORT]
        else:
            endings[CUT_SHORT] = self._tensors(step.truncated)
        return endings

    def _read_signals(self, step: VectorStep) -> None:
        for name, values in step.info.items():
            if values.ndim == 1:
                self._keep(_INFO, name, values, step.present.get(name))
        signals = dict(step.measured)
        if self._options.signals is not None:
            signals |= named_values(self._options.signals(step.observation, _callback_info(step)), "signals")
        for name, values in signals.items():
            check_signal(name, values, self._width)
            self._keep(_SIGNAL, name, values)

    def _read_margins(self, step: VectorStep, live: torch.Tensor) -> dict[str, torch.Tensor]:
        """Record this step's margins, and return the problem of rows in which one is not finite."""
        given = step.margins
        if self._options.margins is not None:
            given = self._options.margins(step.observation, _callback_info(step))
        margins = self._tensors(read_margins(given, (self._width,), self._margin_count))
        self._margin_count = len(margins)
        for field, values in margins.items():
            self._keep(_MARGIN, field, values)
        if _TARGET in margins:
            with_target = live
            if step.margins is not None:
                # By step_tensor's contract, an environment with no target gives zeros.
                with_target = live & (margins[_TARGET] != 0)
            self._has_target |= with_target
        finite = torch.stack([torch.isfinite(values) for values in margins.values()])
        return {NOT_FINITE: ~finite.all(dim=0)}

    def _keep(self, source: int, name: str, values: Any, present: Any = None) -> None:
        values = self._tensors(values).clone()
        self._step_bytes[name] += values.nbytes
        if present is not None:
            present = self._tensors(present).clone()
            self._step_bytes[name] += present.nbytes
        steps = self._series.setdefault(_SeriesKey(source, name), {})
        steps[self._steps] = _StepValues(values, present)

    def _tensors(self, tree: Tree) -> Tree:
        def convert(leaf: Any) -> torch.Tensor:
            if torch.is_tensor(leaf):
                return leaf.detach().to(self.device)
            return torch.from_numpy(np.array(leaf)).to(self.device)

        return map_leaves(convert, tree)

    def _for_env(self, action: Tree) -> Tree:
        """Return the action as the environment takes it: numpy arrays, or tensors with float32 floats."""
        if not self._takes_tensors:
            return to_host(action)
        return map_leaves(lambda leaf: leaf.float() if leaf.is_floating_point() else leaf, action)

    def end(self, rows: torch.Tensor) -> None:
        """Do nothing. Every step is kept, and `evidence` cuts each row's series at its ending."""

    def states(self) -> list[bytes]:
        return self._start_states

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def starting_conditions(self) -> Mapping[Quantity, Array]:
        return {}

    def model_hashes(self) -> Mapping[int, str]:
        return {}

    def note_newest_action(self, action: Tree) -> None:
        """Do nothing. An environment knows only the actions that it is given."""

    def scene(self, row: int) -> None:
        return None

    def evidence(self, row: int, steps: int) -> Evidence:
        episode = {
            key: _Series(series.values[:steps, row], series.present[:steps, row])
            for key, series in self._stack().items()
        }
        margins: dict[str, Any] = {}
        last_info = {}
        for key, series in episode.items():
            if key.source == _MARGIN:
                margins[key.name] = series.values.astype(float)
            elif key.source == _INFO and series.present[-1:].any():
                last_info[key.name] = series.values[-1]
        signals = {}
        for key in sorted(episode):
            if key.source != _MARGIN and episode[key].present.any():
                signals[key.name] = episode[key]
        return Evidence(
            ending_names=self._ending_names,
            signals=signals.keys,
            trace=partial(_trace, signals),
            at_end=lambda: [name for name, series in signals.items() if series.present[-1]],
            info=last_info,
            mj_data=None,
            trajectory=Trajectory(**margins),
        )

    def _stack(self) -> dict[_SeriesKey, _Series]:
        """Check the finished batch and move its series to the host, on the first call."""
        if self._stacked is not None:
            return self._stacked
        self._holder.arguments.refuse_lost_writes()
        if (self._options.margins or self._options.signals) and self._unseen.any():
            raise PolicyEvalError(
                "the environment resets itself without giving the last observation, so margins and signals would "
                "describe the next episode. Put it in info['final_obs'], or if the environment resets only on the "
                "step after, say so in its metadata['autoreset_mode']."
            )
        if not self._has_target.any():
            self._series.pop(_SeriesKey(_MARGIN, _TARGET), None)
        self._stacked = {}
        while self._series:
            key, kept = self._series.popitem()
            self._stacked[key] = self._series_on_host(kept)
        return self._stacked

    def _series_on_host(self, kept: Mapping[int, _StepValues]) -> _Series:
        """Return one series with an entry for every step, including the steps that lack it."""
        steps = list(kept)
        given = _numpy_compatible(torch.stack([step.values for step in kept.values()]))
        values = to_host(given.new_zeros((self._steps, *given.shape[1:])))
        values[steps] = to_host(given)
        all_rows = torch.ones_like(self._unseen)
        masks = [all_rows if step.present is None else step.present for step in kept.values()]
        present = np.zeros((self._steps, self._width), bool)
        present[steps] = to_host(torch.stack(masks))
        return _Series(values, present)

    def notices(self) -> list[Notice]:
        types = ObservationTypes(self._observation_space)
        # Checking every step would wait for the device.
        for observation in (self._first_observation, self._last_observation):
            types.check(to_host(map_leaves(_numpy_compatible, observation)))
        return [*self._env_notices, *self._batch_notices(), *types.notices]

    def close(self) -> None:
        self._holder.close()


def _callback_info(step: VectorStep) -> Mapping[str, Any]:
    """Return the `info` that the task's `signals` and `margins` are given."""
    return {**step.info, **step.measured}


def _numpy_compatible(values: Any) -> Any:
    if values.dtype is torch.bfloat16:
        return values.float()
    return values


def _trace(signals: Mapping[str, _Series], name: str) -> Array:
    return partial_trace(name, *signals[name])

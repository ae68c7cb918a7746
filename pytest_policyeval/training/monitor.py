"""Tracking the best value of a metric during training, for checkpointing and early stopping."""

import math
from collections.abc import Mapping
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.validation import whole_number
from pytest_policyeval.gates.evaluation import Evaluation, Suite

_SUCCESS = "success_rate"
_SAFE = "safe_rate"


class Monitor:
    """Tracks one metric through training: its best value, and when to stop early.

    Args:
        metric: The metric as `SPLIT/NAME`, such as `eval/success_rate` or `val/loss`.
        mode: `"min"` if lower values are better, or `"max"` if higher ones are.
        patience: How many updates in a row without improvement make `should_stop` true. With None,
            it stays false.
        min_delta: An improvement must beat the best value by more than this, in the metric's units.

    Attributes:
        best: The best value so far, or None before the first update.
    """

    def __init__(self, metric: str, *, mode: str = "min", patience: int | None = None, min_delta: float = 0.0) -> None:
        split, _, name = metric.partition("/")
        if not (split and name):
            raise PolicyEvalError(
                f"the metric must be SPLIT/NAME, such as eval/{_SUCCESS} or val/loss, not {metric!r}."
            )
        if mode not in ("min", "max"):
            raise PolicyEvalError(f"mode must be min or max, not {mode!r}.")
        if mode == "min" and name in (_SUCCESS, _SAFE):
            raise PolicyEvalError(f'mode="min" would keep the checkpoint with the lowest {name}. Pass mode="max".')
        if not 0 <= min_delta < math.inf:
            raise PolicyEvalError(f"min_delta must be 0 or more, not {min_delta!r}.")
        self._metric = metric
        self._sign = 1 if mode == "max" else -1
        self._patience = None
        if patience is not None:
            self._patience = whole_number(patience, "patience", 1, 10**9)
        self._min_delta = min_delta
        self._updates_since_best = 0
        self.best: float | None = None

    def update(self, values: Evaluation | Suite | Mapping[str, Any]) -> bool:
        """Record the latest values, and return whether the metric is the best so far.

        Args:
            values: An evaluation, a suite or a dict. The split is `eval` unless an evaluation has its own.
                A dict maps `SPLIT/NAME` to a number, or a split to an evaluation or a dict by name.
        """
        value = self._read_metric(values)
        if self.best is None or self._sign * (value - self.best) > self._min_delta:
            self.best = value
            self._updates_since_best = 0
            return True
        self._updates_since_best += 1
        return False

    @property
    def should_stop(self) -> bool:
        """Whether the last `patience` updates brought no improvement."""
        return self._patience is not None and self._updates_since_best >= self._patience

    def _read_metric(self, values: Evaluation | Suite | Mapping[str, Any]) -> float:
        if isinstance(values, Evaluation):
            values = {values.split or "eval": values}
        elif isinstance(values, Suite):
            values = {"eval": values}
        flat = _flatten(values)
        if self._metric not in flat:
            raise PolicyEvalError(f"there is no {self._metric!r} among the values. There are: {choices(flat)}.")
        number = flat[self._metric]
        if hasattr(number, "item"):
            number = number.item()
        value = float(number)
        if not math.isfinite(value):
            raise PolicyEvalError(f"{self._metric} is {value}. Training has diverged; the best so far is {self.best}.")
        return value


def _flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return every value under its `SPLIT/NAME`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Evaluation | Suite):
            value = _rates_and_means(value)
        if isinstance(value, Mapping):
            for name, number in value.items():
                flat[f"{key}/{name}"] = number
        else:
            flat[key] = value
    return flat


def _rates_and_means(evaluation: Evaluation | Suite) -> dict[str, Any]:
    result = evaluation._pool.result
    if result.stopped:
        raise PolicyEvalError(
            "an evaluation that stopped early ends on a lucky or unlucky streak, so its rate cannot choose a "
            "checkpoint. Leave out early_stop."
        )
    rates = {_SUCCESS: result.success, _SAFE: result.safe}
    means = {name: metric.mean for name, metric in evaluation.metrics.items()}
    # The rates come last, so that a rule's metric of the same name cannot replace one.
    return means | {name: rate.rate for name, rate in rates.items() if rate is not None}

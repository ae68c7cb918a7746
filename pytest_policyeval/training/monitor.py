"""`Monitor`: the best value so far, and when to stop waiting for a better one."""

import math
from collections.abc import Mapping
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.validation import whole_number
from pytest_policyeval.gates.evaluation import Evaluation

_SUCCESS, _SAFE = "success_rate", "safe_rate"


class Monitor:
    """Follows one value, named `SPLIT/NAME`, through training.

    Args:
        metric: such as `eval/success_rate` or `val/loss`.
        mode: whether the `min` or the `max` is best.
        patience: `should_stop` becomes true after this many updates in a row without improvement.
        min_delta: an improvement must beat the best by more than this.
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
        self._patience = None if patience is None else whole_number(patience, "patience", 1, 10**9)
        self._min_delta = min_delta
        self._waited = 0
        #: None until the first update.
        self.best: float | None = None

    def update(self, values: Evaluation | Mapping[str, Any]) -> bool:
        """Take the latest values, and say whether they are the best so far.

        `values` is an evaluation, whose split is `eval` unless it has one, or a dict. A dict's keys are `SPLIT/NAME`,
        or splits that lead to an evaluation or to a dict by name.
        """
        known = _flattened({values.split or "eval": values} if isinstance(values, Evaluation) else values)
        if self._metric not in known:
            raise PolicyEvalError(f"there is no {self._metric!r} among the values. There are: {choices(known)}.")
        given = known[self._metric]
        value = float(given.item() if hasattr(given, "item") else given)
        if not math.isfinite(value):
            raise PolicyEvalError(f"{self._metric} is {value}. Training has diverged; the best so far is {self.best}.")
        improved = self.best is None or self._sign * (value - self.best) > self._min_delta
        self.best, self._waited = (value, 0) if improved else (self.best, self._waited + 1)
        return improved

    @property
    def should_stop(self) -> bool:
        return self._patience is not None and self._waited >= self._patience


def _flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Evaluation):
            rates = {_SUCCESS: value._pool.result.success, _SAFE: value._pool.result.safe}
            means = {name: metric.mean for name, metric in value.metrics.items()}
            value = {name: rate.rate for name, rate in rates.items() if rate} | means
        flat |= (
            {f"{key}/{name}": inner for name, inner in value.items()} if isinstance(value, Mapping) else {key: value}
        )
    return flat

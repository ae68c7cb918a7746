"""Says how near to failure each episode came."""

import math
from collections.abc import Sequence

import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.results.result import Result
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.metric_kinds import HIGHER
from pytest_policyeval.schema.searches import Trial

_MARGIN = "the least safety margin"


class Guide:
    """Scores episodes by the metric of this name, or without one, by their least safety margin."""

    def __init__(self, metric: str | None) -> None:
        self._metric = metric
        #: What has guided the search so far, in words, or None if nothing has.
        self.label: str | None = None

    def scores(self, trials: Sequence[Trial]) -> Array:
        """Return a score for each trial, or NaN. It is lower for a worse one, and any baseline's is subtracted."""
        scores = self._scores([trial.row for trial in trials])
        baseline_rows = [trial.baseline for trial in trials if trial.baseline is not None]
        if baseline_rows:
            # Two infinite margins have no difference.
            with np.errstate(invalid="ignore"):
                scores = scores - self._scores(baseline_rows)
        return scores

    def _scores(self, rows: Sequence[EpisodeResult]) -> Array:
        if self._metric is None:
            # None becomes NaN.
            margins = np.array([row.least_margin for row in rows], float)
            if not np.isnan(margins).all():
                self.label = _MARGIN
            return margins
        metrics = Result(rows, ()).metrics
        if self._metric in metrics and metrics[self._metric].better is not None:
            self.label = self._metric
            sign = 1 if metrics[self._metric].better == HIGHER else -1
            return sign * metrics[self._metric].values
        if self.label is not None:
            return np.full(len(rows), math.nan)
        directed = [name for name, mean in metrics.items() if mean.better is not None]
        raise PolicyEvalError(
            f"a search's guide must be a metric that has a direction, and its first round had none named "
            f'{self._metric!r}. Record it with episode.metric(name, value, better="higher") or "lower", or choose '
            f"from {choices(directed)}."
        )

"""The function through which a search, a selection or a bisection runs its episodes."""

from collections.abc import Callable, Mapping, Sequence

from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.episode_result import EpisodeResult

# Runs batches of one evaluation, at once where it can, and returns the episodes of each.
Simulate = Callable[[Sequence[BatchSpec]], Mapping[BatchSpec, Sequence[EpisodeResult]]]

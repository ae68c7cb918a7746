"""What one side of an evaluation cost. Timings differ from run to run, so none of this is in episodes.csv."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_policyeval.schema.diagnostics import BatchDiagnostics
from pytest_policyeval.schema.prices import Prices

_TOKENS = ("prompt_tokens", "completion_tokens", "cached_tokens")


@dataclass(frozen=True)
class Cost:
    # Summed over the batches, whichever workers ran them.
    wall_s: float
    # Of one call of the policy, for a whole batch.
    latency_median_s: float | None
    latency_p99_s: float | None
    prompt_tokens: int | None
    completion_tokens: int | None
    cached_tokens: int | None
    dollars: float | None
    # Episodes that came from the cache. The figures above are for the others only.
    cached_episodes: int = 0


def _simulated(surveys: Sequence[BatchDiagnostics]) -> list[BatchDiagnostics]:
    return [survey for survey in surveys if not survey.cached]


def usage_by_model(surveys: Sequence[BatchDiagnostics]) -> dict[str, Counter[str]]:
    models: dict[str, Counter[str]] = {}
    for survey in _simulated(surveys):
        for (model, name), amount in survey.usage.items():
            models.setdefault(model, Counter())[name] += amount  # type: ignore[assignment]
    return models


def cost_of(surveys: Sequence[BatchDiagnostics], prices: Prices) -> Cost:
    reused, surveys = sum(survey.episodes for survey in surveys if survey.cached), _simulated(surveys)
    latencies = np.concatenate([[], *(survey.latencies for survey in surveys)])
    median, p99 = np.quantile(latencies, [0.5, 0.99]).tolist() if len(latencies) else (None, None)
    models = usage_by_model(surveys)
    prompt, completion, cached = (
        round(sum(used[name] for used in models.values())) if any(name in used for used in models.values()) else None
        for name in _TOKENS
    )
    dollars = [dollars_for(used, prices.get(model)) for model, used in models.items()]
    # A total that left out one model would look cheaper than it was.
    total = None if not dollars or None in dollars else sum(filter(None, dollars), 0.0)
    wall_s = sum((survey.wall_s for survey in surveys), 0.0)
    return Cost(wall_s, median, p99, prompt, completion, cached, total, reused)


def dollars_for(used: Mapping[str, float], price: Mapping[str, float] | None) -> float | None:
    """The policy's own figure comes first. Cached tokens are some of the prompt tokens, at their own price."""
    if "dollars" in used:
        return used["dollars"]
    if price is None:
        return None
    prompt, completion, cached = (used.get(name, 0) for name in _TOKENS)
    fresh = max(prompt - cached, 0)
    return (
        fresh * price["prompt"] + cached * price.get("cached", price["prompt"]) + completion * price["completion"]
    ) / 1e6

"""The time, tokens and dollars that one side of an evaluation cost.

Timings differ from run to run, so none of this is in episodes.csv.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_policyeval.schema.diagnostics import BatchDiagnostics
from pytest_policyeval.schema.prices import Prices


@dataclass(frozen=True)
class Cost:
    """What the simulated episodes of one side cost. A figure that is not known is None.

    Attributes:
        wall_s: Seconds, summed over the batches, whichever workers ran them.
        latency_median_s: The median seconds of one call of the policy, for a whole batch.
        latency_p99_s: The 99th percentile of the same.
        prompt_tokens: The tokens that the policy sent to language models.
        completion_tokens: The tokens that they returned.
        cached_tokens: The prompt tokens that the provider had cached.
        dollars: The price of the tokens.
        cached_episodes: The episodes that came from the cache. No other figure includes them.
    """

    wall_s: float
    latency_median_s: float | None
    latency_p99_s: float | None
    prompt_tokens: int | None
    completion_tokens: int | None
    cached_tokens: int | None
    dollars: float | None
    cached_episodes: int = 0


def cost_of(batches: Sequence[BatchDiagnostics], prices: Prices) -> Cost:
    """Add up the cost of one side's batches."""
    simulated = _simulated(batches)
    latencies = np.concatenate([[], *(batch.latencies for batch in simulated)])
    median = p99 = None
    if len(latencies):
        median, p99 = np.quantile(latencies, [0.5, 0.99]).tolist()
    usage = usage_by_model(simulated)
    return Cost(
        wall_s=sum((batch.wall_s for batch in simulated), 0.0),
        latency_median_s=median,
        latency_p99_s=p99,
        prompt_tokens=_total_tokens(usage, "prompt_tokens"),
        completion_tokens=_total_tokens(usage, "completion_tokens"),
        cached_tokens=_total_tokens(usage, "cached_tokens"),
        dollars=_total_dollars(usage, prices),
        cached_episodes=sum(batch.episodes for batch in batches if batch.cached),
    )


def usage_by_model(batches: Sequence[BatchDiagnostics]) -> dict[str, Counter[str]]:
    """Return the tokens and dollars that the policy reported for each language model."""
    usage: dict[str, Counter[str]] = {}
    for batch in _simulated(batches):
        for (model, name), amount in batch.usage.items():
            usage.setdefault(model, Counter())[name] += amount  # type: ignore[assignment]
    return usage


def dollars_for(used: Mapping[str, float], price: Mapping[str, float] | None) -> float | None:
    """Return what one model's usage cost, or None if that is not known.

    Args:
        used: What the policy reported. Its own figure for dollars takes precedence.
        price: Dollars for a million tokens of each kind.
    """
    if "dollars" in used:
        return used["dollars"]
    if price is None:
        return None
    # Cached tokens are some of the prompt tokens, at their own price.
    cached = used.get("cached_tokens", 0)
    uncached = max(used.get("prompt_tokens", 0) - cached, 0)
    prompt_cost = uncached * price["prompt"] + cached * price.get("cached", price["prompt"])
    completion_cost = used.get("completion_tokens", 0) * price["completion"]
    return (prompt_cost + completion_cost) / 1e6


def _simulated(batches: Sequence[BatchDiagnostics]) -> list[BatchDiagnostics]:
    return [batch for batch in batches if not batch.cached]


def _total_tokens(usage: Mapping[str, Counter[str]], kind: str) -> int | None:
    amounts = [used[kind] for used in usage.values() if kind in used]
    if not amounts:
        return None
    return round(sum(amounts))


def _total_dollars(usage: Mapping[str, Counter[str]], prices: Prices) -> float | None:
    amounts = []
    for model, used in usage.items():
        dollars = dollars_for(used, prices.get(model))
        if dollars is None:
            # A total that left out one model would look cheaper than it was.
            return None
        amounts.append(dollars)
    if not amounts:
        return None
    return sum(amounts, 0.0)

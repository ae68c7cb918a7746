"""What a gate says about the strength of its evidence, and its advice when that is too weak."""

import hashlib
import math
from collections.abc import Sequence

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.stats.samples import Sample

from .pool import EpisodePool

# Training, checkpoint selection and weekly schedules use small seeds. Above 428, episodes' seeds would wrap around.
_FRESH_SEEDS = range(100, 429)
# With a larger share of copies, the task is running out of starts, and more episodes would bring few new ones.
_MOST_COPIES_TO_PLAN = 0.05

NO_NUMBER_WOULD_SHOW = "If these numbers hold, no number of episodes would show it."


def about_copies(sample: Sample) -> str:
    """Return a sentence, with a space before it, if some episodes did not count."""
    episodes = len(sample.present)
    if sample.distinct == episodes:
        return ""
    return f" Only {sample.distinct:,} of the {episodes:,} episodes were distinct, and copies add no evidence."


def about_seeds(sample: Sample) -> str:
    """Return two sentences, with a space before them, if shared seeds weakened the evidence."""
    if not sample.is_correlated:
        return ""
    seeds = len(sample.units().totals)
    return (
        f" Its evaluations share their seeds, so the evidence is {counted(seeds, 'seed')}. "
        'To let every episode count, give the marker seeds="independent".'
    )


def advice(pool: EpisodePool, sample: Sample, needed: int | None) -> str:
    """Return the end of an undecided gate's message.

    Args:
        pool: The gate's episodes.
        sample: The values that it tested.
        needed: The episodes with a value that would settle it, or None if no number would.
    """
    episodes = len(sample.present)
    if reason := why_more_would_not_help(pool.plans, sample):
        text = reason
    elif needed is None:
        text = NO_NUMBER_WOULD_SHOW
    else:
        text = _fresh_run(pool, round(needed * sample.values.size / episodes))
    return text + about_seeds(sample)


def why_more_would_not_help(plans: Sequence[EvaluationPlan], sample: Sample) -> str | None:
    """Return a sentence if the task has run out of starts."""
    episodes = len(sample.present)
    if any(plan.bank and plan.episodes >= plan.bank.size for plan in plans):
        return "More episodes, or another seed, would only repeat the stored starts: give the task more of them."
    if episodes - sample.distinct > _MOST_COPIES_TO_PLAN * episodes:
        return "More episodes would mostly be more copies: give the task more starts, drawn from the seed."
    return None


def _fresh_run(pool: EpisodePool, episodes: int) -> str:
    """Advise a run with a new seed. Extending this run would be a second try at the same test."""
    # Power is not quite monotonic, so make sure to ask for more episodes than this run had.
    total = max(episodes, pool.size + 1)
    each = math.ceil(total / len(pool.plans))
    run = counted(each, "episode")
    if pool.is_pooled:
        run += " of each evaluation"
    if pool.stops_early:
        run += " without early stopping"
    return (
        f"If these numbers hold, a fresh run of about {run} has an 80% chance to settle it: "
        f"--episodes={each} --policy-seed={fresh_seed(pool)}."
    )


def fresh_seed(pool: EpisodePool) -> int:
    """Return a seed that is unlikely to have been used for training or selection.

    It is derived from the checkpoint, so the advice is repeatable.
    """
    plan = pool.plans[0]
    checkpoint = plan.checkpoints[pool.role]
    identity = (checkpoint.sha256 or checkpoint.label, plan.seed)
    digest = hashlib.sha256(ascii(identity).encode()).digest()
    seeds = [seed for seed in _FRESH_SEEDS if seed != plan.seed]
    return seeds[int.from_bytes(digest[:8]) % len(seeds)]

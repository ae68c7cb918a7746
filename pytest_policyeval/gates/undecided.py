"""What a gate that must show something says of its evidence, and what it advises where that was too little."""

import hashlib

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.stats.samples import Sample

from .pool import EpisodePool

# Training, checkpoint selection and weekly schedules use small seeds. Above 428, episodes' seeds would wrap around.
_FRESH_SEEDS = range(100, 429)
# With a larger share of copies, the task is running out of starts, and more episodes would bring few new ones.
_MOST_COPIES_TO_PLAN = 0.05


def about_copies(sample: Sample) -> str:
    """Return a sentence, with a space before it, if some episodes did not count."""
    episodes = len(sample.present)
    if sample.distinct == episodes:
        return ""
    return f" Only {sample.distinct:,} of the {episodes:,} episodes were distinct, and copies show nothing."


def about_seeds(sample: Sample) -> str:
    """Return two sentences, with a space before them, if shared seeds made the evidence less than the episodes."""
    if not sample.is_correlated:
        return ""
    return (
        f" Its evaluations share their seeds, so the evidence is {counted(len(sample.units().totals), 'seed')}. "
        'To let every episode count, give the marker seeds="independent".'
    )


def advice(pool: EpisodePool, sample: Sample, needed: int | None) -> str:
    """Return the end of an undecided gate's message. `needed` is the episodes with a value that would settle it."""
    episodes = len(sample.present)
    if episodes - sample.distinct > _MOST_COPIES_TO_PLAN * episodes:
        text = "More episodes would mostly be more copies: give the task more starts, drawn from the seed."
    elif needed is None:
        text = "If these numbers hold, no number of episodes would show it."
    else:
        text = _fresh_run(pool, round(needed * sample.values.size / episodes))
    return text + about_seeds(sample)


def _fresh_run(pool: EpisodePool, episodes: int) -> str:
    """More episodes for the same run would be a second try at one test, so this names another seed."""
    # Power is not quite monotonic, and this many were too few.
    each = -(-max(episodes, 1 + pool.size) // len(pool.plans))
    count = counted(each, "episode") + (" of each evaluation" if pool.is_pooled else "")
    fixed = " without early stopping" if pool.stops_early else ""
    return (
        f"If these numbers hold, a fresh run of about {count}{fixed} has an 80% chance to settle it: "
        f"--episodes={each} --policy-seed={fresh_seed(pool)}."
    )


def fresh_seed(pool: EpisodePool) -> int:
    """Return a seed that nothing is likely to have selected on. It follows from the checkpoint, so it is repeatable."""
    plan = pool.plans[0]
    checkpoint = plan.checkpoints[pool.role]
    digest = hashlib.sha256(ascii((checkpoint.sha256 or checkpoint.label, plan.seed)).encode()).digest()
    seeds = [seed for seed in _FRESH_SEEDS if seed != plan.seed]
    return seeds[int.from_bytes(digest[:8]) % len(seeds)]

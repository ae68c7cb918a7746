"""Times contenders that take turns, so that each meets the same noise of the machine."""

import time
from collections import defaultdict
from statistics import median


def rates_in_turns(contenders, turns):
    """Return each contender's rate in each turn. A contender is a function that returns how much it did."""
    rates = defaultdict(list)
    for _ in range(turns):
        for name, run in contenders.items():
            started = time.perf_counter()
            done = run()
            rates[name].append(done / (time.perf_counter() - started))
    return dict(rates)


def ratios(first, second):
    """Return the ratios between the rates of the same turns."""
    return [ours / theirs for ours, theirs in zip(first, second, strict=True)]


def with_spread(values, digits):
    """Return the median, and in brackets the lowest and the highest."""
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def print_row(title, cells):
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def print_head(title, columns):
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")

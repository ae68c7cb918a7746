"""How much a batch may keep of its steps: signals, and the series that metrics are computed from."""

from collections import Counter
from collections.abc import Mapping

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import MAX_TRACE_BYTES


class TraceBudget:
    """For one batch. With a time limit, the first step says what all will take, whichever policy then runs."""

    def __init__(self, width: int, max_steps: int | None) -> None:
        self._width, self._max_steps = width, max_steps
        self._spent: Counter[str] = Counter()
        self._steps = 0

    def spend(self, step_bytes: Mapping[str, int], steps: int = 1) -> None:
        """`step_bytes` maps each series' name to what the whole batch keeps of each of the next `steps` steps."""
        if self._max_steps is not None:
            steps = min(steps, self._max_steps - self._steps)
            if not self._steps:
                self._check({name: size * self._max_steps for name, size in step_bytes.items()}, self._max_steps, True)
        self._steps += steps
        for name, size in step_bytes.items():
            self._spent[name] += size * steps
        self._check(self._spent, self._steps, False)

    def _check(self, sizes: Mapping[str, int], steps: int, whole: bool) -> None:
        needed = sum(sizes.values())
        if needed <= MAX_TRACE_BYTES:
            return
        episodes, most = f"the traces of {self._width:,} episodes", f"{MAX_TRACE_BYTES / 2**30:g} GiB"
        if whole:
            found = f"{episodes} of up to {steps:,} steps would take {needed / 2**30:,.1f} GiB"
            narrower = (
                f"lower the batch to {fits:,} or less, " if (fits := MAX_TRACE_BYTES * self._width // needed) else ""
            )
        else:
            found = f"{episodes} would pass {most} by step {steps:,}"
            narrower = "lower the batch, " if self._width > 1 else ""
        largest = max(sizes, key=sizes.__getitem__)
        raise PolicyEvalError(
            f"{found}, and a batch may keep {most}. The largest is {largest!r}, with "
            f"{sizes[largest] // (self._width * steps):,} bytes for each step of an episode. To fit, {narrower}"
            "shorten the episodes, or reduce that signal to the numbers that the rules read."
        )

"""Limits the memory that a batch uses for signals and for the series behind metrics."""

from collections import Counter
from collections.abc import Mapping

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import MAX_TRACE_BYTES

_GIB = 2**30


class TraceBudget:
    """Counts the bytes that one batch keeps, and raises an error above `MAX_TRACE_BYTES`.

    With a time limit, the total is predicted from the first step. Whether a task fits then does
    not depend on how long a policy's episodes last.
    """

    def __init__(self, width: int, max_steps: int | None) -> None:
        self._width, self._max_steps = width, max_steps
        self._spent: Counter[str] = Counter()
        self._steps = 0

    def spend(self, step_bytes: Mapping[str, int], steps: int = 1) -> None:
        """Count the next `steps` steps.

        `step_bytes` gives each series' bytes for one step of the batch.
        """
        if self._max_steps is not None:
            steps = min(steps, self._max_steps - self._steps)
            if self._steps == 0:
                self._check_predicted(step_bytes, self._max_steps)
        self._steps += steps
        for name, size in step_bytes.items():
            self._spent[name] += size * steps
        self._check_spent()

    def _check_predicted(self, step_bytes: Mapping[str, int], steps: int) -> None:
        sizes = {name: size * steps for name, size in step_bytes.items()}
        needed = sum(sizes.values())
        if needed <= MAX_TRACE_BYTES:
            return
        widest = MAX_TRACE_BYTES * self._width // needed
        batch_advice = ""
        if widest:
            batch_advice = f"lower the batch to {widest:,} or less, "
        problem = f"of up to {steps:,} steps would take {needed / _GIB:,.1f} GiB"
        raise self._error(problem, sizes, steps, batch_advice)

    def _check_spent(self) -> None:
        if sum(self._spent.values()) <= MAX_TRACE_BYTES:
            return
        batch_advice = ""
        if self._width > 1:
            batch_advice = "lower the batch, "
        problem = f"would pass {MAX_TRACE_BYTES / _GIB:g} GiB by step {self._steps:,}"
        raise self._error(problem, self._spent, self._steps, batch_advice)

    def _error(self, problem: str, sizes: Mapping[str, int], steps: int, batch_advice: str) -> PolicyEvalError:
        largest = max(sizes, key=lambda name: sizes[name])
        step_bytes = sizes[largest] // (self._width * steps)
        return PolicyEvalError(
            f"the traces of {self._width:,} episodes {problem}, and a batch may keep "
            f"{MAX_TRACE_BYTES / _GIB:g} GiB. The largest is {largest!r}, with {step_bytes:,} "
            f"bytes for each step of an episode. To fit, {batch_advice}shorten the episodes, "
            "or reduce that signal to the numbers that the rules read."
        )

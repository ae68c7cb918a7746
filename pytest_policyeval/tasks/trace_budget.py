"""How much a batch may keep of its steps: signals, and the series that metrics are computed from."""

from collections.abc import Mapping

from ..records.errors import PolicyEvalError
from ..records.limits import MAX_TRACE_BYTES


def refuse_over_budget(step_bytes: Mapping[str, int], width: int, max_steps: int | None) -> None:
    """Call at a batch's first step. `step_bytes` maps each series' name to what one step of the whole batch takes."""
    needed = sum(step_bytes.values()) * (max_steps or 1)
    if needed <= MAX_TRACE_BYTES:
        return
    largest = max(step_bytes, key=step_bytes.__getitem__)
    fits = MAX_TRACE_BYTES * width // needed
    narrower = f"lower the batch to {fits:,} or less, " if fits else ""
    raise PolicyEvalError(
        f"the traces of {width:,} episodes of up to {max_steps or 1:,} steps would take {needed / 2**30:,.1f} GiB, and "
        f"a batch may keep {MAX_TRACE_BYTES / 2**30:g} GiB. The largest is {largest!r}, with "
        f"{step_bytes[largest] // width:,} bytes for each step of an episode. To fit, {narrower}shorten the episodes, "
        "or reduce that signal to the numbers that the rules read."
    )

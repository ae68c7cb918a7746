"""A note that a function leaves among its local variables, so that a time-out can say what it was waiting for."""

import traceback
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple


class WaitingFor(NamedTuple):
    """Keep one in a local variable called `_waiting` during a long wait. `describe` is called from another thread."""

    describe: Callable[[], str]


def waiting_for(frame: FrameType) -> str | None:
    """Return what the innermost note on a stack says, if there is one."""
    for caller, _ in traceback.walk_stack(frame):
        if "_waiting" in caller.f_code.co_varnames:
            note = caller.f_locals.get("_waiting")
            if isinstance(note, WaitingFor):
                return note.describe()
    return None

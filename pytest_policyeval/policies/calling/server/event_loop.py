"""An event loop on a thread of its own, which answers a server's pings while the simulator runs."""

import asyncio
import sys
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

# The cache sees by this audit event whose code uses a server. The loop's own stack does not show that.
AUDIT_EVENT = "pytest_policyeval.server"

_Result = TypeVar("_Result")


class EventLoopThread:
    """Runs coroutines for code that is not asynchronous."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="policyeval-server", daemon=True)
        self._thread.start()

    @property
    def is_closed(self) -> bool:
        return self._loop.is_closed()

    def run(self, coroutine: Coroutine[Any, Any, _Result]) -> _Result:
        """Wait for a coroutine's result. It is cancelled if the wait is interrupted."""
        sys.audit(AUDIT_EVENT)
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            # Raising it here keeps the frames of concurrent.futures out of the message.
            if (error := future.exception()) is not None:
                raise error
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        """Cancel whatever still runs, and end the thread."""
        self.run(_cancel_other_tasks())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def all_results(coroutines: list[Coroutine[Any, Any, _Result]]) -> list[_Result]:
    """Run coroutines together, and return their results in order. The first error cancels the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)


async def cancel(tasks: list[asyncio.Task[Any]]) -> None:
    """Cancel tasks, wait until they have ended, and ignore their errors."""
    for task in tasks:
        task.cancel()
    if not all(task.done() for task in tasks):
        await asyncio.wait(tasks)
    for task in tasks:
        if not task.cancelled():
            # asyncio would log an error that nobody has looked at.
            task.exception()


async def _cancel_other_tasks() -> None:
    await cancel([task for task in asyncio.all_tasks() if task is not asyncio.current_task()])

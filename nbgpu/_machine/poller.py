"""A thread that takes readings beside the training thread."""

import _thread
import contextvars
import queue
import threading
from collections.abc import Callable


class Poller:
    """Calls `poll` every `period()` seconds, from `start` until `stop`.

    An interrupt inside an `Event`'s methods can leave its lock held and strand a thread, so the
    calling thread uses none.
    """

    def __init__(self, poll: Callable[[], object], period: Callable[[], float]) -> None:
        self._poll, self._period = poll, period
        self._stops: queue.SimpleQueue[None] = queue.SimpleQueue()
        # ipykernel finds the cell that a thread's output belongs to in context variables.
        run = contextvars.copy_context().run
        self._thread = threading.Thread(None, run, "nbgpu", [self._run], daemon=True)

    def start(self) -> None:
        # `Thread.start` waits on an Event, so it runs on a bare thread, which gets no signals.
        started: queue.SimpleQueue[object] = queue.SimpleQueue()
        start: Callable[[], object] = self._thread.start
        _thread.start_new_thread(lambda: started.put(start()), ())
        started.get(timeout=60)

    def stop(self) -> None:
        """Ends the thread. It may be called again, and before `start` has returned."""
        self._stops.put(None)
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                return self._stops.get(timeout=self._period())
            except queue.Empty:
                pass
            self._poll()

"""Ctrl-C and SIGTERM: the first asks the run to save and stop, the second ends it at once."""

import asyncio
import logging
import signal
import threading
from collections.abc import Awaitable
from typing import Any, ClassVar, Self, TypeVar

T = TypeVar("T")
log = logging.getLogger(__name__)
SIGNALS = (signal.SIGINT, signal.SIGTERM)
# From a supervisor, which may have got the same SIGTERM as the run. It never counts as the first or the second.
PLEASE_STOP = signal.SIGUSR1


class Interrupted(Exception):
    pass


class Stop:
    # By loop: the one that is in force.
    _entered: ClassVar[dict[asyncio.AbstractEventLoop, "Stop"]] = {}

    def __init__(self) -> None:
        self.asked = False
        self._work: asyncio.Future[object] | None = None
        # Only the main thread gets signals. A job on another is stopped through `interrupt`.
        self._signals = (*SIGNALS, PLEASE_STOP) if threading.current_thread() is threading.main_thread() else ()

    def __enter__(self) -> Self:
        self._entered[asyncio.get_running_loop()] = self
        for number in self._signals:
            asyncio.get_running_loop().add_signal_handler(number, self._ask, number)
        return self

    def __exit__(self, *_: object) -> None:
        del self._entered[asyncio.get_running_loop()]
        for number in self._signals:
            asyncio.get_running_loop().remove_signal_handler(number)

    @classmethod
    def interrupt(cls, job: asyncio.Task[Any]) -> None:
        """On the job's loop: it saves and stops. If it has nothing to save, or was asked before, it is cancelled."""
        if (stop := cls._entered.get(job.get_loop())) and not stop.asked:
            stop._ask(PLEASE_STOP)
        else:
            job.cancel()

    def _ask(self, received: int) -> None:
        for number in SIGNALS if received in SIGNALS else ():
            signal.signal(number, signal.SIG_DFL)
        if not self.asked:
            log.warning("Saving before the stop. Interrupt again to stop at once.")
            self.asked = True
            if self._work:
                self._work.cancel()

    async def or_finish(self, work: Awaitable[T]) -> T:
        """For work that can be dropped halfway, such as sampling. An update is never run through this."""
        task = asyncio.ensure_future(work)
        self._work = task  # type: ignore[assignment]
        if self.asked:
            task.cancel()
        try:
            return await task
        except asyncio.CancelledError:
            if self.asked:
                raise Interrupted from None
            raise

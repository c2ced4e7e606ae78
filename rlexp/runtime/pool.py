"""Lends out a fixed set of workers. Only their own limits apply, from when one is held: load changes no score."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

from rlexp.core.sandbox import Process
from rlexp.core.waiting import off_the_clock

T = TypeVar("T")


class ProcessSlot:
    """A process that starts on demand, and again if it has died or is wanted with other arguments."""

    def __init__(self, start: Callable[..., Awaitable[Process]], max_uses: float = float("inf")) -> None:
        self._start = start
        self._max_uses = max_uses
        self.arguments: tuple[object, ...] = ()
        self._uses = 0
        self.process: Process | None = None

    async def ready(self, *arguments: object) -> Process:
        self._uses += 1
        if not (self.process and self.process.alive and arguments == self.arguments and self._uses < self._max_uses):
            await self.stop()
            self.process = await self._start(*arguments)
            self.arguments = arguments
            self._uses = 0
        return self.process

    async def stop(self) -> None:
        if self.process:
            await self.process.kill()


class WorkerPool(Generic[T]):
    def __init__(self, workers: Sequence[T], at_once: int | None = None) -> None:
        self.workers = workers
        # The one used last, and so the warmest, is at the end.
        self._idle = dict(enumerate(workers))
        self._turns = asyncio.Semaphore(at_once or len(workers))

    @asynccontextmanager
    async def borrow(self, suits: Callable[[T], bool] = lambda _: True) -> AsyncIterator[T]:
        """The warmest worker that suits, or else the one that has been idle longest."""
        with off_the_clock():
            async with self._turns:
                suited = (number for number in reversed(self._idle) if suits(self._idle[number]))
                number = next(suited, next(iter(self._idle)))
                worker = self._idle.pop(number)
                try:
                    yield worker
                finally:
                    self._idle[number] = worker

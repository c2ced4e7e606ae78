"""Workers as processes on this machine."""

import asyncio

from rlexp.core.errors import UserError
from rlexp.core.machine import visible_gpus
from rlexp.core.placement import Lost, Place
from rlexp.runtime.channel import WorkerEnded, WorkerProcess
from rlexp.runtime.hosted import Host, Proxy


class LocalCluster:
    nodes = 1

    def __init__(self) -> None:
        self._free = visible_gpus()
        self.gpus = len(self._free)
        self._workers: list[LocalWorker] = []

    def here(self, gpus: int) -> Place:
        if gpus > len(self._free):
            raise UserError(f"This machine shows {self.gpus} GPUs. Lower backend.gpus or sampler.gpus.")
        taken = self._free[:gpus]
        self._free = self._free[gpus:]
        return Place(gpus=tuple(taken))

    def worker(self, name: str, *, gpus: int = 0, beside: Place | None = None, share: int = 1) -> "LocalWorker":
        self._workers.append(LocalWorker(name, beside or self.here(gpus), share))
        return self._workers[-1]

    async def close(self) -> None:
        await asyncio.gather(*(worker.kill() for worker in self._workers))


class LocalWorker(Proxy):
    def __init__(self, name: str, place: Place, share: int) -> None:
        super().__init__(name, {}, share)
        self.place = place
        self._process: WorkerProcess | None = None

    async def _launch(self) -> Place:
        await self.kill()
        self._process = WorkerProcess(f"{Host.__module__}:Host", echo=True, restarts=False)
        return self.place

    async def _exchange(self, payload: bytes) -> bytes:
        if not self._process:
            raise Lost("its process has ended")
        try:
            return await self._process.call("call", payload)
        except WorkerEnded:
            raise Lost("its process ended") from None

    async def kill(self) -> None:
        if process := self._process:
            self._process = None
            await process.close()

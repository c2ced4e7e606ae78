"""Groups that run in other processes. One whose worker is lost runs again, with the same seeds."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rlexp.core import warnings
from rlexp.core.components import Clock
from rlexp.core.errors import Fatal, Fault, UserError, describe
from rlexp.core.placement import Lost, Worker
from rlexp.core.records import Group, Split, Task
from rlexp.core.waiting import Backoff, cancel, deadline, gather
from rlexp.rollout.adaptive import Stages
from rlexp.rollout.runner import new_group

log = logging.getLogger(__name__)

CANCEL_SECONDS = 2
# Longer than one teardown may take, so that a worker can still report which one hung.
CLOSE_SECONDS = 60
Job = Callable[[Worker], Awaitable[None]]


class RolloutWorkers:
    """`start` builds a worker's object, and `serve` answers its calls to the sampler for as long as it lives."""

    def __init__(self, workers: list[Worker], start: Job, serve: Job, restarts: int, timeout: float) -> None:
        self._workers = workers
        self._start = start
        self._serve = serve
        self._restarts = restarts
        self._timeout = timeout
        # The calls under way on each worker that is up.
        self._up: dict[Worker, set[asyncio.Task[Group]]] = {}
        self._changed = asyncio.Condition()
        self._keepers: list[asyncio.Task[None]] = []
        self._gone: list[str] = []
        self._numbers = itertools.count()
        self._last_try = asyncio.Lock()

    async def open(self) -> None:
        await gather(map(self._bring_up, self._workers))
        self._keepers = [asyncio.create_task(self._keep(worker)) for worker in self._workers]

    async def close(self) -> None:
        await cancel(self._keepers)
        await gather(map(self._close, self._up))

    async def _close(self, worker: Worker) -> None:
        """The environments' teardown. The runtime then ends the process."""
        try:
            warnings.keep(await asyncio.wait_for(worker.call("close"), CLOSE_SECONDS))
        except TimeoutError:
            log.warning("The teardown of %s was cut short after %g s.", worker.name, CLOSE_SECONDS)
        except Exception as error:  # raised, it would hide why the run ended
            log.warning("The teardown of %s did not finish: %s", worker.name, describe(error))

    async def run(self, *arguments: Any) -> Group:
        """Raises `Lost` if every try lost its worker."""
        for _ in range(self._restarts):
            with suppress(Lost):
                return await self._try(arguments)
        async with self._last_try:  # one at a time, so that a task which kills its worker takes no other with it
            return await self._try(arguments)

    async def _try(self, arguments: tuple[Any, ...]) -> Group:
        await self._until_one_is_up()
        worker, calls = min(self._up.items(), key=lambda entry: len(entry[1]))
        calls.add(call := asyncio.create_task(worker.call("run", number := next(self._numbers), *arguments)))
        try:
            await asyncio.wait([call])
            if call.cancelled():
                raise Lost(f"Lost {worker.name}")
            return call.result()
        except Lost:
            if self._up.get(worker) is calls:  # perhaps only this call failed, and its keeper would never know
                self._take_down(worker)
                await worker.kill()
            raise
        except asyncio.CancelledError:
            with suppress(Fault, TimeoutError):
                await asyncio.wait_for(worker.call("cancel", number), CANCEL_SECONDS)
            raise
        finally:
            calls.discard(call)
            call.cancel()

    async def _until_one_is_up(self) -> None:
        async with self._changed:  # a replacement's start has a deadline
            await self._changed.wait_for(lambda: self._up or len(self._gone) == len(self._workers))
        if not self._up:
            raise Fatal(f"No rollout worker is left. {self._gone[-1]}")

    async def _bring_up(self, worker: Worker) -> None:
        async with deadline(self._timeout, f"Starting {worker.name}", "runtime.timeout"):
            await self._start(worker)
        self._up[worker] = set()

    def _take_down(self, worker: Worker) -> None:
        for call in self._up.pop(worker, ()):
            call.cancel()

    async def _keep(self, worker: Worker) -> None:
        while True:
            try:
                await self._serve(worker)
            except Fault as fault:
                log.warning("%s. Its groups run again, and it is replaced.", str(fault).rstrip("."))
                self._take_down(worker)
                if not isinstance(fault, Lost):
                    await worker.kill()
            replaced = await self._replace(worker)
            async with self._changed:
                self._changed.notify_all()
            if not replaced:
                return

    async def _replace(self, worker: Worker) -> bool:
        for tries_left in range(self._restarts, -1, -1):
            try:
                await self._bring_up(worker)
                return True
            except (Fault, UserError) as error:
                if not tries_left or not isinstance(error, Lost):
                    self._gone.append(f"{worker.name} could not be replaced: {describe(error)}")
                    log.warning("%s", self._gone[-1])
                    break
        return False


class WorkerDown(Fault):
    """An isolated source's process is not up. The run goes on."""


class Isolated(RolloutWorkers):
    """One source's own process. It is replaced for ever, with growing pauses, and its loss never ends the run."""

    def __init__(self, worker: Worker, start: Job, serve: Job, restarts: int, timeout: float, patience: float) -> None:
        super().__init__([worker], start, serve, restarts, timeout)
        self._patience = patience
        self._backoff = Backoff()

    async def _try(self, arguments: tuple[Any, ...]) -> Group:
        group = await super()._try(arguments)
        self._backoff.reset()
        return group

    async def _until_one_is_up(self) -> None:
        try:
            async with asyncio.timeout(self._patience):
                await super()._until_one_is_up()
        except TimeoutError:
            raise WorkerDown(f"{self._workers[0].name} has been down for over {self._patience:g} s.") from None

    async def _replace(self, worker: Worker) -> bool:
        while True:
            await self._backoff.wait()
            try:
                await self._bring_up(worker)
                return True
            except (Fault, UserError) as error:
                log.warning("%s did not start, and is tried again: %s", worker.name, describe(error))


@dataclass
class RemoteRunner:
    name: str
    workers: RolloutWorkers
    clock: Clock

    async def run(self, task: Task, split: Split, draw: int, size: int, seed: int, stages: Stages = ()) -> Group:
        try:
            return await self.workers.run(self.name, self.clock, task, split, draw, size, seed, stages)
        except (Lost, WorkerDown) as error:
            tried = f"Each try at {task.label} lost its worker (runtime.restarts). " if isinstance(error, Lost) else ""
            group = new_group(self.name, task, split, draw, size)
            for episode in group.episodes:
                episode.fail(f"{tried}{error}")
            return group

"""The object that the driver calls. It holds each rollout under the driver's key, until that is freed."""

import asyncio
import contextvars
import random
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any

from rlexp_verifiers.shared import VERSION, Json, plain
from rlexp_verifiers.worker import loading
from rlexp_verifiers.worker.base import Failure, Note, in_words


class Server:
    note: Note = print

    def __init__(self) -> None:
        self._ready = asyncio.Event()
        self._held: dict[int, Any] = {}
        # What is under way, with the keys that it is for.
        self._jobs: dict[asyncio.Task[Any], Sequence[int]] = {}

    def explain(self, error: BaseException) -> Json:
        return {"error": in_words(error)}

    def load(self, version: int, generation: str, module: str, args: Json, most: int | None) -> None:
        """Sync, as a loader may run an event loop of its own. Seeded, so that each process gets the same tasks."""
        if version != VERSION:
            raise Failure("rlexp-verifiers was updated during the run. Start it again.")
        import numpy

        random.seed(0)
        numpy.random.seed(0)
        self._adapter = loading.load(generation, module, args, most, self.note)
        random.seed()
        numpy.random.seed()

    async def serve(self) -> None:
        """Lasts until the driver hangs up, since the library's contexts must end in the task that entered them."""
        async with self._adapter.serving():
            self._context = contextvars.copy_context()
            self._ready.set()
            with suppress(asyncio.CancelledError):
                await asyncio.Future()
            await self.free(*self._held, *(key for keys in self._jobs.values() for key in keys))
            await asyncio.gather(*self._jobs, return_exceptions=True)

    async def ready(self) -> Json:
        await self._ready.wait()
        return plain({name: getattr(self._adapter, name) for name in ("grouped", "seated", "single_turn")})

    async def tasks(self) -> dict[str, list[Json]]:
        return {split: plain(list(map(self._adapter.describe, rows))) for split, rows in self._adapter.splits.items()}

    async def rollout(self, key: int, place: Json, url: str) -> None:
        tasks = self._adapter.splits[place["split"]]
        index = place["index"]
        if index >= len(tasks) or self._adapter.describe(tasks[index])["mark"] != place["mark"]:
            raise Failure("Its tasks differ each time that it is loaded. Give it a seed in env.args.")
        await self._start(self._play(key, tasks[index], url, place["seat"]), [key])

    async def _play(self, key: int, task: Any, url: str, seat: Json | None) -> None:
        self._held[key] = await self._adapter.rollout(task, url, seat)
        job = asyncio.current_task()
        if job and not self._jobs[job]:  # it was freed, and has swallowed the cancellation
            await self.free(key)

    async def score(self, keys: list[int]) -> list[Json | None]:
        return plain(await self._start(self._adapter.score([self._held[key] for key in keys]), keys))

    async def free(self, *keys: int) -> None:
        """It answers at once, which shows the driver that the worker is not stuck."""
        for job, its_keys in self._jobs.items():
            if set(its_keys) & set(keys):
                self._jobs[job] = ()
                if job is not asyncio.current_task():
                    job.cancel()
        for key in self._held.keys() & keys:
            self._start(self._clean_up(self._held.pop(key)))

    async def _clean_up(self, rollout: Any) -> None:
        try:
            await self._adapter.free(rollout)
        except Exception as error:
            self.note(f"Its clean-up failed: {in_words(error)}")

    def _start(self, work: Coroutine[Any, Any, Any], keys: Sequence[int] = ()) -> asyncio.Future[Any]:
        """Only `free` cancels it, as a second cancellation would cut the library's clean-up short."""
        job = asyncio.create_task(work, context=self._context.copy())
        self._jobs[job] = keys
        job.add_done_callback(self._jobs.pop)
        return asyncio.shield(job)

"""A learner of several ranks, each in a worker. The driver is never one of them."""

import asyncio
import os
import sys
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlexp.core.models import BroadcastLink, Learner, Weights
from rlexp.core.placement import Lost, Place, Worker
from rlexp.core.records import Row
from rlexp.core.waiting import gather
from rlexp.models import allocator
from rlexp.models.compute import compute
from rlexp.training.backend import Job, TrlSettings

if TYPE_CHECKING:
    from rlexp.training.learner import TrlLearner

# When a rank dies the others fail too, and may say so first.
CAUSE_SECONDS = 5


class LearnerLost(Lost):
    """A rank has died. The run can go on from its last checkpoint."""


async def load_learner(job: Job, backend: TrlSettings, place: Place) -> "TrlLearner":
    def build() -> "TrlLearner":
        keeps_memory = backend.keep_freed_memory and not place.gpus
        if keeps_memory:
            allocator.keep_freed_memory()
        # The first import of TRL takes seconds, on one core. A later learner finds the memory of the last.
        with allocator.paging_in(job.state_bytes if keeps_memory and "trl" not in sys.modules else 0):
            from rlexp.training.learner import TrlLearner

        return TrlLearner(job, backend, place)

    learner = await compute(build, "model loading", "the size of the model, or set trainer.lora_rank")
    if job.longest:
        trial = f"a trial of the longest row, of {sum(job.longest):,} tokens"
        ways = "sampler.max_tokens or trainer.pack_tokens, or set trainer.gradient_checkpointing=true or a lora_rank"
        await compute(partial(learner.rehearse, *job.longest), trial, ways)
    return learner


class Ranks(Learner):
    def __init__(self, workers: list[Worker], job: Job, backend: TrlSettings) -> None:
        self._workers = workers
        self._pack_tokens = job.trainer.pack_tokens
        self._together = backend.sequence_parallel
        self._is_sharded = backend.parallel == "fsdp" and len(workers) > 1
        self._turn = asyncio.Lock()  # ranks that saw two calls in different orders would deadlock
        self._failure: Exception | None = None

    @classmethod
    async def open(cls, workers: list[Worker], job: Job, backend: TrlSettings) -> "Ranks":
        await gather(worker.start(Rank.create, backend) for worker in workers)
        ranks = cls(sorted(workers, key=lambda worker: (worker.place.node, worker.place.gpus)), job, backend)
        first = ranks._workers[0]
        meeting = await first.call("listen", first.place.host, len(workers) - 1)
        await ranks._each("join", [(job, w.place, meeting, rank) for rank, w in enumerate(ranks._workers)])
        return ranks

    async def step(self, rows: list[Row]) -> dict[str, float]:
        return (await self._each("do", [("step", *parts) for parts in self._dealt(rows)]))[0]

    async def logprobs(self, rows: list[Row]) -> list[list[float]]:
        shares = self._dealt(rows)
        results = await self._each("do", [("logprobs", *parts) for parts in shares])
        dealt = (row for parts in shares for part in parts for row in part)
        found = {id(row): own for row, own in zip(dealt, chain.from_iterable(results), strict=True)}
        return [found[id(row)] for row in rows]

    def _dealt(self, rows: list[Row]) -> list[list[list[Row]]]:
        """For each rank, the parts that it is to pack apart."""
        from rlexp.training.dealing import balanced, in_rounds

        if self._is_sharded:
            shares = in_rounds(rows, len(self._workers) // self._together, self._pack_tokens * self._together)
            return [parts for parts in shares for _ in range(self._together)]
        return [[own] for own in balanced(rows, len(self._workers))]

    async def publish(self, version: int) -> Weights:
        weights = (await self._each("describe", [(version,)] * len(self._workers)))[0]
        return replace(weights, source=self, places=tuple(worker.place for worker in self._workers))

    async def write(self, folder: Path, as_loaded: bool = False) -> None:
        await self._all("write", folder, as_loaded)

    async def link(self, receivers: int) -> BroadcastLink:
        return await self._all("link", receivers)

    async def send(self, links: list[BroadcastLink]) -> None:
        await self._all("send", links)

    async def save(self, folder: Path) -> None:
        await self._all("save", folder)

    async def load(self, folder: Path) -> None:
        await self._all("load", folder)

    async def export(self, folder: Path) -> None:
        await self._all("export", folder)

    async def _all(self, method: str, *arguments: Any) -> Any:
        return (await self._each("do", [(method, *arguments)] * len(self._workers)))[0]

    async def _each(self, method: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        async with self._turn:
            if self._failure:  # the others may still be waiting for the rank that failed
                raise self._failure
            calls = [asyncio.create_task(w.call(method, *own)) for w, own in zip(self._workers, arguments, strict=True)]
            try:
                done, waiting = await asyncio.wait(calls, return_when=asyncio.FIRST_EXCEPTION)
                errors = [error for call in done if isinstance(error := call.exception(), Exception)]
                if not errors:
                    return [call.result() for call in calls]
                late = (await asyncio.wait(waiting, timeout=CAUSE_SECONDS))[0] if waiting else ()
                lost = [error for error in (*errors, *(call.exception() for call in late)) if isinstance(error, Lost)]
                self._failure = LearnerLost(str(lost[0])) if lost else errors[0]
                raise self._failure
            finally:
                for call in calls:
                    call.cancel()


class Rank:
    """What a worker holds."""

    def __init__(self, backend: TrlSettings) -> None:
        self._backend = backend
        self._store = None

    @classmethod
    async def create(cls, backend: TrlSettings) -> "Rank":
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # DDP warns that it found every parameter in use
        backend.prepare()
        return cls(backend)

    async def listen(self, host: str, others: int) -> BroadcastLink:
        from rlexp.training import links

        self._store, link = links.listen(host, others, self._backend.timeout)
        return link

    async def join(self, job: Job, place: Place, meeting: BroadcastLink, rank: int) -> None:
        from rlexp.training import team

        if meeting.receivers:
            arguments = (self._store, meeting, rank, bool(place.gpus), self._backend.timeout)
            await compute(lambda: team.join(*arguments), "model loading", "backend.gpus")
        self._learner = await load_learner(job, self._backend, place)

    async def describe(self, version: int) -> Weights:
        return replace(await self._learner.publish(version), source=None, handle=None)

    async def do(self, method: str, *arguments: Any) -> Any:
        return await getattr(self._learner, method)(*arguments)
